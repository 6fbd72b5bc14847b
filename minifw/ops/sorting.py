"""Sorting. It is always stable, and NaN counts as the largest value."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, check_dim
from minifw.core.op import Op
from minifw.ops.comparison import where
from minifw.ops.creation import arange
from minifw.ops.elementwise import Elementwise
from minifw.ops.keywords import numpy_keywords
from minifw.ops.reductions import ValuesAndIndices

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _precedes(x: Array, y: Array, x_place: Array, y_place: Array) -> Any:
    ties = (x == y) | ((x != x) & (y != y))
    return np.where(ties, x_place < y_place, (x < y) | (y != y))


PRECEDES = Elementwise(
    "precedes",
    _precedes,
    "x == y || (x != x && y != y) ? x_place < y_place : x < y || y != y",
    lambda inputs: ([x.dtype for x in inputs], dtypes.bool),
    "x y x_place y_place",
)


def _bitonic_rounds(size: int) -> Iterator[int]:
    """Per round, the bits in which each place differs from the place that it is compared with.

    To merge two sorted runs, the first round pairs mirrored places, and later ones halve the
    distance. The earlier element always goes to the lower place, so a short row needs no padding.
    """
    for level in range((size - 1).bit_length()):
        yield 2 ** (level + 1) - 1
        yield from (2**power for power in reversed(range(level)))


class Argsort(Op):
    """The order of the last dimension."""

    def infer(self, x: Layout, *, descending: bool) -> Layout:
        return Layout.dense(dtypes.int64, x.shape)

    def reference(self, x: Array, *, descending: bool) -> Any:
        if not descending:
            return np.argsort(x, kind="stable")
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]

    def definition(self, x: Tensor, *, descending: bool) -> Tensor:
        size = x.shape[-1]
        places = arange(size, device=x.device)

        @functools.cache
        def pairing(bits: int) -> tuple[Tensor, Tensor]:
            partners = where((places ^ bits) < size, places ^ bits, places)
            return partners.expand(x.shape), places < partners

        values, order = x.contiguous(), places.expand(x.shape).contiguous()
        for partners, is_lower in map(pairing, _bitonic_rounds(size)):
            other_values, other_order = values.gather(-1, partners), order.gather(-1, partners)
            compared = (other_values, values) if descending else (values, other_values)
            stays = PRECEDES(*compared, order, other_order) == is_lower
            values, order = where(stays, values, other_values), where(stays, order, other_order)
        return order


ARGSORT = Argsort()


def _order(op: str, input: Tensor, dim: int, descending: bool) -> Tensor:
    dim = check_dim(op, dim, input.ndim)
    if input.ndim == 0:
        return input.new_zeros((), dtype=dtypes.int64)
    rows = input.detach().transpose(dim, -1)
    return ARGSORT(rows, descending=bool(descending)).transpose(dim, -1).contiguous()


@numpy_keywords
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    return _order("argsort", input, dim, descending)


@numpy_keywords
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> ValuesAndIndices:
    indices = _order("sort", input, dim, descending)
    return ValuesAndIndices(input.gather(dim, indices), indices)


@numpy_keywords
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The first `k` of a sort, whatever `sorted` says."""
    dim = check_dim("topk", dim, input.ndim)
    size = input.shape[dim] if input.ndim else 1
    if not 0 <= k <= size:
        raise RuntimeError(f"topk: k is {k}, but dimension {dim} has {size} elements.")
    indices = _order("topk", input, dim, largest)
    indices = indices.narrow(dim, 0, k).contiguous() if input.ndim else indices
    return ValuesAndIndices(input.gather(dim, indices), indices)
