"""The scan, the sorts and the weighted choice, at sizes where a row spans several blocks."""

import numpy as np
import pytest
import torch

import minifw
from minifw.core.op import find_plan
from minifw.kernels.cuda import ordering
from minifw.ops.choosing import CHOOSE, ORDER_OF_RANDOM_KEYS
from tests.oracle import assert_close, make, values

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 2500), 1), ((1100, 3), 0), ((2, 1100, 9), 1), ((70, 33), 1)]
)
def test_cumsum_across_chunks(shape, dim, cuda):
    array = RANDOM.integers(-9, 9, shape).astype(np.float32)
    x = make(minifw, array, cuda).requires_grad_()
    y = x.cumsum(dim)
    y.backward(x.detach())
    np.testing.assert_array_equal(values(y), array.cumsum(dim))
    np.testing.assert_array_equal(values(x.grad), np.flip(np.flip(array, dim).cumsum(dim), dim))


def test_cumsum_keeps_small_terms_and_infinities(cuda):
    array = np.array([2**24, *[1] * 2500, np.inf, 1], np.float32)
    found = values(make(minifw, array, cuda).cumsum(0))
    np.testing.assert_array_equal(found, array.cumsum(dtype=float).astype(np.float32))


@pytest.mark.parametrize("element", [np.float32, np.int64])
@pytest.mark.parametrize("shape", [(300, 5), (5, 700), (1, 2048), (2, 2049), (2, 10_300)], ids=str)
def test_sort_and_topk_are_stable_across_tiles(shape, element, cuda):
    if element is np.int64:
        special = [-(2**63), 2**63 - 1, 2**40, -(2**40)]
    else:
        special = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-45]
    array = RANDOM.choice(np.array([*special, *range(-40, 40)], element), shape)
    x, size = make(minifw, array, cuda), shape[-1]
    for descending, k in (False, size), (True, size), (True, 3), (False, size // 3):
        expected = torch.from_numpy(array).argsort(descending=descending, stable=True)
        assert_close(x.topk(k, largest=descending).indices, expected[:, :k], exact=True)


def test_sort_of_runs_that_do_not_interleave(cuda):
    x = minifw.arange(9000.0, device=cuda)
    assert x.argsort().tolist() == x.argsort(descending=True).tolist()[::-1] == list(range(9000))


@pytest.mark.parametrize("size", [1, 2, 7, 2100])
@pytest.mark.parametrize("few", [0, ordering.FEW_KEYS])
def test_random_keys_are_ordered_stably_even_if_their_top_bits_tie(
    size, few, cuda, monkeypatch, request
):
    monkeypatch.setattr(ordering, "FEW_KEYS", few)
    find_plan.cache_clear()
    request.addfinalizer(find_plan.cache_clear)
    keys = RANDOM.integers(0, 2**63 - 4, size)
    keys = RANDOM.choice(keys, size) + RANDOM.integers(0, 3, size)
    found = ORDER_OF_RANDOM_KEYS(make(minifw, keys, cuda))
    np.testing.assert_array_equal(values(found), keys.argsort(kind="stable"))


@pytest.mark.parametrize("shape", [(40, 1), (40, 7), (9, 1000), (4, 5000)], ids=str)
def test_one_choice_for_each_row_is_that_of_the_cpu(shape, cuda):
    weights = (RANDOM.random(shape) ** 8 * (RANDOM.random(shape) < 0.5)).astype(np.float32)
    weights[:, shape[1] // 2] += 0.1
    fractions = RANDOM.random((shape[0], 1))
    fractions[:2, 0] = 0, np.nextafter(1, 0)
    found, expected = (
        CHOOSE(*(make(minifw, x, device) for x in (weights, fractions)), most=2.0**48, blamed="")
        for device in (cuda, "cpu")
    )
    assert found.tolist() == expected.tolist()
    assert np.take_along_axis(weights, values(found).astype(int), 1).all()
