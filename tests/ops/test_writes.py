"""Writing in place: the values, and the history of the target, its base and the other views."""

import numpy as np
import pytest

import minifw
from minifw.autograd import gradcheck, gradgradcheck
from minifw.nn import functional as F
from tests.oracle import assert_same_as_torch, make, normal, values


def base_after_view(x, w):
    h = x * 1
    view = h[:1]
    h.mul_(w)
    return view


def view_then_base(x, w):
    h = x * 1
    h[:, 1:].mul_(w[:, :2])
    return h


def sibling_views(x, w):
    h = x * 1
    row, column = h[0], h.t()[1]
    row.add_(w[1])
    column.mul_(w[2])
    return row * column


def into_a_plain_buffer(x, w):
    cache = x.new_zeros(2, 3, 3)
    earlier_view = cache.view(6, 3)
    cache[0] = x
    cache[1, :, :2] = w[:, 1:] * 2
    cache[0, 1] = 5
    return earlier_view


def transposed_base(x, w):
    h = x.t() * 1
    h[1].copy_(w[0])
    return h


def broadcast_source(x, w):
    h = x * 1
    h[1:] = w[0]
    h[0] += w.sum()
    return h


def itself_as_operand(x, w):
    h = x * w
    h.add_(h)
    return h.exp_()


def by_index(x, w):
    h = x * 1
    h[[2, 0]] += w[:2]
    h[w > 0] = 0
    return h


def as_strided_window(x, w):
    h = x * 1
    h.as_strided((3,), (4,)).mul_(w[0])
    return h


WRITES = [
    base_after_view,
    view_then_base,
    sibling_views,
    into_a_plain_buffer,
    transposed_base,
    broadcast_source,
    itself_as_operand,
    by_index,
    as_strided_window,
]


def leaves(library, device="cpu", dtype="float32"):
    return [make(library, normal(3, 3, dtype=dtype, seed=seed), device, True) for seed in range(2)]


@pytest.mark.parametrize("write", WRITES)
def test_values_and_gradients_after_a_write(write, device):
    def scenario(library, device):
        inputs = leaves(library, device)
        result = write(*inputs)
        upstream = make(library, normal(*result.shape, seed=2), device)
        return [result, *library.autograd.grad(result, inputs, upstream)]

    assert_same_as_torch(scenario, device)


def chunk_output(x, w):
    h = x * 1
    first, _, last = h.chunk(3)
    first.mul_(w[0])
    return h * last


def product_with_itself(x, w):
    h = x * w
    return h.mul_(h)


def beyond_a_detached_slice(x, w):
    base = minifw.zeros(9, dtype=x.dtype)[3:6].detach().copy_(x[0])
    base.as_strided((9,), (1,), 0)[:4].copy_(w.flatten()[:4])
    return base


@pytest.mark.parametrize(
    "write", [*WRITES, chunk_output, product_with_itself, beyond_a_detached_slice]
)
def test_writes_have_first_and_second_derivatives(write):
    inputs = leaves(minifw, dtype="float64")
    assert gradcheck(write, inputs)
    assert gradgradcheck(write, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["relu", "silu", "dropout"])
def test_inplace_flags_change_only_where_the_result_goes(name, device):
    results = []
    for inplace in (False, True):
        minifw.manual_seed(0)
        x, w = leaves(minifw, device)
        h = x * 1
        result = getattr(F, name)(h, inplace=inplace)
        assert (result is h) == inplace
        result.backward(w)
        results.append([result.tolist(), x.grad.tolist()])
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.add_(1),
        lambda y: y[0].zero_(),
        lambda y: y.detach().mul_(2),
        lambda y: minifw.no_grad()(y.t().fill_)(1),
        lambda y: y.__setitem__([0], 1.0),
    ],
)
def test_changing_a_saved_value_through_any_alias_raises_in_backward(write):
    y = leaves(minifw)[0].exp()
    loss = y.sum()
    write(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_value_that_no_gradient_needs_may_change():
    x, w = leaves(minifw)
    h = x * 1
    loss = (h * w.detach()).sum()
    h.zero_()
    loss.backward()
    assert x.grad.tolist() == w.tolist()


def test_writes_through_data_escape_the_check():
    x = minifw.tensor([1.0, 2.0], requires_grad=True)
    loss = (x * x).sum()
    x.data[0] = 5
    loss.backward()
    assert x.grad.tolist() == [10, 4]


def test_a_leaf_is_written_only_without_grad():
    x = minifw.ones(2, requires_grad=True)
    for target in (x, x[:1]):
        with pytest.raises(RuntimeError, match="leaf"):
            target.add_(1)
        with minifw.no_grad():
            target.add_(1)
    assert (x.tolist(), x.is_leaf, x.requires_grad) == ([3, 2], True, True)


@pytest.mark.parametrize("size", [2, 200])
def test_an_overlapping_source_is_read_before_it_is_overwritten(size, device):
    start = normal(size, size)
    x = make(minifw, start, device)
    x += x.t()
    np.testing.assert_array_equal(values(x), start + start.T)
    x[1:] = x[:-1]
    np.testing.assert_array_equal(values(x)[1:], (start + start.T)[:-1])
    first = values(x)[0]
    x -= x[0]
    np.testing.assert_array_equal(values(x)[-1], (start + start.T)[-2] - first)


@pytest.mark.parametrize(
    ("write", "match"),
    [
        (lambda x: x[:1].expand(3).add_(1), "single memory location"),
        (lambda x: x.as_strided((2, 2), (1, 1)).zero_(), "single memory location"),
        (lambda x: x.add_(x.new_ones(2, 3)), "cannot grow"),
        (lambda x: x.add_(0.5), "can't be cast"),
        (lambda x: x.div_(2), "can't be cast"),
    ],
)
def test_a_refused_write_changes_nothing(write, match, device):
    x = minifw.arange(3, device=device)
    with pytest.raises(RuntimeError, match=match):
        write(x)
    assert x.tolist() == [0, 1, 2]


def test_a_0d_tensor_as_index_gives_a_view_to_write_through(device):
    x = minifw.zeros(2, 2, device=device)
    for row in minifw.arange(2):
        x[row][row] = 1
    assert x.tolist() == [[1, 0], [0, 1]]
