"""What goes stale when a step is replayed: numbers, outputs, randomness, addresses, assumptions."""

import copy
import gc
import math
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import minifw
from minifw import nn, optim
from minifw.nn import functional as F
from tests.compiler.twins import check, counts, grads, mlp, randn
from tests.oracle import assert_close


def training_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        return loss

    return step


def test_the_learning_rate_is_followed_and_no_update_is_extra(device):
    p = nn.Parameter(minifw.zeros(1, device=device))
    optimizer = optim.SGD([p], lr=1)

    @minifw.compile
    def step():
        optimizer.zero_grad()
        p.sum().backward()
        optimizer.step()

    for lr in (1, 1, 1, 1, 0.5, 0):
        optimizer.param_groups[0]["lr"] = lr
        step()
    assert p.item() == -4.5
    assert counts(step) == (1, 0)


def test_adams_settings_and_step_count_are_followed(device):
    def scenario(compile):
        model = mlp(device)
        optimizer = optim.AdamW(model.parameters())
        step = compile(training_step(model, optimizer))
        for i in range(8):
            optimizer.param_groups[0].update(
                lr=0.01 * i, betas=(0.9 - i / 20, 0.99), eps=1e-3 * (i + 1), weight_decay=i / 10
            )
            yield step(randn(4, 8, device=device, seed=i))
        yield list(model.parameters()), optimizer.state_dict()

    check(scenario, traces=1)


def test_momentum_is_set_up_once_and_then_replayed():
    def scenario(compile):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
        step = compile(training_step(model, optimizer))
        yield from (step(randn(4, 8, seed=i)) for i in range(6))

    check(scenario, traces=1)


def test_equal_looking_numbers_are_told_apart():
    def scenario(compile):
        f = compile(lambda x, k: (x * k, 1 / (x * k)))
        for k in (1, 1.0, True, 0.0, -0.0, math.nan, 2) * 2:
            yield f(minifw.arange(1, 4), k)

    check(scenario, traces=7)


def test_results_are_the_callers_to_keep(device):
    f = minifw.compile(lambda x: 2 * x)
    kept = [f(minifw.full((3,), float(x), device=device)) for x in range(1, 7)]
    assert [y.tolist() for y in kept] == [[2.0 * x] * 3 for x in range(1, 7)]
    assert counts(f) == (1, 0)


def test_writing_to_a_result_does_not_change_the_next():
    def scenario(compile):
        f = compile(lambda: (minifw.tensor([1.0, 2.0]), minifw.zeros(2)))
        for _ in range(4):
            yield [y.add_(1) for y in f()]

    check(scenario, traces=1)


def test_a_result_can_be_fed_back(device):
    def scenario(compile):
        f, s = compile(lambda s: s.t() + 1), randn(96, 96, device=device)
        for _ in range(7):
            yield (s := f(s))

    check(scenario, traces=2, exact=True)


def test_every_call_and_every_dropout_draws_anew(device):
    def two_masks(x):
        F.dropout(x, 0.5)  # dead code, which still uses up its call number
        return F.dropout(x, 0.5), F.dropout(x, 0.5)

    def scenario(compile):
        f, x, masks = compile(two_masks), minifw.ones(1000, device=device), []
        for _ in range(5):
            masks += (*f(x), F.dropout(x, 0.5))
        assert len({tuple(mask.tolist()) for mask in masks}) == 15
        yield masks
        minifw.manual_seed(7)
        yield f(x), minifw.get_rng_state()

    check(scenario, traces=1, exact=True)


def test_each_generator_keeps_its_own_count():
    def scenario(compile):
        own = minifw.Generator().manual_seed(3)
        f = compile(lambda: (minifw.rand(4, generator=own), minifw.randn(4)))
        for _ in range(4):
            yield f(), minifw.rand(2, generator=own)

    check(scenario, traces=1, exact=True)


def test_backward_draws_the_same_mask_after_other_draws(device):
    f = minifw.compile(nn.Dropout(0.5))
    inputs = [minifw.ones(64, device=device, requires_grad=True) for _ in range(4)]
    for x, y in [(x, f(x)) for x in inputs]:
        minifw.rand(3, device=device)
        y.sum().backward()
        assert_close(x.grad, y.detach(), exact=True)
    assert counts(f) == (1, 0)


def test_memory_allocated_between_replays_is_left_alone(device):
    model, sevens = mlp(device), []
    step = minifw.compile(training_step(model, optim.AdamW(model.parameters())))
    for i in range(6):
        step(randn(4, 8, device=device, seed=i))
        sevens += (minifw.full((size,), 7.0, device=device) for size in (8, 32, 64))
    assert all(set(x.tolist()) == {7.0} for x in sevens)
    assert counts(step) == (1, 0)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_state_between_replays_resumes_exactly(device, assign):
    def scenario(compile):
        model = mlp(device, dropout=0.5)
        optimizer = optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        step, x = compile(training_step(model, optimizer)), randn(4, 8, device=device)
        yield [step(x) for _ in range(3)]
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict(), minifw.get_rng_state()))
        straight = [step(x).item() for _ in range(3)]
        model.load_state_dict(saved[0], assign=assign)
        optimizer.load_state_dict(saved[1])
        minifw.set_rng_state(saved[2])
        yield (resumed := [step(x) for _ in range(3)])
        assert assign or [loss.item() for loss in resumed] == straight

    check(scenario, traces=3 if assign else 2)


def test_other_shapes_strides_and_types_get_their_own_traces(device):
    def scenario(compile):
        f, x = compile(lambda x: (x * 2 + x.is_contiguous()).sum(0)), randn(4, 4, device=device)
        for _ in range(3):
            yield [f(y) for y in (x, x[:3], x.t(), x[:, ::2], x[:1].expand(4, 4), x.double())]
            yield f(x[:0]), f(x.flatten()[1:13].view(3, 4))

    check(scenario, traces=7)


def test_modes_get_their_own_traces():
    def scenario(compile):
        model, x = mlp(dropout=0.5), randn(4, 8)
        f = compile(lambda x: model(x))
        for _ in range(3):
            for training in (True, False):
                model.train(training)
                with minifw.no_grad():
                    yield f(x)
                yield f(x)
                with minifw.autocast("cpu"):
                    yield f(x)

    check(scenario, traces=6)


def test_a_branch_on_a_value_never_freezes(device):
    def step(x):
        y = x * 2
        return y + 1 if y.sum().item() > 1 else y - 1

    def scenario(compile):
        f = compile(step)
        yield from (f(minifw.full((2,), x, device=device)) for x in (1.0, 1.0, -1.0, 1.0, -1.0))

    check(scenario, warns=rf"reads a tensor's value, at .*:{step.__code__.co_firstlineno + 2}\.")


@pytest.mark.parametrize("dtype", [minifw.float32, minifw.float64])
def test_fused_constants_are_the_very_ones_that_eager_uses(device, dtype):
    def scenario(compile):
        f, x = compile(lambda x, k: -(x * k)), randn(9, device=device).to(dtype)
        yield from (f(x, k) for k in (1 / 7, math.inf, -math.inf, math.nan, 1e-30) * 2)

    check(scenario, traces=5, exact=True)


def test_a_long_chain_needs_no_recursion():
    x, limit = minifw.zeros(2, requires_grad=True), sys.getrecursionlimit()

    @minifw.compile
    def chain():
        y = x
        for _ in range(5 * limit):
            y = y + 1
        y.sum().backward()
        return y

    x.grad = minifw.zeros(2)
    for _ in range(2):
        y = chain()
    assert (y.tolist(), x.grad.tolist()) == ([5 * limit] * 2, [2] * 2)
    assert counts(chain) == (1, 0) and sys.getrecursionlimit() == limit


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("whole_step", [True, False])
def test_memory_stays_flat_with_no_collector(no_collector, whole_step):
    model, x = mlp(), randn(2048, 8)
    optimizer = optim.SGD(model.parameters(), 0.01)
    compiled = minifw.compile(training_step(model, optimizer) if whole_step else model)
    step, sizes = compiled if whole_step else training_step(compiled, optimizer), []
    step(x)
    gc.collect()
    tracemalloc.start()
    for _ in range(3):
        for _ in range(15):
            step(x.clone())
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < x.numel() * x.element_size()
    assert gc.collect() == 0 and counts(compiled) == (1, 0)


@pytest.mark.parametrize("backward", [False, True])
def test_no_call_keeps_its_arguments_or_results_alive(no_collector, backward):
    model = minifw.compile(mlp())
    for _ in range(3):
        x = randn(4, 8, requires_grad=True).exp()
        y = model(x)
        if backward:
            y.sum().backward()
        references = [weakref.ref(each) for t in (x, y) for each in (t, t._storage.owner)]
        del x, y
        assert [reference() for reference in references] == [None] * 4


def test_two_threads_share_one_compiled_module():
    model = mlp()
    compiled, inputs = minifw.compile(model), [randn(4 + i % 3, 8, seed=i) for i in range(120)]

    def gradient(function, x):
        return minifw.autograd.grad(function(x).square().sum(), model[0].weight)[0]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            found = list(pool.map(lambda x: gradient(compiled, x), inputs))
    finally:
        sys.setswitchinterval(interval)
    for x, actual in zip(inputs, found, strict=True):
        assert_close(actual, gradient(model, x))
    assert counts(compiled) == (3, 0) and grads(model) == [None] * 4
