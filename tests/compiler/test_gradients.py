"""`.grad` across calls: accumulation, zeroing and keeping."""

import copy
import gc
import weakref

import pytest

import minifw
from minifw import nn, optim
from minifw.nn import functional as F
from tests.compiler.twins import check, grads, mlp, randn


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("zeroed", ["before", "after", "in the update"])
def test_micro_steps_and_update_compiled_apart(device, zeroed, set_to_none):
    def scenario(compile):
        model = mlp(device)
        optimizer = optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        micro_step = compile(lambda x: F.mse_loss(model(x), x).backward())

        @compile
        def update():
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if zeroed == "in the update":
                optimizer.zero_grad(set_to_none)
            return norm

        for i in range(5):
            if zeroed == "before":
                optimizer.zero_grad(set_to_none)
            for j in range(3):
                yield micro_step(randn(4, 8, device=device, seed=3 * i + j)), grads(model)
            yield update(), grads(model), list(model.parameters())
            if zeroed == "after":
                optimizer.zero_grad(set_to_none)

    check(scenario, traces=3)


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.detach()[0], lambda g: g.data])
def test_kept_gradients_survive_later_calls(device, keep):
    def scenario(compile):
        model, kept = mlp(device), []
        f = compile(lambda x: (model.zero_grad(), F.mse_loss(model(x), x).backward()))
        for i in range(7):
            f(randn(4, 8, device=device, seed=i))
            kept += map(keep, grads(model))
        yield kept

    check(scenario, traces=1)


def test_a_gradient_first_read_late_is_the_last_calls(device):
    """A replay leaves a gradient unmade until something reads it."""

    def scenario(compile):
        model = mlp(device)
        f = compile(lambda x: (model.zero_grad(), F.mse_loss(model(x), x).backward()))
        for i, rows in enumerate([4, 4, 2, 4, 2, 2]):
            f(randn(rows, 8, device=device, seed=i))
            if i == 2:
                yield grads(copy.deepcopy(model)), [x.grad is x.grad for x in model.parameters()]
        F.mse_loss(model(x := randn(4, 8, device=device)), x).backward()
        yield grads(model)

    check(scenario, traces=2)


def test_an_unread_gradient_outlives_its_step_and_keeps_no_program():
    w = randn(8, requires_grad=True)
    f = minifw.compile(lambda x: (setattr(w, "grad", None), (w * x).sum().backward()))
    for seed in range(3):
        f(x := randn(8, seed=seed))
    program = weakref.ref(f._cache.recordings[0].program)
    del f
    gc.collect()
    _filler = [minifw.zeros(8) for _ in range(64)]
    assert program() is None and minifw.equal(w.grad, x)


def test_a_write_to_a_returned_gradient_counts_for_the_leafs_too():
    w = randn(8, requires_grad=True)
    f = minifw.compile(lambda x: (setattr(w, "grad", None), (w * x).sum().backward(), w.grad)[2])
    for seed in range(3):
        returned = f(randn(8, seed=seed))
    loss = (w * w.grad).sum()
    returned.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_gradient_kept_as_an_array_survives_and_one_not_kept_is_reused():
    w, addresses = randn(3, requires_grad=True), set()
    f = minifw.compile(lambda x: (setattr(w, "grad", None), (w * x).sum().backward()))
    f(minifw.ones(3))
    kept = w.grad.numpy()
    for i in range(4):
        f(randn(3, seed=i))
        addresses.add(w.grad.data_ptr())
    assert kept.tolist() == [1, 1, 1] and len(addresses) == 1


def test_existing_gradients_accumulate_in_place_beside_eager_ones():
    def scenario(compile):
        model, x = mlp(), randn(4, 8)
        f = compile(lambda: model(x).sum().backward())
        model(x).square().sum().backward()
        first = grads(model)
        for _ in range(3):
            f()
            model(x).mean().backward()
            assert all(old is new for old, new in zip(first, grads(model), strict=True))
            yield first

    check(scenario, traces=1)


@pytest.mark.parametrize("shared_first", [False, True])
def test_gradients_that_share_memory(shared_first):
    def scenario(compile):
        a, b = randn(3, requires_grad=True), randn(3, seed=1, requires_grad=True)
        f = compile(lambda: ((a * b).sum().backward(), a.grad.exp() + b.grad.mul_(2)))
        for shared in [shared_first, not shared_first] * 3:
            a.grad = minifw.ones(3)
            b.grad = a.grad if shared else minifw.ones(3)
            yield f(), a.grad, b.grad

    check(scenario)


def test_two_leaves_never_share_a_gradient():
    def scenario(compile):
        f = compile(lambda a, b: ((a + b) * 3).sum().backward())
        for _ in range(3):
            a, b = randn(3, requires_grad=True), randn(3, requires_grad=True)
            yield f(a, b), a.grad.zero_(), b.grad

    check(scenario, traces=1)


def test_a_gradient_may_be_replaced_returned_or_saved_for_backward():
    def scenario(compile):
        w = randn(3, requires_grad=True)

        @compile
        def step():
            old, w.grad = w.grad, w.grad * 2 + 1
            return old, w.grad, w * old

        w.grad = minifw.ones(3)
        for _ in range(4):
            old, new, product = step()
            yield old, new.add_(1), w.grad, minifw.autograd.grad(product.sum(), w)

    check(scenario)


def test_an_argument_may_become_a_gradient():
    def scenario(compile):
        w = randn(3, requires_grad=True)
        f = compile(lambda x: setattr(w, "grad", x))
        for i in range(4):
            yield f(randn(6, seed=i)[i : i + 3]), w.grad

    check(scenario, traces=1)


def test_a_second_backward_from_a_returned_loss_raises():
    model = mlp()

    @minifw.compile
    def step(x):
        (loss := model(x).sum()).backward()
        return loss

    for _ in range(3):
        with pytest.raises(RuntimeError, match="a second time"):
            step(randn(4, 8)).backward()


def test_backward_into_history_from_before_the_call_is_eager():
    def scenario(compile):
        model, f = mlp(), compile(lambda y: y.square().sum().backward())
        for i in range(5):
            yield f(model(randn(4, 8, seed=i))), grads(model)

    check(scenario, warns="history that was recorded before the call")
