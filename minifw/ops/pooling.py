"""Max and average pooling. Backward gathers, for each pixel, from the windows that cover it."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, Shape
from minifw.core.op import Op
from minifw.ops.creation import arange
from minifw.ops.windows import (
    Axis,
    Sizes,
    Window,
    as_images,
    image_layout,
    like_input,
    output_plane,
    per_dimension,
    prefers_channels_last,
    sliding,
    stored_as,
)

if TYPE_CHECKING:
    from minifw._tensor import Tensor

LARGEST_POOLED_PLANE = 64  # pixels; the mean of a whole larger image is a reduction's work


class Pooling(NamedTuple):
    """One pooling, as both directions see it."""

    x: Shape
    out: Shape
    channels_last: bool
    window: Window | None  # None: adaptive, so the windows divide up the image
    counts_padding: bool = False
    divisor: int = 0  # of an average; 0 for the window's own size

    @property
    def uniform_divisor(self) -> int | None:
        """What an average divides by, if that is the same for every window."""
        sizes = [np.unique(_spans(self, dim)[2]) for dim in (2, 3)]
        return self.divisor or (np.outer(*sizes).item() if sum(map(len, sizes)) == 2 else None)


def _spans(pooling: Pooling, dim: int) -> tuple[Array, Array, Array]:
    """Along one dimension: each window's first pixel, its end, and what it counts as its size."""
    length, places = pooling.x[dim], np.arange(pooling.out[dim])
    if pooling.window is None:
        starts, ends = places * length // len(places), -(-(places + 1) * length // len(places))
        return starts, ends, ends - starts
    axis = pooling.window[dim - 2]
    starts = places * axis.stride - axis.padding
    ends = np.minimum(starts + axis.size, length + axis.padding)
    first, last = np.maximum(starts, 0), np.minimum(ends, length)
    return first, last, ends - starts if pooling.counts_padding else last - first


def _divisors(pooling: Pooling, element: Any) -> Any:
    sizes = np.outer(_spans(pooling, 2)[2], _spans(pooling, 3)[2])
    return pooling.divisor or sizes.astype(element)


def _range_sums(x: Array, dim: int, starts: Array, ends: Array) -> Array:
    """Along `dim`, the sum of each range."""
    source = np.moveaxis(x, dim, 0)
    total = np.zeros((len(starts), *source.shape[1:]), x.dtype)
    for tap in range((ends - starts).max(initial=0)):
        inside = starts + tap < ends
        total[slice(None) if inside.all() else inside] += source[starts[inside] + tap]
    return np.moveaxis(total, 0, dim)


def _tap(axis: Axis, tap: int, length: int, places: int) -> tuple[slice, slice]:
    """The windows in which this tap is on the image, and the pixels that it meets there."""
    shift = tap * axis.dilation - axis.padding
    first = max(0, -(shift // axis.stride))
    end = max(first, min(places, (length - 1 - shift) // axis.stride + 1))
    pixels = slice(first * axis.stride + shift, end * axis.stride + shift, axis.stride)
    return slice(first, end), pixels


def _each_tap(x: Array, pooling: Pooling) -> Iterator[tuple[Any, slice, slice, Array]]:
    """Row by row: a tap's number, the rows and columns of windows that have it, and its values."""
    if pooling.window is None:  # a short window meets its last pixel again
        pixels = (
            [np.minimum(starts + tap, ends - 1) for tap in range(sizes.max())]
            for starts, ends, sizes in (_spans(pooling, dim) for dim in (2, 3))
        )
        for ys, xs in itertools.product(*pixels):
            yield ys[:, None] * x.shape[3] + xs, slice(None), slice(None), x[..., ys[:, None], xs]
        return
    slices = (
        [_tap(axis, tap, x.shape[dim], pooling.out[dim]) for tap in range(axis.size)]
        for dim, axis in enumerate(pooling.window, 2)
    )
    for tap, ((rows, down), (columns, across)) in enumerate(itertools.product(*slices)):
        yield tap, rows, columns, x[..., down, across]


class AveragePool(Op):
    def infer(self, x: Layout, *, pooling: Pooling) -> Layout:
        return image_layout(x.dtype, pooling.out, pooling.channels_last)

    def reference(self, x: Array, *, pooling: Pooling) -> Any:
        for dim in (2, 3):
            x = _range_sums(x, dim, *_spans(pooling, dim)[:2])
        return x / _divisors(pooling, x.dtype)

    def grad_x(self, grad: Tensor, pooling: Pooling) -> Tensor:
        return AVERAGE_POOL_BACKWARD(stored_as(grad, pooling.channels_last), pooling=pooling)


class AveragePoolBackward(Op):
    def infer(self, upstream: Layout, *, pooling: Pooling) -> Layout:
        return image_layout(upstream.dtype, pooling.x, pooling.channels_last)

    def reference(self, upstream: Array, *, pooling: Pooling) -> Any:
        shares = upstream / _divisors(pooling, upstream.dtype)
        for dim in (2, 3):
            (starts, ends, _), pixels = _spans(pooling, dim), np.arange(pooling.x[dim])
            covering = (np.searchsorted(each, pixels, "right") for each in (ends, starts))
            shares = _range_sums(shares, dim, *covering)
        return shares

    def grad_upstream(self, grad: Tensor, pooling: Pooling) -> Tensor:
        return AVERAGE_POOL(stored_as(grad, pooling.channels_last), pooling=pooling)


def _places(taps: Any, rows: Any, columns: Any, pooling: Pooling) -> Any:
    """Where in its plane each window's tap lies. For arrays or tensors of int64."""
    if pooling.window is None:
        return taps
    down, across = pooling.window
    y = taps // across.size * down.dilation + (rows[:, None] * down.stride - down.padding)
    x = taps % across.size * across.dilation + (columns * across.stride - across.padding)
    return y * pooling.x[3] + x


def _indices(taps: Tensor, pooling: Pooling) -> Tensor:
    if pooling.window is None:
        return taps.long()
    rows, columns = (arange(count, device=taps.device) for count in pooling.out[2:])
    places: Tensor = _places(taps.long(), rows, columns, pooling)
    return places.masked_fill(taps < 0, -1)


class MaxPool(Op):
    """Each window's first largest value, or its last NaN, and which tap that is.

    Taps are numbered row by row, so most fit a byte. A window wholly in padding has -inf and -1.
    An adaptive window's taps are numbered as the plane's pixels are.
    """

    outputs = ("out", "taps")
    statistics = ("taps",)

    def infer(self, x: Layout, *, pooling: Pooling) -> Any:
        count = math.prod([axis.size for axis in pooling.window or ()] or pooling.x[2:])
        tap = dtypes.int8 if count <= 2**7 else dtypes.int32 if count <= 2**31 else dtypes.int64
        return [image_layout(t, pooling.out, pooling.channels_last) for t in (x.dtype, tap)]

    def reference(self, x: Array, *, pooling: Pooling) -> Any:
        largest = np.full_like(x, -np.inf, shape=pooling.out)
        taps = np.full_like(largest, -1, np.int64)
        for tap, rows, columns, values in _each_tap(x, pooling):
            best, winner = largest[..., rows, columns], taps[..., rows, columns]
            wins = (values > best) | np.isnan(values) | (winner < 0)
            np.maximum(best, values, out=best)
            np.maximum(winner, wins * (tap + 1) - 1, out=winner)  # later is larger
        return largest, taps

    def grad_x(self, grad: Tensor, taps: Tensor, pooling: Pooling) -> Tensor:
        return MAX_POOL_BACKWARD(stored_as(grad, pooling.channels_last), taps, pooling=pooling)


class MaxPoolBackward(Op):
    def infer(self, upstream: Layout, taps: Layout, *, pooling: Pooling) -> Layout:
        return image_layout(upstream.dtype, pooling.x, pooling.channels_last)

    def reference(self, upstream: Array, taps: Array, *, pooling: Pooling) -> Any:
        planes, pixels = math.prod(pooling.x[:2]), math.prod(pooling.x[2:])
        starts = pixels * np.arange(planes).reshape(*pooling.x[:2], 1, 1)
        rows, columns = map(np.arange, pooling.out[2:])
        places = starts + _places(taps.astype(np.int64), rows, columns, pooling)
        places, shares = (np.where(taps < 0, 0, each).ravel() for each in (places, upstream))
        return np.bincount(places, shares, planes * pixels).reshape(pooling.x)

    def grad_upstream(self, grad: Tensor, taps: Tensor, pooling: Pooling) -> Tensor:
        chosen = grad.flatten(2).gather(2, _indices(taps, pooling).flatten(2).clamp_min(0))
        return chosen.view(taps.shape).masked_fill(taps < 0, 0)


AVERAGE_POOL, AVERAGE_POOL_BACKWARD = AveragePool(), AveragePoolBackward()
MAX_POOL, MAX_POOL_BACKWARD = MaxPool(), MaxPoolBackward()


def _pooling(x: Tensor, plane: Shape, window: Window | None, *averaging: Any) -> Pooling:
    channels_last = prefers_channels_last(x._layout)
    return Pooling(tuple(x.shape), (*x.shape[:2], *plane), channels_last, window, *averaging)


def _average(x: Tensor, *settings: Any) -> Tensor:
    pooling = _pooling(x, *settings)
    return AVERAGE_POOL(stored_as(x, pooling.channels_last), pooling=pooling)


def _window(
    op: str, rank: int, size: Sizes, stride: Any, padding: Sizes, dilation: Sizes
) -> Window:
    is_given = stride is not None and not (isinstance(stride, Sequence) and not stride)
    window = sliding(op, rank, size, stride if is_given else size, padding, dilation)
    if any(2 * axis.padding > axis.size for axis in window):
        raise RuntimeError(f"{op}: padding {padding} must be at most half of kernel_size {size}.")
    return window


def _largest(x: Tensor, pooling: Pooling, input: Tensor, rank: int, return_indices: bool) -> Any:
    out, taps = MAX_POOL.all_outputs(stored_as(x, pooling.channels_last), pooling=pooling)
    result = like_input(out, input, rank)
    return (result, like_input(_indices(taps, pooling), input, rank)) if return_indices else result


def _max_pool(rank: int, input: Tensor, sizes: Any, ceil_mode: bool, return_indices: bool) -> Any:
    op = f"max_pool{rank}d"
    x, window = as_images(op, input, rank), _window(op, rank, *sizes)
    pooling = _pooling(x, output_plane(op, x.shape[2:], window, ceil_mode), window)
    return _largest(x, pooling, input, rank, return_indices)


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    return _max_pool(1, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value of each window. Padding never wins. The stride defaults to the size.

    A dilated window that meets only padding gives -inf, the index -1 and no gradient.
    """
    return _max_pool(2, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def _avg_pool(rank: int, input: Tensor, sizes: Any, ceil_mode: bool, *averaging: Any) -> Tensor:
    op = f"avg_pool{rank}d"
    x, window = as_images(op, input, rank), _window(op, rank, *sizes)
    plane = output_plane(op, x.shape[2:], window, ceil_mode)
    return like_input(_average(x, plane, window, *averaging), input, rank)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    return _avg_pool(1, input, (kernel_size, stride, padding, 1), ceil_mode, count_include_pad)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. The stride defaults to the size."""
    is_whole = isinstance(divisor_override, numbers.Integral)
    if divisor_override is not None and not (is_whole and divisor_override):
        raise RuntimeError(
            f"avg_pool2d: divisor_override must be a non-zero int, not {divisor_override!r}."
        )
    sizes = kernel_size, stride, padding, 1
    return _avg_pool(2, input, sizes, ceil_mode, count_include_pad, int(divisor_override or 0))


def _adaptive(op: str, rank: int, input: Tensor, output_size: Any) -> tuple[Tensor, Shape]:
    """The input as images, and the output's plane."""
    x = as_images(op, input, rank)
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        pairs = zip(output_size, x.shape[-rank:], strict=True)
        output_size = [own if wanted is None else wanted for wanted, own in pairs]
    return x, (1,) * (2 - rank) + per_dimension(op, "output_size", output_size, rank, least=1)


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    x, plane = _adaptive(f"adaptive_avg_pool{rank}d", rank, input, output_size)
    if plane == (1, 1) and math.prod(x.shape[2:]) > LARGEST_POOLED_PLANE:
        return like_input(x.mean((2, 3), True), input, rank)
    return like_input(_average(x, plane, None), input, rank)


def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Tensor:
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of windows that divide the image into `output_size`. None keeps a size."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_max_pool1d(input: Tensor, output_size: Sizes, return_indices: bool = False) -> Any:
    """The largest values of windows that divide (N, C, L) into `output_size`."""
    x, plane = _adaptive("adaptive_max_pool1d", 1, input, output_size)
    return _largest(x, _pooling(x, plane, None), input, 1, return_indices)


def adaptive_max_pool2d(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """The largest values of windows that divide the image into `output_size`. None keeps a size."""
    x, plane = _adaptive("adaptive_max_pool2d", 2, input, output_size)
    return _largest(x, _pooling(x, plane, None), input, 2, return_indices)
