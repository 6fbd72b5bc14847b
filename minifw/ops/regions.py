"""Pooling boxes of images into bins: ROI align and ROI pooling.

How many samples a bin has depends on its box's values, so neither is a composition of fixed shapes.
In both, a bin is the mean or the largest of a grid of bilinear samples. ROI pooling's are pixels.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, Shape
from minifw.core.op import Op
from minifw.ops.sampling import from_pixel_rows, pixel_rows

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Regions(NamedTuple):
    """One pooling of boxes, as both directions see it."""

    x: Shape
    bins: Shape
    scale: float
    takes_max: bool
    whole_pixels: bool = False  # ROI pooling; the rest is for ROI align
    ratio: int = 0  # samples per bin and axis; 0 for one per pixel
    aligned: bool = False
    farthest_corner: int = 2**24  # a box beyond it, where float32 skips pixels, gives NaN


class _Run(NamedTuple):
    """Each bin's samples along one axis."""

    start: Array
    step: Array
    visited: Array
    divisor: Array  # of a mean


def _run(low: Array, high: Array, place: Array, regions: Regions, axis: int) -> _Run:
    size, bins = regions.x[2 + axis], regions.bins[axis]
    if regions.whole_pixels:
        first, last = (np.trunc(x + np.copysign(0.5, x)).astype(np.int64) for x in (low, high))
        side = np.maximum(last - first + 1, 1)
        start = np.clip(first + place * side // bins, 0, size)
        count = np.clip(first - (-(place + 1) * side // bins), 0, size) - start
        return _Run(start, np.ones_like(start), count, count)
    width = (high - low if regions.aligned else np.maximum(high - low, 1)) / bins
    start = low - 0.5 * regions.aligned + place.astype(low.dtype) * width
    total = np.full_like(width, regions.ratio) if regions.ratio else np.maximum(np.ceil(width), 0)
    step, skipped, count = width / np.maximum(total, 1), np.zeros_like(total), total
    if not regions.ratio:  # of a huge box, visit only the samples on the image and beside it
        skipped = np.fmax(np.fmin(np.floor((-2 - start) / step), total - 1), 0)
        count = np.minimum(total - skipped, 2 * size + 8)
    return _Run(start + (skipped + 0.5) * step, step, count.astype(np.int64), total)


class _Bins:
    """All the bins, in the order of (box, row, column)."""

    def __init__(self, boxes: Array, images: Array, regions: Regions) -> None:
        box, *places = np.indices((len(boxes), *regions.bins)).reshape(3, -1)
        corners = boxes[box] * regions.scale
        self.is_valid = np.abs(corners).max(1) <= regions.farthest_corner
        x1, y1, x2, y2 = np.where(self.is_valid[:, None], corners, 0).T
        self.runs = _run(y1, y2, places[0], regions, 0), _run(x1, x2, places[1], regions, 1)
        self.counts = self.runs[0].visited * self.runs[1].visited * self.is_valid
        self.divisors = np.maximum(self.runs[0].divisor * self.runs[1].divisor, 1)[:, None]
        self.regions, self.images = regions, images[box]

    def _taps(self, axis: int, bins: Array, numbers: Array) -> list[tuple[Array, Any]]:
        run, size = self.runs[axis], self.regions.x[2 + axis]
        at = run.start[bins] + numbers.astype(run.step.dtype) * run.step[bins]
        if self.regions.whole_pixels:
            return [(at, np.ones(len(at), np.float32))]
        inside, held = (at >= -1) & (at <= size), np.clip(at, 0, size - 1)
        pixel, fraction = held.astype(np.int64), held % 1
        following = np.minimum(pixel + 1, size - 1)
        return [(pixel, inside * (1 - fraction)), (following, inside * fraction)]

    def samples(self) -> Iterator[tuple[int, Array, list[tuple[Array, Array]]]]:
        """Per sample number: the bins that have such a sample, and its pixels and weights there."""
        height, width = self.regions.x[2:]
        for number in range(self.counts.max(initial=0)):
            bins = np.flatnonzero(self.counts > number)
            down, across = np.divmod(number, self.runs[1].visited[bins])
            taps = [
                ((self.images[bins] * height + y) * width + x, (y_weight * x_weight)[:, None])
                for y, y_weight in self._taps(0, bins, down)
                for x, x_weight in self._taps(1, bins, across)
            ]
            yield number, bins, taps


def _weighted(values: Array, weights: Array) -> Array:
    """A pixel with no weight has no say, even if it is infinite."""
    return np.where(weights == 0, 0, values * weights)


class RegionPool(Op):
    """Boxes are (K, 4) corners, on the images that `images` numbers.

    `winners` numbers each bin's first largest sample, or its last NaN. Given as `chosen`, those
    samples are read whatever their values.
    """

    outputs = ("out", "winners")
    statistics = ("winners",)

    def infer(self, x: Layout, boxes: Layout, images: Any, chosen: Any, *, regions: Regions) -> Any:
        out = Layout.dense(x.dtype, (boxes.shape[0], x.shape[1], *regions.bins))
        return out, out._replace(dtype=dtypes.int32) if regions.takes_max else None

    def reference(self, x: Array, boxes: Any, images: Any, chosen: Any, *, regions: Regions) -> Any:
        layout, table = _Bins(boxes, images, regions), pixel_rows(x)
        out = np.zeros((len(layout.counts), x.shape[1]), x.dtype)
        winners = np.full(out.shape, -1, np.int32) if chosen is None else pixel_rows(chosen).copy()
        for number, bins, taps in layout.samples():
            values: Any = sum(_weighted(table[pixels], weights) for pixels, weights in taps)
            if not regions.takes_max:
                out[bins] += values / layout.divisors[bins]
                continue
            if chosen is None:
                wins = (values > out[bins]) | np.isnan(values) | (number == 0)
                winners[bins] = np.where(wins, number, winners[bins])
            out[bins] = np.where(winners[bins] == number, values, out[bins])
        shape = len(boxes), x.shape[1], *regions.bins
        out[~layout.is_valid] = np.nan
        return from_pixel_rows(out, shape), from_pixel_rows(winners, shape)

    def grad_x(self, grad: Tensor, boxes: Any, images: Any, winners: Any, regions: Regions) -> Any:
        return REGION_POOL_BACKWARD(grad.contiguous(), boxes, images, winners, regions=regions)


class RegionPoolBackward(Op):
    """Adds each bin's gradient to its samples' pixels, in float32 or wider."""

    def infer(
        self, upstream: Layout, boxes: Any, images: Any, chosen: Any, *, regions: Regions
    ) -> Layout:
        return Layout.dense(dtypes.widened(upstream.dtype), regions.x)

    def reference(
        self, upstream: Array, boxes: Any, images: Any, chosen: Any, *, regions: Regions
    ) -> Any:
        layout, grads = _Bins(boxes, images, regions), pixel_rows(upstream)
        sums = pixel_rows(np.zeros(regions.x, upstream.dtype))
        winners: Any = None if chosen is None else pixel_rows(chosen)
        for number, bins, taps in layout.samples():
            share = winners[bins] == number if regions.takes_max else 1 / layout.divisors[bins]
            for pixels, weights in taps:
                np.add.at(sums, pixels, _weighted(grads[bins], weights * share).astype(sums.dtype))
        return from_pixel_rows(sums, regions.x)

    def grad_upstream(
        self, grad: Tensor, boxes: Any, images: Any, chosen: Any, regions: Regions
    ) -> Tensor:
        return REGION_POOL(grad, boxes, images, chosen, regions=regions)


REGION_POOL, REGION_POOL_BACKWARD = RegionPool(), RegionPoolBackward()
