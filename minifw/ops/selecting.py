"""Reads and writes of whole slices by index, and reads by mask."""

from __future__ import annotations

from typing import TYPE_CHECKING

from minifw.core import dtypes
from minifw.core.dtypes import Number
from minifw.core.layout import broadcast_shapes, check_dim
from minifw.ops.comparison import filled_where
from minifw.ops.elementwise import TensorLike
from minifw.ops.gathering import SCATTER, check_index_dtype, gather, scattered, spread
from minifw.ops.keywords import numpy_keywords

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _check_vector(op: str, index: Tensor) -> None:
    check_index_dtype(op, index)
    if index.ndim > 1:
        raise IndexError(f"{op}: the index must be a vector, not {tuple(index.shape)}.")


def _put_slices(op: str, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _check_vector(op, index)
    x, slices = (each if each.ndim else each.view(1) for each in (input, source))
    dim = check_dim(op, dim, x.ndim)
    shape = (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    if slices.shape != shape or slices.dtype is not x.dtype:
        raise RuntimeError(
            f"{op}: the source must be {shape}, {x.dtype}, but is {tuple(source.shape)}, "
            f"{source.dtype}."
        )
    return scattered(op, input, dim, spread(index, shape, dim), slices)


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """Add `alpha` times slice i of `source` to slice `index[i]`."""
    return _put_slices("index_add", input, dim, index, source if alpha == 1 else source * alpha)


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Replace slice `index[i]` by slice i of `source`."""
    return _put_slices("index_copy", input, dim, index, source)


def _chosen_slices(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """A mask that broadcasts to the input."""
    _check_vector("index_fill", index)
    dim = check_dim("index_fill", dim, input.ndim)
    size = input.shape[dim] if input.ndim else 1
    places = index.where((index >= 0) | (index < -size), index + size).flatten()
    none = input.new_zeros(size, dtype=dtypes.bool)
    chosen = SCATTER(
        none, places, none.new_ones(len(places)), dim=0, add=False, caller="index_fill"
    )
    return chosen.view([size if d == dim else 1 for d in range(input.ndim)])


def index_fill(input: Tensor, dim: int, index: Tensor, value: TensorLike) -> Tensor:
    """Fill the slices that `index` names."""
    return filled_where(input, _chosen_slices(input, dim, index), value)


def index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    return _put_slices("index_add_", input, dim, index, source if alpha == 1 else source * alpha)


def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _put_slices("index_copy_", input, dim, index, source)


def index_fill_(input: Tensor, dim: int, index: Tensor, value: TensorLike) -> Tensor:
    return input.masked_fill_(_chosen_slices(input, dim, index), value)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where `mask` is true. Their number decides a shape, so this waits."""
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"masked_select: the mask must be bool, not {mask.dtype}.")
    shape = broadcast_shapes("masked_select", input.shape, mask.shape)
    return input.expand(shape)[mask.expand(shape)]


@numpy_keywords
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other dimensions broadcast. Without `dim`, both tensors count as flat."""
    if dim is None:
        return gather(input.flatten(), 0, indices.flatten())
    if input.ndim != indices.ndim:
        raise RuntimeError(
            f"take_along_dim: indices {tuple(indices.shape)} must have as many dimensions as the "
            f"input {tuple(input.shape)}."
        )
    dim = check_dim("take_along_dim", dim, input.ndim)
    others = (x.shape[:dim] + x.shape[dim + 1 :] for x in (input, indices))
    shape = list(broadcast_shapes("take_along_dim", *others))
    shape.insert(dim, -1)
    places = indices.where(indices >= 0, indices + input.size(dim))
    return gather(input.expand(shape), dim, places.expand(shape))
