"""Reading images at other places. Coordinates are (x, y) in pixels, with centres at integers."""

from __future__ import annotations

import math

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.ops.checks import as_number, check_floating
from minifw.ops.creation import arange
from minifw.ops.gathering import check_index_dtype
from minifw.ops.padding import check_border
from minifw.ops.sampling import check_grid, check_mode, checked_numbers, sample, transformed
from minifw.ops.windows import Sizes, per_dimension
from minifw.vision._pixels import as_floats, stored_like


def _checked(op: str, mode: str, border: str, value: float) -> tuple[str, str, float]:
    check_mode(op, mode)
    check_border(op, border)
    return mode, border, as_number(op, "value", value)


def remap(
    x: Tensor,
    map_xy: Tensor,
    *,
    mode: str = "bilinear",
    border: str = "replicate",
    value: float = 0.0,
) -> Tensor:
    """Read each image at the (x, y) in `map_xy` (N, OH, OW, 2)."""
    images = as_floats("remap", x)
    check_grid("remap", images, "map_xy", map_xy)
    xs, ys = map_xy.unbind(-1)
    return stored_like(sample(images, ys, xs, *_checked("remap", mode, border, value)), x)


def _sources(op: str, x: Tensor, matrix: Tensor, count: int, rows: int, size: Sizes) -> Tensor:
    """`count` matrices of `rows` rows, applied to each output pixel."""
    check_floating(op, matrix=matrix)
    if matrix.shape != (count, rows, 3):
        raise RuntimeError(
            f"{op}: expected a matrix for each result, ({count}, {rows}, 3), but got "
            f"{tuple(matrix.shape)}."
        )
    element = dtypes.widened(dtypes.promote_types(x.dtype, matrix.dtype))
    plane = per_dimension(op, "size", size, 2, least=1)
    return transformed(matrix, *(arange(n, dtype=element, device=x.device) for n in plane))


def warp_affine(
    x: Tensor,
    matrix: Tensor,
    size: Sizes,
    *,
    mode: str = "bilinear",
    border: str = "replicate",
    value: float = 0.0,
) -> Tensor:
    """Images of `size` (OH, OW). `matrix` (N, 2, 3) maps an output's (x, y, 1) to its source."""
    op = "warp_affine"
    images = as_floats(op, x)
    xs, ys = _sources(op, images, matrix, len(x), 2, size).unbind(1)
    return stored_like(sample(images, ys, xs, *_checked(op, mode, border, value)), x)


def warp_perspective(
    x: Tensor,
    matrix: Tensor,
    size: Sizes,
    mat_idx: Tensor | None = None,
    *,
    mode: str = "bilinear",
    border: str = "replicate",
    value: float = 0.0,
) -> Tensor:
    """Images of `size` (OH, OW), read at (a / c, b / c), where (a, b, c) = matrix · (x, y, 1).

    `matrix` is (M, 3, 3). `mat_idx` (M,) gives each its image; without it, M is N.
    A pixel on the horizon, where c is 0, reads (0, 0).
    """
    op = "warp_perspective"
    images = as_floats(op, x)
    if mat_idx is not None:
        check_index_dtype(op, mat_idx)
        if mat_idx.ndim != 1:
            raise RuntimeError(f"{op}: mat_idx must be a vector, not {tuple(mat_idx.shape)}.")
        mat_idx = checked_numbers(op, mat_idx, x)
    count = len(x if mat_idx is None else mat_idx)
    a, b, c = _sources(op, images, matrix, count, 3, size).unbind(1)
    c = c.masked_fill(c == 0, math.inf)  # else one pixel's NaN would reach the whole gradient
    return stored_like(sample(images, b / c, a / c, *_checked(op, mode, border, value), mat_idx), x)
