"""Grids, diagonals, tiles and stacks, as NumPy names them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minifw.core.layout import as_ints, check_dim
from minifw.core.tensor_base import TensorBase
from minifw.ops.gathering import spread
from minifw.ops.joining import cat, check_list, repeat

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector repeated along all the others, as a view. "xy" swaps the first two dimensions."""
    vectors = (
        tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], TensorBase) else tensors
    )
    check_list("meshgrid", vectors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}.")
    if len({(x.dtype, x.device) for x in vectors}) != 1 or any(x.ndim > 1 for x in vectors):
        given = ", ".join(f"{tuple(x.shape)} {x.dtype} on {x.device}" for x in vectors) or "none"
        raise RuntimeError(f"meshgrid: expected vectors of one dtype and device, but got {given}.")
    shape = [x.numel() for x in vectors]
    grids = tuple(spread(x, shape, dim) for dim, x in enumerate(vectors))
    return tuple(x.transpose(0, 1) for x in grids) if indexing == "xy" and shape[1:] else grids


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix with the vector on a diagonal, or a copy of a matrix's diagonal."""
    if input.ndim == 2:
        return input.diagonal(diagonal).clone()
    if input.ndim != 1:
        raise RuntimeError(f"diag: expected a vector or a matrix, not {tuple(input.shape)}.")
    matrix = input.new_zeros([len(input) + abs(diagonal)] * 2)
    matrix.diagonal(diagonal).copy_(input)
    return matrix


def tile(input: Tensor, *counts: Any, dims: Sequence[int] = ()) -> Tensor:
    """`repeat`, where missing leading counts are 1."""
    given = as_ints(counts or dims)
    return repeat(input, (1,) * (input.ndim - len(given)) + given)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy after `k` quarter turns, from the first of `dims` towards the second."""
    plane = [check_dim("rot90", dim, input.ndim) for dim in dims] if input.ndim > 1 else []
    if len(plane) != 2 or plane[0] == plane[1]:
        raise RuntimeError(
            f"rot90: dims {tuple(dims)} must be two different dimensions of {tuple(input.shape)}."
        )
    if k % 2:
        return input.flip(plane[k % 4 == 1]).transpose(*plane)._as_own()
    return input.flip(plane) if k % 4 else input.clone()


def _at_least(op: str, tensors: Sequence[Tensor], ndim: int) -> list[Tensor]:
    check_list(op, tensors)
    if not tensors:
        raise RuntimeError(f"{op}: expected a non-empty list of tensors.")
    return [x[(None,) * (ndim - x.ndim)] for x in tensors]


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 0. A vector counts as a row."""
    return cat(_at_least("vstack", tensors, 2))


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 1, or vectors end to end."""
    parts = _at_least("hstack", tensors, 1)
    return cat(parts, int(parts[0].ndim > 1))
