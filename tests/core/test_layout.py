"""Layouts of views and results against PyTorch's, over random chains of views."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import minifw
from minifw.core.layout import Layout
from tests.oracle import assert_close, make, normal


def geometry(x):
    """The stride of a dimension of size one means nothing, and may differ from PyTorch's."""
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size != 1]
    return tuple(x.shape), strides, x.storage_offset(), x.is_contiguous()


def random_view(chance, shape):
    dim = chance.randrange(len(shape))
    start, step = chance.randrange(shape[dim]), chance.choice([1, 1, 2])
    order = chance.sample(range(len(shape)), len(shape))
    factor = chance.choice([n for n in (1, 2, 3, 4, 6) if math.prod(shape) % n == 0])
    return chance.choice(
        [
            lambda x: x.permute(order),
            lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
            lambda x: x.unsqueeze(dim),
            lambda x: x.select(dim, start).unsqueeze(0),
            lambda x: x.unsqueeze(dim).expand(*shape[:dim], 2, *shape[dim:]),
            lambda x: x.view(factor, -1),
            lambda x: x.reshape(-1, factor),
            lambda x: x.flatten(dim),
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_chains_of_views_have_pytorchs_layouts_and_gradients(seed):
    chance = random.Random(seed)
    for _ in range(20):
        roots = [make(library, normal(2, 6, 4), requires_grad=True) for library in (minifw, torch)]
        ours, theirs = roots
        for _ in range(5):
            view = random_view(chance, tuple(theirs.shape))
            try:
                theirs = view(theirs)
            except RuntimeError:
                with pytest.raises(RuntimeError, match=r"Use \.reshape"):
                    view(ours)
            else:
                ours = view(ours)
            assert geometry(ours) == geometry(theirs)
        assert_close(ours, theirs, exact=True)
        for library, result in ((minifw, ours), (torch, theirs)):
            result.backward(make(library, normal(*result.shape)))
        assert_close(roots[0].grad, roots[1].grad)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("step", [1, 2])
def test_results_keep_the_order_of_dimensions(order, step):
    def results(library):
        x = library.ones(2, 3, 8)[..., ::step].permute(order)
        made = x + 1, x.exp(), x * library.ones(x.shape), x.clone(), x.double(), x.contiguous()
        made += x.masked_fill(x > 0, 2), x.tril(), x.triu(), x.nan_to_num(), x.flip(0, 2)
        return [geometry(y) for y in (*made, library.zeros_like(x))]

    assert results(minifw) == results(torch)


BINARY = "add sub mul div pow maximum minimum remainder atan2 eq ne lt le gt ge logical_and"


@pytest.mark.parametrize("name", [*BINARY.split(), "__lt__", "__le__", "__gt__", "__ge__"])
def test_of_two_orders_a_result_takes_its_first_operands(name):
    """Whether `contiguous` then copies decides what a later write reaches."""

    def results(library):
        x, y = library.ones(2, 3), library.ones(3, 2).t()
        return [geometry(getattr(a, name)(b)) for a, b in ((x, y), (y, x))]

    assert results(minifw) == results(torch)


def test_a_layout_knows_exactly_whether_it_overlaps_itself():
    for shape in itertools.product([1, 2, 3], repeat=3):
        for strides in itertools.product([0, 1, 2, 3, 6], repeat=3):
            layout = Layout(minifw.float32, shape, strides)
            places = np.tensordot(strides, np.indices(shape), 1).ravel()
            assert layout.extent == places.max() + 1
            assert layout.overlaps_itself == (len(set(places)) < layout.numel)
            assert layout.is_dense == (sorted(places) == list(range(layout.numel)))


def test_as_strided_counts_its_offset_from_the_storage(device):
    tail = minifw.arange(10, device=device)[4:]
    assert tail.as_strided((2, 2), (1, 2)).tolist() == [[4, 6], [5, 7]]
    assert tail.as_strided((3,), (3,), 1).tolist() == [1, 4, 7]
    with pytest.raises(RuntimeError, match="out of bounds"):
        tail.as_strided((7,), (1,))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_copy_of_an_expanded_tensor_keeps_the_order_of_the_other_dimensions(order):
    found, wanted = (x.ones(3, 4).expand(2, 3, 4).permute(order).clone() for x in (minifw, torch))
    assert found.stride() == wanted.stride()


def test_flattening_one_dimension_returns_the_tensor_itself():
    x = minifw.ones(2, 3)
    assert x.flatten(1) is x and minifw.ones(()).flatten().shape == (1,)


def test_shapes_slice_and_concatenate():
    shape = minifw.empty(2, 3, 4).shape
    assert isinstance(shape[1:], minifw.Size) and shape[1:].numel() == 12
    assert minifw.empty(shape[:1] + shape[2:]).shape == (2, 4)
    assert repr(shape) == "minifw.Size([2, 3, 4])"


def test_a_broadcast_result_orders_its_dimensions_as_in_pytorch():
    chance, shape = np.random.default_rng(0), (2, 3, 4, 5)

    def operand(dtype):
        sizes, order = np.where(chance.random(4) < 0.3, 1, shape), chance.permutation(4)
        return np.zeros(sizes[order], dtype).transpose(order.argsort())

    for _ in range(400):
        arrays = [operand(dtype) for dtype in (bool, np.float32, np.float32)]
        if np.broadcast(*arrays).shape == shape:
            found, wanted = (x.where(*map(x.from_numpy, arrays)) for x in (minifw, torch))
            assert found.stride() == wanted.stride(), [(x.shape, x.strides) for x in arrays]
