"""The tape and the backward engine."""

import gc
import sys
import tracemalloc
import weakref

import pytest

import minifw
from tests.oracle import assert_same_as_torch, make, normal


def leaf(*numbers, device="cpu"):
    return minifw.tensor(numbers, dtype=minifw.float32, device=device, requires_grad=True)


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


def test_leaves_and_history():
    x = leaf(1, 2)
    y = x * 2
    assert (x.is_leaf, x.grad_fn, x.grad) == (True, None, None)
    assert not y.is_leaf and y.requires_grad and y.grad_fn.name() == "mul"
    assert not any(z.requires_grad for z in (y.detach(), y.data, y > 0, y.long(), y.argmax()))
    with pytest.raises(RuntimeError, match="leaf"):
        y.requires_grad = False
    y.sum().backward()
    assert y.grad is None


def test_gradients_add_up_in_place_across_calls(device):
    x = leaf(1, 2, device=device)
    (x * x).sum().backward()
    first = x.grad
    (x * 3).sum().backward()
    assert x.grad is first and first.tolist() == [5, 7] and not first.requires_grad


def test_gradient_buffers_are_never_shared(device):
    a, b = leaf(1, 2, device=device), leaf(3, 4, device=device)
    upstream = minifw.ones(2, device=device)
    (a + b).backward(upstream)
    a.grad.zero_()
    (a + b).backward(upstream)
    assert [x.tolist() for x in (a.grad, b.grad, upstream)] == [[1, 1], [2, 2], [1, 1]]


def test_a_gradient_has_its_leafs_shape_dtype_and_strides(device):
    def scenario(library, device):
        column = make(library, normal(2, 1, dtype="float16"), device, True)
        matrix = make(library, normal(3, 2), device).t().requires_grad_()
        (column + matrix.double()).sum().backward()
        return [column.grad, matrix.grad, matrix.grad.stride()]

    assert_same_as_torch(scenario, device)


def test_a_leaf_frozen_after_forward_gets_nothing():
    x, w = leaf(1), leaf(2)
    loss = x * w
    w.requires_grad = False
    loss.backward()
    assert (x.grad.item(), w.grad) == (2, None)


def test_a_second_backward_needs_retain_graph():
    x = leaf(3)
    loss = x * x
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    assert x.grad.item() == 12


@pytest.mark.parametrize(
    ("misuse", "match"),
    [
        (lambda x: x.detach().sum().backward(), "does not require grad"),
        (lambda x: (x * 2).backward(), "scalar outputs"),
        (lambda x: (x * 2).backward(minifw.ones(3)), "shape"),
        (lambda x: setattr(x, "grad", minifw.ones(3)), "cannot assign"),
        (lambda x: setattr(x, "grad", minifw.ones(2).double()), "cannot assign"),
        (lambda x: x.detach().register_hook(print), "doesn't require grad"),
        (lambda x: x.detach().retain_grad(), "require grad"),
        (lambda x: (x.register_hook(minifw.sum), x.sum().backward()), "hook turned"),
    ],
)
def test_misuse(misuse, match):
    with pytest.raises(RuntimeError, match=match):
        misuse(leaf(1, 2))


def test_hooks_see_the_whole_gradient_in_order_and_may_replace_it(device):
    def scenario(library, device):
        seen = []
        x = make(library, normal(3), device, True)
        h = x * 2
        h.register_hook(seen.append)
        h.register_hook(lambda grad: grad * 10)
        h.register_hook(lambda grad: grad * 0).remove()
        h.register_hook(seen.append)
        x.register_hook(lambda grad: grad + 1)
        (h * h + h).sum().backward()
        return [*seen, x.grad]

    assert_same_as_torch(scenario, device)


def test_a_hook_watches_one_output_as_it_was_when_registered():
    def scenario(library, device):
        seen = []
        h = make(library, normal(4), device, True) * 1
        h.register_hook(seen.append)
        h.mul_(3)
        first, second = h.chunk(2)
        second.register_hook(seen.append)
        (first + 2 * second).sum().backward()
        return seen

    assert_same_as_torch(scenario, "cpu")


def test_retain_grad_follows_writes_and_comes_after_the_hooks(device):
    def scenario(library, device):
        x = make(library, normal(3), device, True)
        h, written, base = x * 2, x * 3, x * 4
        view = base[:2]
        for tensor in (x, h, h, written, view):
            tensor.retain_grad()
        h.register_hook(lambda grad: grad * 10)
        written.mul_(5)
        base.mul_(6)
        loss = (h * written).sum() + (view * view).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad, h.grad, written.grad, view.grad]

    assert_same_as_torch(scenario, device)


def test_backward_inside_a_hook():
    x, other = leaf(1), leaf(2)
    inner = other * 3
    x.register_hook(lambda grad: inner.backward(grad))
    (x * 5).backward()
    assert (x.grad.item(), other.grad.item()) == (5, 15)


def test_each_record_runs_once():
    x = y = leaf(1)
    calls = []
    for _ in range(60):
        y = y + y
        y.register_hook(calls.append)
    y.backward()
    assert (len(calls), x.grad.item()) == (60, 2.0**60)


def test_a_deep_graph_runs_and_is_freed(without_collector):
    limit = sys.getrecursionlimit()
    x = leaf(0)
    y = x + 1
    first = weakref.ref(y.grad_fn)
    for _ in range(20_000):
        y = y + 1
    y.backward()
    del y
    assert (x.grad.item(), first(), sys.getrecursionlimit()) == (1, None, limit)


def written_through_a_view(x):
    h = x * x
    h.retain_grad()
    h[0].mul_(x[1])
    return h


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("function", [minifw.exp, lambda x: x.softmax(0), written_through_a_view])
def test_nothing_waits_for_the_cycle_collector(function, backward, without_collector):
    x = leaf(1, 2)
    y = function(x)
    if backward:
        y.sum().backward()
    references = [weakref.ref(each) for each in (x, y, y.grad_fn, y._storage)]
    del x, y
    assert [reference() for reference in references] == [None] * 4


def test_only_what_backward_needs_is_kept_and_only_until_then(without_collector):
    unneeded = leaf(1, 2) * 2
    needed = unneeded + 1
    loss = needed.sin().sum()
    storages = [weakref.ref(x._storage) for x in (unneeded, needed)]
    del unneeded, needed
    assert [storage() is not None for storage in storages] == [False, True]
    loss.backward()
    assert storages[1]() is None


def test_memory_stays_flat_over_training(without_collector):
    model = minifw.nn.Linear(4, 4)
    optimizer = minifw.optim.SGD(model.parameters(), momentum=0.9)

    def memory_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(minifw.ones(2, 4)).tanh().sum().backward()
            optimizer.step()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = memory_after(1000)  # Python's own free lists fill up first
        after = memory_after(200)
    finally:
        tracemalloc.stop()
    assert after - before < 200 * 200  # far less per step than one leaked tensor takes
