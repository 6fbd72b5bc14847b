"""Sorting. It is always stable, and NaN counts as the largest value."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, check_dim
from minifw.core.op import Op
from minifw.ops.keywords import numpy_keywords
from minifw.ops.reductions import ValuesAndIndices

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Argsort(Op):
    """The first `k` places in the order of each contiguous row."""

    def infer(self, x: Layout, *, descending: bool, k: int) -> Layout:
        return Layout.dense(dtypes.int64, (*x.shape[:-1], k))

    def reference(self, x: Array, *, descending: bool, k: int) -> Any:
        if not descending:
            return np.argsort(x, kind="stable")[..., :k]
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]


ARGSORT = Argsort()


def _order(op: str, input: Tensor, dim: int, descending: bool, k: int | None = None) -> Tensor:
    dim = check_dim(op, dim, input.ndim)
    if input.ndim == 0:
        return input.new_zeros((), dtype=dtypes.int64)
    rows = input.detach().transpose(dim, -1).contiguous()
    k = rows.shape[-1] if k is None else operator.index(k)
    return ARGSORT(rows, descending=bool(descending), k=k).transpose(dim, -1).contiguous()


def _check_k(op: str, input: Tensor, dim: int, k: int, least: int) -> None:
    dim = check_dim(op, dim, input.ndim)
    size = input.shape[dim] if input.ndim else 1
    if not least <= k <= size:
        error = RuntimeError if size or not least else IndexError
        raise error(f"{op}: k is {k}, but dimension {dim} has {size} elements.")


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
    _check_k("topk", input, dim, k, 0)
    indices = _order("topk", input, dim, largest, k)
    return ValuesAndIndices(input.gather(dim, indices), indices)


@numpy_keywords
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`th smallest along `dim`, counted from 1."""
    _check_k("kthvalue", input, dim, k, 1)
    indices = _order("kthvalue", input, dim, False, k)
    indices = indices.narrow(dim, k - 1, 1).contiguous() if input.ndim else indices
    found = input.gather(dim, indices), indices
    return ValuesAndIndices(*(x if keepdim else x.squeeze(dim)._as_own() for x in found))
