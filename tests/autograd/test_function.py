import gc
import weakref

import pytest

import minifw
from minifw.autograd import Function, gradcheck, gradgradcheck
from tests.oracle import assert_same_as_torch, make, normal


def function(library, forward, backward, **more):
    members = {"forward": forward, "backward": backward, **more}
    methods = {name: staticmethod(member) for name, member in members.items()}
    return type("Custom", (library.autograd.Function,), methods).apply


def leaf(library=minifw, device="cpu", seed=0, dtype="float32"):
    return make(library, normal(3, seed=seed, dtype=dtype), device, True)


class ScaledExp(Function):
    """Saves both an input and its output."""

    @staticmethod
    def forward(ctx, x, scale):
        out = x.exp() * scale
        ctx.save_for_backward(x, None, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, _, out = ctx.saved_tensors
        return grad * out, grad * x.exp()


def test_first_and_second_derivatives_go_through_saved_tensors(device):
    scale = minifw.tensor(1.5, dtype=minifw.float64, device=device, requires_grad=True)
    inputs = leaf(device=device, dtype="float64"), scale
    assert gradcheck(ScaledExp.apply, inputs)
    assert gradgradcheck(ScaledExp.apply, inputs)


@pytest.mark.parametrize("materialize", [True, False])
def test_what_forward_and_backward_are_told(materialize):
    def scenario(library, device):
        seen = []

        def forward(ctx, x, constant, number):
            seen.extend([ctx.needs_input_grad, library.is_grad_enabled()])
            ctx.number = number
            ctx.set_materialize_grads(materialize)
            extra = x * 3
            ctx.mark_non_differentiable(extra)
            return x * number, constant.double() + 1, extra, "text"

        def backward(ctx, *grads):
            seen.extend([*grads, library.is_grad_enabled()])
            return grads[0] * ctx.number, None, None

        x = leaf(library)
        outputs = function(library, forward, backward)(x, x.detach(), 2)
        outputs[0].backward(x.detach())
        return [*seen, *outputs, [y.requires_grad for y in outputs[:3]], x.grad]

    assert_same_as_torch(scenario, "cpu")


def test_setup_context():
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    exp = function(
        minifw,
        minifw.exp,
        lambda ctx, grad: grad * ctx.saved_tensors[0],
        setup_context=setup_context,
    )
    assert gradcheck(exp, leaf(dtype="float64"))


def test_a_returned_input_keeps_its_own_history_and_values():
    reverse = function(minifw, lambda ctx, x: x, lambda ctx, grad: -grad)
    x = leaf()
    h = x * 1
    y = reverse(h).mul_(3)
    (y + h).sum().backward()
    assert (x.grad.tolist(), h.tolist()) == ([-2] * 3, x.tolist())
    with minifw.no_grad():
        assert not reverse(h).requires_grad


def test_a_returned_input_can_be_marked_constant():
    def forward(ctx, x):
        ctx.mark_non_differentiable(x)
        return x

    assert not function(minifw, forward, None)(leaf()).requires_grad


@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[1:]])
def test_mark_dirty(part, device):
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    def scenario(library, device):
        x = leaf(library, device)
        h = x * 1
        target = part(h)
        exp_ = function(library, forward, lambda ctx, grad: grad * ctx.saved_tensors[0])
        assert exp_(target) is target
        h.backward(x.detach())
        return [h, x.grad]

    assert_same_as_torch(scenario, device)


def test_recomputing_inside_backward():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin().exp()

    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with minifw.enable_grad():
            x.sin().exp().backward(grad)
        return x.grad

    assert gradcheck(function(minifw, forward, backward), leaf(dtype="float64"))


@pytest.mark.parametrize(
    ("backward", "error", "match"),
    [
        (lambda ctx, grad: (grad, grad), RuntimeError, "2 gradients for 1 inputs"),
        (lambda ctx, grad: (), RuntimeError, "0 gradients for 1 inputs"),
        (lambda ctx, grad: grad[:1], RuntimeError, "invalid gradient"),
        (lambda ctx, grad: grad[:2], RuntimeError, "CustomBackward"),
        (lambda ctx, grad: 1.0, TypeError, "as gradient 0"),
        (Function.backward, NotImplementedError, "define backward"),
    ],
)
def test_a_wrong_backward_is_named(backward, error, match):
    loss = function(minifw, lambda ctx, x: x * 2, backward)(leaf()).sum()
    with pytest.raises(error, match=match):
        loss.backward()


def test_saved_tensors_are_checked_and_freed():
    y = ScaledExp.apply(leaf(), 2)
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    loss = ScaledExp.apply(leaf(), 2).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_saved_output_makes_no_cycle():
    gc.disable()
    try:
        record = weakref.ref(ScaledExp.apply(leaf(), 2).grad_fn)
        assert record() is None
    finally:
        gc.enable()
