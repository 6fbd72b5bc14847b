"""Reading images at float coordinates, in pixels with centres at integers.

A read is a weighted sum of taps. Along each axis, the weights are polynomials in the coordinate's
fraction. So a read's derivative by a coordinate is another read, with those polynomials
differentiated, and `Sample` and its transpose give derivatives of any order.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, Shape, as_ints
from minifw.core.op import Op
from minifw.ops.checks import check_floating
from minifw.ops.comparison import where
from minifw.ops.creation import arange
from minifw.ops.elementwise import widen
from minifw.ops.gathering import GATHER
from minifw.ops.padding import BORDERS
from minifw.ops.windows import image_layout

if TYPE_CHECKING:
    from minifw._tensor import Tensor

FARTHEST = 2**30  # coordinates are held within this, so that a tap's position fits 32 bits
# A row per tap, of coefficients from the highest power down. The cubic is Keys's, with a = -0.75.
WEIGHTS = {
    "nearest": [[1]],
    "bilinear": [[-1, 1], [1, 0]],
    "bicubic": [
        [-0.75, 1.5, -0.75, 0],
        [1.25, -2.25, 0, 1],
        [-1.25, 1.5, 0.75, 0],
        [0.75, -0.75, 0, 0],
    ],
}


class Sampling(NamedTuple):
    """One set of reads, as both directions see it."""

    x: Shape
    mode: str
    border: str  # it applies to each tap
    channels_last: bool = False
    orders: Shape = (0, 0)  # how often the reads are differentiated by y, and by x

    def polynomials(self, axis: int) -> Array:
        table = np.array(WEIGHTS[self.mode], float)
        for _ in range(self.orders[axis]):
            table = np.roll(table * np.arange(len(table))[::-1], 1, 1)
        return table


def _taps(coordinates: Array, sampling: Sampling, axis: int) -> tuple[Array, Array]:
    """Along one axis: each tap's pixel, or -1 for the constant, and its weight."""
    table, size = sampling.polynomials(axis), sampling.x[2 + axis]
    held = np.clip(coordinates.reshape(-1, 1), -FARTHEST, FARTHEST)
    whole = np.rint(held) if len(table) == 1 else np.floor(held)
    weights = np.polyval(table.astype(held.dtype).T, held - whole)
    pixels = np.nan_to_num(whole).astype(np.int64) + np.arange(len(table)) - (len(table) - 1) // 2
    if sampling.border == "constant":
        return np.where((pixels >= 0) & (pixels < size), pixels, -1), weights
    border: Any = BORDERS[sampling.border].reference
    return border(pixels, size), weights


def _reads(ys: Array, xs: Array, images: Array | None, sampling: Sampling) -> Any:
    """A sparse matrix with a row per read, a column per pixel, and a last one for the constant."""
    from scipy.sparse import csr_array

    count, _, height, width = sampling.x
    (rows, down), (columns, across) = _taps(ys, sampling, 0), _taps(xs, sampling, 1)
    owners = np.repeat(np.arange(count) if images is None else images, math.prod(ys.shape[1:]))
    rows, columns, constant = rows[:, :, None], columns[:, None], count * height * width
    pixels = (owners[:, None, None] * height + rows) * width + columns
    pixels = np.where((rows < 0) | (columns < 0), constant, pixels)
    weights = down[:, :, None] * across[:, None]
    starts = np.arange(ys.size + 1) * down.shape[1] ** 2
    return csr_array((weights.ravel(), pixels.ravel(), starts), (ys.size, constant + 1))


def pixel_rows(images: Array) -> Array:
    """(N, C, H, W) with a row per pixel."""
    return np.moveaxis(images, 1, -1).reshape(-1, images.shape[1])


def from_pixel_rows(rows: Array, shape: Shape) -> Array:
    return np.moveaxis(rows.reshape(shape[0], *shape[2:], shape[1]), -1, 1)


def _slope(axis: int, grad: Tensor, sampling: Sampling, *operands: Any) -> Tensor:
    """The gradient of the coordinates along `axis`."""
    orders = tuple(order + (own == axis) for own, order in enumerate(sampling.orders))
    return (widen(grad) * SAMPLE(*operands, sampling=sampling._replace(orders=orders))).sum(1)


class _Sampling(Op):
    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        border = BORDERS.get(signature.settings["sampling"].border)
        return {**signature.settings, "border": border and border.expression, "farthest": FARTHEST}


class Sample(_Sampling):
    """out[m, c, i, j] is x[images[m], c] at (ys[m, i, j], xs[m, i, j]). Without `images`, x[m]."""

    def infer(
        self, x: Layout, ys: Layout, xs: Layout, images: Any, value: Any, *, sampling: Sampling
    ) -> Layout:
        shape = ys.shape[0], x.shape[1], *ys.shape[1:]
        return image_layout(x.dtype, shape, sampling.channels_last)

    def reference(
        self, x: Array, ys: Array, xs: Array, images: Any, value: float, *, sampling: Sampling
    ) -> Any:
        table = np.vstack([pixel_rows(x), np.full(x.shape[1], value, x.dtype)])
        shape = len(ys), x.shape[1], *ys.shape[1:]
        return from_pixel_rows(_reads(ys, xs, images, sampling) @ table, shape)

    def grad_x(self, grad: Tensor, ys: Any, xs: Any, images: Any, sampling: Sampling) -> Tensor:
        return SAMPLE_BACKWARD(grad, ys, xs, images, sampling=sampling)

    def grad_ys(
        self, grad: Tensor, x: Any, ys: Any, xs: Any, images: Any, value: Any, sampling: Sampling
    ) -> Tensor:
        return _slope(0, grad, sampling, x, ys, xs, images, value)

    def grad_xs(
        self, grad: Tensor, x: Any, ys: Any, xs: Any, images: Any, value: Any, sampling: Sampling
    ) -> Tensor:
        return _slope(1, grad, sampling, x, ys, xs, images, value)


class SampleBackward(_Sampling):
    """Adds each read's gradient to its taps, in float32 or wider."""

    def infer(self, upstream: Layout, ys: Any, xs: Any, images: Any, *, sampling: Sampling) -> Any:
        return image_layout(dtypes.widened(upstream.dtype), sampling.x, sampling.channels_last)

    def reference(
        self, upstream: Array, ys: Array, xs: Array, images: Any, *, sampling: Sampling
    ) -> Any:
        sums = _reads(ys, xs, images, sampling).T @ pixel_rows(upstream)
        return from_pixel_rows(sums[:-1], sampling.x)

    def grad_upstream(self, grad: Tensor, ys: Any, xs: Any, images: Any, sampling: Sampling) -> Any:
        return SAMPLE(grad, ys, xs, images, 0.0, sampling=sampling)

    def grad_ys(
        self, grad: Tensor, upstream: Any, ys: Any, xs: Any, images: Any, sampling: Sampling
    ) -> Tensor:
        return _slope(0, upstream, sampling, grad, ys, xs, images, 0.0)

    def grad_xs(
        self, grad: Tensor, upstream: Any, ys: Any, xs: Any, images: Any, sampling: Sampling
    ) -> Tensor:
        return _slope(1, upstream, sampling, grad, ys, xs, images, 0.0)


SAMPLE, SAMPLE_BACKWARD = Sample(), SampleBackward()


def check_images(op: str, x: Tensor) -> None:
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise RuntimeError(
            f"{op}: expected images of (N, C, H, W) in which only N may be 0, but got "
            f"{tuple(x.shape)}."
        )


def checked_numbers(op: str, images: Tensor, x: Tensor) -> Tensor:
    """The numbers of some of x's images. A bad one raises, and until then reads as zero."""
    if len(images) and not len(x):
        raise IndexError(f"{op}: every index is out of range for a batch of no images.")
    return GATHER(arange(len(x), device=x.device), images, dim=0, caller=op)


def sample(
    x: Tensor,
    ys: Tensor,
    xs: Tensor,
    mode: str,
    border: str,
    value: float = 0.0,
    images: Tensor | None = None,
    channels_last: bool = False,
) -> Tensor:
    """`Sample`, with coordinates that broadcast to (M, OH, OW). `images` must be checked."""
    count = len(x if images is None else images)
    shape = np.broadcast_shapes((count, 1, 1), ys.shape, xs.shape)
    places = (each.to(dtypes.widened(x.dtype)).expand(shape) for each in (ys, xs))
    sampling = Sampling(tuple(x.shape), mode, border, channels_last)
    return SAMPLE(x, *places, images, float(value), sampling=sampling)


def check_mode(op: str, mode: str) -> None:
    if mode not in WEIGHTS:
        raise ValueError(f"{op}: mode must be one of {list(WEIGHTS)}, not {mode!r}.")


def check_grid(op: str, x: Tensor, name: str, grid: Tensor) -> None:
    check_floating(op, **{name: grid})
    if grid.ndim != 4 or grid.shape[::3] != (len(x), 2):
        raise RuntimeError(
            f"{op}: {name} must be ({len(x)}, OH, OW, 2), an (x, y) for each output pixel of each "
            f"image, but is {tuple(grid.shape)}."
        )


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read (N, C, H, W) at the (x, y) in `grid` (N, OH, OW, 2), where the image spans -1 to 1.

    With `align_corners`, those are the centres of the outer pixels, and otherwise their far edges.
    """
    op, mirror = "grid_sample", "reflect_101" if align_corners else "reflect"
    borders = {"zeros": "constant", "border": "replicate", "reflection": mirror}
    check_mode(op, mode)
    if padding_mode not in borders:
        raise ValueError(f"{op}: padding_mode must be in {list(borders)}, not {padding_mode!r}.")
    check_floating(op, input=input)
    check_images(op, input)
    check_grid(op, input, "grid", grid)
    x = input.to(dtypes.promote_types(input.dtype, grid.dtype))

    def pixels(places: Tensor, size: int) -> Tensor:
        found = places * ((size - bool(align_corners)) / 2) + (size - 1) / 2
        if padding_mode == "border" and mode == "bilinear" and found.requires_grad:
            return where(found == 0, 0, found)  # as in PyTorch, neither edge has a slope
        return found

    xs, ys = grid.to(dtypes.widened(x.dtype)).unbind(-1)
    return sample(x, pixels(ys, x.shape[2]), pixels(xs, x.shape[3]), mode, borders[padding_mode])


def transformed(matrix: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """Matrices (M, R, 3) times each (x, y, 1), as (M, R, len(ys), len(xs)).

    It is no matrix product, which autocast or TF32 would round by whole pixels.
    """
    per_x, per_y, shift = matrix[..., None, None].unbind(2)
    return per_x * xs + (per_y * ys[:, None] + shift)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The `grid_sample` grid of the matrices `theta` (N, 2, 3), for an output of (N, C, H, W)."""
    check_floating("affine_grid", theta=theta)
    shape = as_ints(size)
    if len(shape) != 4 or theta.shape != (shape[0], 2, 3) or min(shape) < 1:
        raise ValueError(
            f"affine_grid: expected theta of (N, 2, 3) and a positive size (N, C, H, W), but got "
            f"{tuple(theta.shape)} and {shape}."
        )
    matrix = widen(theta)
    ys, xs = (
        arange(1 - n, n, 2, dtype=matrix.dtype, device=theta.device)
        / max(n - bool(align_corners), 1)
        for n in shape[2:]
    )
    return transformed(matrix, ys, xs).movedim(1, -1).contiguous().to(theta.dtype)
