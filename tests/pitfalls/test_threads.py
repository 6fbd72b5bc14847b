"""Grad mode, autocast and tracing belong to a thread, and two threads can train two models."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import minifw
from minifw import nn
from minifw.compiler.names import own_attributes
from minifw.nn import functional as F
from minifw.utils.checkpoint import checkpoint
from tests.compiler.twins import counts, randn
from tests.oracle import assert_close


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def side_by_side(*functions):
    """With the interpreter switching threads as often as it can."""
    interval, start = sys.getswitchinterval(), threading.Barrier(len(functions))

    def run(function):
        start.wait()
        return function()

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(run, functions))
    finally:
        sys.setswitchinterval(interval)


def modes():
    y = F.linear(minifw.ones(1, 1), minifw.ones(1, 1, requires_grad=True))
    return y.requires_grad, y.dtype


def test_grad_mode_and_autocast_reach_no_other_thread():
    with minifw.no_grad(), minifw.autocast("cpu"):
        assert in_another_thread(modes) == (True, minifw.float32)
        assert modes() == (False, minifw.bfloat16)
    in_another_thread(lambda: minifw.set_grad_enabled(False))
    assert modes() == (True, minifw.float32)


def test_one_context_manager_serves_two_threads():
    shared = minifw.enable_grad()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(minifw.set_grad_enabled, False).result()
        with shared:
            pool.submit(shared.__enter__).result()
        assert minifw.is_grad_enabled()
        pool.submit(shared.__exit__).result()
        assert not pool.submit(minifw.is_grad_enabled).result()


def test_a_trace_takes_in_no_other_threads_ops(device):
    count, tracing, counted = minifw.zeros(1, device=device), threading.Lock(), threading.Lock()

    def count_once():
        with tracing:
            value = count.add_(1).item()
        counted.release()
        return value

    @minifw.compile(fullgraph=True)
    def step(x):
        y = x + 1
        tracing.release()
        with counted:
            return y + 1

    tracing.acquire()
    counted.acquire()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(count_once)
        assert [step(minifw.ones(1, device=device)).item() for _ in range(3)] == [3] * 3
    assert other.result() == count.item() == 1 and counts(step) == (1, 0)


def trainer(model, way, device, seed):
    """A function that trains a copy of the model, and returns its losses and weights."""
    model = copy.deepcopy(model)
    optimizer = minifw.optim.AdamW(model.parameters(), 0.01)
    forward = minifw.compile(model) if way == "module" else model

    def step(x):
        optimizer.zero_grad()
        loss = F.mse_loss(forward(x), x)
        loss.backward()
        optimizer.step()
        return loss

    run = minifw.compile(step) if way == "step" else step

    def train():
        losses = []
        for number in range(12):
            x = randn(8, 8, device=device, seed=seed + number)
            losses.append(run(x).detach())
            with minifw.no_grad():
                losses.append(F.mse_loss(model(x), x))
        assert way == "eager" or counts(run if way == "step" else forward) == (1, 0)
        return [*losses, *(x.detach() for x in model.parameters())]

    return train


@pytest.fixture(params=[True, False], ids=["deterministic", "tuned"])
def deterministic(request):
    minifw.use_deterministic_algorithms(request.param)
    yield request.param
    minifw.use_deterministic_algorithms(False)


@pytest.mark.parametrize("ways", ["eager eager", "eager step", "step step", "module step"])
def test_two_threads_train_as_one_after_the_other(ways, deterministic, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).to(device)

    def trainers():
        return [trainer(model, way, device, 100 * i) for i, way in enumerate(ways.split())]

    if not deterministic:  # a capture times cuBLASLt's algorithms, and eager then uses its choice
        side_by_side(*trainers())
    together = side_by_side(*trainers())
    for found, train in zip(together, trainers(), strict=True):
        for actual, expected in zip(found, train(), strict=True):
            assert_close(actual, expected, exact=True)


def test_threads_lose_no_gradient_of_a_shared_weight():
    weight = minifw.zeros(1 << 16, requires_grad=True)

    def backwards():
        for _ in range(100):
            weight.sum().backward()

    side_by_side(*[backwards] * 4)
    assert weight.grad.unique().tolist() == [400]


def test_a_trace_adds_nothing_to_a_class_that_another_may_be_reading():
    class Plain:
        pass

    before = set(vars(Plain))
    own_attributes(Plain)
    assert set(vars(Plain)) == before


def test_two_threads_never_get_the_same_draw():
    def drawer(draw):
        return lambda: [tuple(draw().tolist()) for _ in range(300)]

    draws = [minifw.compile(lambda: minifw.rand(4)), lambda: minifw.rand(4)]
    first, second = side_by_side(*map(drawer, draws))
    assert len({*first, *second}) == 600


@pytest.mark.parametrize("compile", [lambda x: x, minifw.compile], ids=["eager", "compiled"])
def test_a_checkpoint_repeats_its_own_draws_and_no_others(compile):
    drop, others = compile(nn.Dropout(0.5)), []

    def block(x):
        for _ in range(1 + len(others)):  # in backward, the other thread draws more
            others.append(in_another_thread(lambda: minifw.rand(1).item()))
        return drop(x)

    x = minifw.ones(64, requires_grad=True)
    y = checkpoint(block, x)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist()
    assert len({*others, *(minifw.rand(1).item() for _ in range(3))}) == 6
