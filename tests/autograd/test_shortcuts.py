"""What eager backward skips: copies into `.grad`, and the records and casts around `linear`."""

import functools
import operator

import numpy as np
import pytest

import minifw
from minifw.nn import functional as F
from minifw.ops import linear
from minifw.utils.checkpoint import checkpoint


def leaves(device, count):
    return [minifw.ones(4, device=device, requires_grad=True) for _ in range(count)]


def test_a_gradient_that_nothing_else_holds_is_not_copied(device, monkeypatch):
    x, y = leaves(device, 2)
    result, seed = x * 2 + y * 3 + y, minifw.ones(4, device=device)
    monkeypatch.delattr(minifw.Tensor, "_copied_as")
    result.backward(seed)
    assert (x.grad.tolist(), y.grad.tolist()) == ([2] * 4, [4] * 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y,
        lambda x, y: (x + y) * 2,
        lambda x, y: (x.view(2, 2) + y.view(2, 2)).flatten() * 2,
        lambda x, y: F.bias_dropout_add(x, y) * 2,
    ],
)
def test_gradients_share_no_memory_with_each_other_or_the_seed(device, function):
    x, y = leaves(device, 2)
    seed = minifw.ones(4, device=device)
    function(x, y).backward(seed)
    before = y.grad.tolist()
    x.grad.zero_()
    assert y.grad.tolist() == before
    y.grad.zero_()
    assert seed.tolist() == [1] * 4


def test_a_gradient_that_a_hook_or_a_function_keeps_is_copied(device):
    kept = []

    class Keeper(minifw.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            kept.append(grad * 2)
            return kept[-1]

    x, y = leaves(device, 2)
    x.register_hook(kept.append)
    (x * 2 + Keeper.apply(y)).sum().backward()
    x.grad.zero_()
    y.grad.zero_()
    assert [grad.tolist() for grad in kept] == [[2] * 4] * 2


def test_a_gradient_has_the_strides_of_its_leaf(device):
    x = minifw.ones(2, 3, device=device).t().requires_grad_()
    (x * minifw.ones(3, 2, device=device)).backward(minifw.ones(3, 2, device=device))
    assert x.grad.stride() == x.stride()


def linear_operands(device):
    """Small whole numbers, which bfloat16 holds exactly. It does not hold their gradients."""
    random = np.random.default_rng(0)
    shapes = (2, 40, 8), (16, 8), (16,)
    arrays = [random.integers(0, 16, shape).astype(np.float32) for shape in shapes]
    return arrays, [minifw.tensor(x, device=device, requires_grad=True) for x in arrays]


def test_linear_under_autocast_leaves_its_gradients_unrounded(device):
    (x, weight, _), operands = linear_operands(device)
    seed = np.random.default_rng(1).integers(0, 16, (2, 40, 16)).astype(np.float32)
    with minifw.autocast(device, minifw.bfloat16):
        result = F.linear(*operands)
    result.backward(minifw.tensor(seed, device=device))
    assert operands[0].grad.tolist() == (seed @ weight).tolist()
    assert operands[1].grad.tolist() == np.einsum("bto,bti->oi", seed, x).tolist()
    assert operands[2].grad.dtype is minifw.float32


def test_linear_under_autocast_has_second_derivatives(device):
    (x, weight, _), (input, matrix, bias) = linear_operands(device)
    with minifw.autocast(device, minifw.bfloat16):
        result = F.linear(input, matrix, bias)
    grads = minifw.autograd.grad(result.sum(), [input, matrix], create_graph=True)
    sum(grad.sum() for grad in grads).backward()
    assert input.grad.dtype is matrix.grad.dtype is minifw.float32
    assert input.grad.tolist() == np.full_like(x, 16).tolist()
    assert matrix.grad.tolist() == np.full_like(weight, 80).tolist()


@pytest.mark.parametrize("trained", [(0, 1), (0,), (1,)])
@pytest.mark.parametrize(
    "call", [operator.call, functools.partial(checkpoint, use_reentrant=False)]
)
def test_second_derivatives_reach_what_linear_cast(trained, call, monkeypatch):
    def derivatives():
        leaves = [minifw.arange(4.0).view(2, 2) % 3, minifw.eye(2) + 1]
        chosen = [leaves[index].requires_grad_() for index in trained]
        with minifw.autocast("cpu", minifw.bfloat16):
            result = call(lambda x, weight: F.linear(x * 2, weight).float() ** 2, *leaves)
        grads = minifw.autograd.grad(result.sum(), chosen, create_graph=True)
        return [x.tolist() for x in minifw.autograd.grad(sum(x.sum() for x in grads), chosen)]

    found = derivatives()
    monkeypatch.setattr(linear, "_as_plain", lambda *_: None)
    assert found == derivatives() and np.all(found)


def test_a_linear_that_fails_leaves_grad_mode_on(cuda):
    with pytest.raises(RuntimeError, match="same device"):
        F.linear(minifw.ones(2, 2, device=cuda), minifw.ones(2, 2))
    assert minifw.is_grad_enabled()


@pytest.mark.parametrize("position", [0, 1])
def test_linear_notices_a_write_to_what_it_saved(device, position):
    _, operands = linear_operands(device)
    result = F.linear(*operands)
    with minifw.no_grad():
        operands[position].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
