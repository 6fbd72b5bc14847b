"""Sizes beyond the table's: long rows, many duplicates, lengths around a power of two."""

import math

import numpy as np
import pytest
import torch

import minifw
from minifw.nn import functional as F
from tests.oracle import assert_close, assert_same_as_torch, make, normal, values


@pytest.mark.parametrize("size", [2, 3, 15, 16, 17, 300])
def test_sort_is_stable_at_any_length(size, device):
    rows = normal(2, size).round()
    rows[:, ::7] = np.nan

    def scenario(library, device):
        x = make(library, rows, device)
        return [*x.sort(stable=True), *x.sort(descending=True, stable=True)]

    assert_same_as_torch(scenario, device, exact=True)


@pytest.mark.parametrize("size", [600, pytest.param(50_257, marks=pytest.mark.gpu)])
def test_sampling_from_a_vocabulary(size, device):
    logits = np.random.default_rng(0).permutation(size).astype(np.float32)[None] / size

    def scenario(library, device):
        x = make(library, logits, device)
        return [*x.topk(200), x.softmax(-1).cumsum(-1), (x > 0.9).nonzero()]

    assert_same_as_torch(scenario, device)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
def test_long_sums_keep_their_small_terms(name, device):
    x = make(minifw, np.full(10_000, 0.1, np.float32), device).to(getattr(minifw, name))
    exact = make(torch, values(x)).double().cumsum(0).to(getattr(torch, name))
    assert_close(x.cumsum(0), exact)
    assert_close(x.sum(), exact[-1])


def test_long_column_sums_keep_their_small_terms(device):
    x = minifw.full((50_000, 2), 0.1, device=device)
    assert_close(x.sum(0), torch.full((2,), 5000.0))


@pytest.mark.parametrize("count", [10, 10_000])
def test_duplicate_ids_add_up_and_padding_gets_nothing(count, device):
    table = minifw.zeros(3, 8, dtype=minifw.float16, device=device, requires_grad=True)
    F.embedding(minifw.arange(count, device=device) % 2, table, padding_idx=0).sum().backward()
    assert table.grad.tolist() == [[0] * 8, [count / 2] * 8, [0] * 8]


def test_ignored_rows_count_for_nothing(device):
    logits = minifw.zeros(3, 4, device=device, requires_grad=True)
    loss = F.cross_entropy(logits, minifw.tensor([1, -100, 2], device=device))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(4))
    assert logits.grad[1].tolist() == [0] * 4


@pytest.mark.parametrize("keys", [1, 63, 65])
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_attention_over_partial_tiles(name, keys, device):
    def scenario(library, device):
        shapes = (1, 2, 3, 16), (1, 2, keys, 16), (1, 2, keys, 16)
        arrays = [normal(*shape, dtype=name, seed=seed) for seed, shape in enumerate(shapes)]
        inputs = [make(library, array, device, True) for array in arrays]
        last_two = make(library, np.arange(keys)[None] >= keys - 2, device)
        out = library.nn.functional.scaled_dot_product_attention(*inputs, last_two)
        upstream = make(library, normal(*out.shape, dtype=name, seed=3), device) / 4
        return [out, *library.autograd.grad(out, inputs, upstream)]

    assert_same_as_torch(scenario, device)


@pytest.mark.parametrize(("inner", "columns"), [(16, 5), (5, 16), (3, 9)])
def test_a_padded_product_is_the_plain_one(inner, columns, device, pad_small_products):
    shapes = (2, 3, inner), (columns, inner), (columns,), (2, 3, columns)
    *inputs, upstream = (minifw.randint(-3, 4, shape).bfloat16().to(device) for shape in shapes)
    leaves = [x.requires_grad_() for x in inputs]

    def step():
        out = minifw.nn.functional.linear(*leaves)
        return [out.detach(), *minifw.autograd.grad(out, leaves, upstream)]

    plain = step()
    pad_small_products()
    for padded in (step(), minifw.compile(step)()):
        assert all(map(minifw.equal, padded, plain)) and padded[0].is_contiguous()


def test_a_size_may_be_given_by_keyword():
    assert minifw.zeros(size=(2, 3)).shape == minifw.randn(size=[2, 3]).shape == (2, 3)


@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_a_compiled_softmax_of_nothing(shape, device):
    x = minifw.zeros(shape, device=device, requires_grad=True)
    step = minifw.compile(lambda x: x.softmax(-1) + x.log_softmax(-1), fullgraph=True)
    step(x).sum().backward()
    assert x.grad.shape == shape
