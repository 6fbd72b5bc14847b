"""What compiled steps take of a device's memory, and what happens when there is none."""

import contextlib
import copy
import gc
import itertools
import weakref
from unittest import mock

import pytest

import minifw
from minifw import nn
from minifw.compiler import scratch
from minifw.core.backend import backend_for
from minifw.core.state import process
from tests.oracle import assert_close


def held_bytes(monkeypatch):
    """A function that gives the bytes of the CPU's later allocations that are still in use."""
    backend, sizes = backend_for("cpu"), []
    allocate = backend.allocate

    def counted(nbytes):
        owner, pointer = allocate(nbytes)
        sizes.append(nbytes)
        weakref.finalize(owner, sizes.remove, nbytes)
        return owner, pointer

    def held():
        gc.collect()
        return sum(sizes)

    monkeypatch.setattr(backend, "allocate", counted)
    return held


@contextlib.contextmanager
def refusing(device, number):
    """The device has no room for the allocation of that number."""
    backend, numbers = backend_for(device), itertools.count(1)
    allocate = backend.allocate

    def allocate_or_refuse(nbytes):
        if next(numbers) == number:
            raise minifw.OutOfMemoryError("out of memory")
        return allocate(nbytes)

    with mock.patch.object(backend, "allocate", allocate_or_refuse):
        yield


def outer_sum(x):
    return (x @ x.T).sum()


def test_shapes_and_functions_share_one_arena(monkeypatch):
    monkeypatch.setattr(scratch._thread, "scratches", {})  # without other tests' steps
    held, arena = held_bytes(monkeypatch), 4 * 300**2
    large, small = minifw.compile(outer_sum), minifw.compile(outer_sum)
    small(minifw.ones(10, 1))
    for rows in 299, 300, 298, 299:
        assert large(minifw.ones(rows, 1)).item() == rows**2
    assert small(minifw.ones(10, 1)).item() == 100
    assert arena <= held() < 1.1 * arena
    del large
    gc.collect()
    assert small(minifw.ones(10, 1)).item() == 100 and held() < 0.1 * arena


def test_the_arena_stays_while_a_step_needs_most_of_it(monkeypatch):
    monkeypatch.setattr(scratch._thread, "scratches", {})
    largest, other = minifw.compile(outer_sum), minifw.compile(outer_sum)
    largest(minifw.ones(300, 1))
    other(minifw.ones(290, 1))
    held = held_bytes(monkeypatch)
    del largest
    gc.collect()
    assert other(minifw.ones(290, 1)).item() == 290**2 and held() < 290**2


@pytest.mark.gpu
def test_a_growing_arena_leaves_no_old_ones_in_the_pool(monkeypatch):
    monkeypatch.setattr(scratch._thread, "scratches", {})
    minifw.cuda.empty_cache()
    before, step = minifw.cuda.memory_reserved(), minifw.compile(outer_sum)
    for rows in range(8000, 8500, 100):
        step(minifw.ones(rows, 1, device="cuda"))
    assert minifw.cuda.memory_reserved() - before < 2 * 4 * 8400**2


def test_a_run_within_a_run_gets_other_memory():
    memory = scratch.Scratch(backend_for("cpu"))
    with memory.lent(100) as outer, memory.lent(100) as inner:
        assert inner != outer
    with memory.lent(50) as later:
        assert later == outer


def test_a_refused_tensor_gives_its_size():
    for kind in minifw.OutOfMemoryError, MemoryError, RuntimeError:
        with pytest.raises(kind, match="CPU out of memory: asked for 4,294,967,296 MiB"):
            minifw.empty(2**50)


@pytest.mark.parametrize("compiles", ["nothing", "the model", "the step"])
def test_a_smaller_batch_runs_wherever_memory_ran_out(compiles, device):
    first = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)).to(device)
    x = minifw.randn(8, 4).to(device)
    expected = minifw.autograd.grad(first(x[:4]).square().sum(), list(first.parameters()))
    for refused in itertools.count(1):
        model = minifw.compile(copy.deepcopy(first), disable=compiles != "the model")

        def step(inputs, model=model):
            model.zero_grad()
            model(inputs).square().sum().backward()

        run = minifw.compile(step, disable=compiles != "the step")
        try:
            with refusing(device, refused):
                run(x)
        except minifw.OutOfMemoryError:
            run(x[:4])
            for parameter, grad in zip(model.parameters(), expected, strict=True):
                assert_close(parameter.grad, grad)
        else:
            break
    assert refused > 5


def test_unshared_memory_changes_no_result(device, monkeypatch):
    x = minifw.randn(6, 4).to(device)

    def chain(x):
        return ((x @ x.T) @ x) @ x.T @ x

    monkeypatch.setattr(process, "unshared_memory", True)
    step = minifw.compile(chain)
    for _ in range(2):
        assert_close(step(x), chain(x))
    assert step._cache.recordings[0].program.arena_bytes == 0
