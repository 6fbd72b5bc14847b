"""Indexed writes without history touch only their own places, eager and compiled."""

import numpy as np
import pytest
import torch

import minifw
from tests.oracle import assert_close, make

CACHE = np.arange(2 * 3 * 50 * 4, dtype=np.float32).reshape(2, 3, 50, 4)


def by_position(cache, at, new):
    cache[:, :, at] = new


def by_sequence_and_position(cache, at, new):
    cache[at % 2, :, at] = new[0].transpose(0, 1)


def into_a_strided_view(cache, at, new):
    cache[:, 1:, ::2, 1:][at % 2, :, at // 2, -1] = new[0, 1:, :, 0].T


WRITES = [
    by_position,
    by_sequence_and_position,
    into_a_strided_view,
    lambda cache, at, new: cache.index_copy_(2, at, new),
    lambda cache, at, new: cache.transpose(0, 2).index_add_(0, at, new.transpose(0, 2)),
    lambda cache, at, new: cache.scatter_(2, at.view(2, 1).expand(new.shape), new),
    lambda cache, at, new: cache.permute(2, 0, 1, 3).index_put_((at, at % 2), new[0, :, 0], True),
]


def arguments(library, device, step=0):
    new = -CACHE[:, :, step : step + 2]
    return make(library, np.array([step + 7, step]), device), make(library, new, device)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_copies_nothing_large(write, device, monkeypatch):
    cache, expected = make(minifw, CACHE, device), torch.tensor(CACHE)
    backend, sizes = cache._storage.backend, []
    allocate = backend.allocate
    monkeypatch.setattr(backend, "allocate", lambda n: sizes.append(n) or allocate(n))
    write(cache, *arguments(minifw, device))
    assert max(sizes) < CACHE.nbytes / 10
    write(expected, *arguments(torch, "cpu"))
    assert_close(cache, expected, exact=True)


@pytest.mark.parametrize("write", WRITES)
def test_compiled_reads_keep_their_order_around_a_write(write, device):
    def step(cache, at, new):
        before, copy = cache * 2, cache.clone()
        write(cache, at, new)
        doubled = cache * 2
        write(doubled, at, new)
        write(copy, at + 2, new)
        return before + 1, doubled + 1, cache * 2, copy

    compiled = minifw.compile(step, fullgraph=True)
    cache, expected = make(minifw, CACHE, device), torch.tensor(CACHE)
    for turn in range(3):
        found = compiled(cache, *arguments(minifw, device, turn))
        wanted = step(expected, *arguments(torch, "cpu", turn))
        for ours, theirs in zip((*found, cache), (*wanted, expected), strict=True):
            assert_close(ours, theirs, exact=True)


def test_a_write_may_read_its_own_target(device):
    x = minifw.tensor([1, 2, 3, 0], device=device)
    assert x.scatter_(0, x, x).tolist() == [0, 1, 2, 3]
    x[minifw.tensor([3, 2, 1, 0], device=device)] = x
    assert x.tolist() == [3, 2, 1, 0]


def test_a_bad_index_reaches_no_gap_between_the_rows(device):
    base = minifw.zeros(4, 6, device=device)
    with pytest.raises(IndexError, match="out of range"):
        base[:, :3][[0], [4]] = 1
        base.tolist()
    assert not base.any()


def test_backward_notices_a_write_to_what_it_saved():
    weight, x = minifw.ones(2, 3, requires_grad=True), minifw.ones(2, 3)
    loss = (weight * x).sum()
    x[[0], [1]] = 5
    with pytest.raises(RuntimeError, match=r"in-?place"):
        loss.backward()


@pytest.mark.parametrize("width", [8, 9, 12])
@pytest.mark.parametrize("start", [0, 1, 4])
def test_whole_rows_move_whatever_their_alignment(start, width, device):
    def moved(library, device):
        table = make(library, np.arange(5 * 3 * 16, dtype=np.float32), device).view(5, 3, 16)
        window, rows = table[..., start : start + width], library.tensor([4, -5], device=device)
        window[rows, rows % 3] = window[rows // 2, rows % 2]
        return table

    assert_close(moved(minifw, device), moved(torch, "cpu"), exact=True)


def test_a_bad_index_among_several_is_named(device):
    with pytest.raises(IndexError, match="index -7 is out of range for size 6"):
        minifw.zeros(4, 6, device=device)[[0, 1], [2, -7]].tolist()


def test_counts_alone_repeat_their_own_places(device):
    assert minifw.repeat_interleave(minifw.tensor([2, 0, 1], device=device)).tolist() == [0, 0, 2]
