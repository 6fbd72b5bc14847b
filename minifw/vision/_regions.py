"""Pooling regions of interest.

Boxes are (K, 5) rows of (image's number, x1, y1, x2, y2), or a list with an (L, 4) tensor for each
image. They get no gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.nn.modules.module import Module
from minifw.ops.checks import check_floating
from minifw.ops.creation import arange
from minifw.ops.elementwise import widen
from minifw.ops.joining import cat
from minifw.ops.regions import REGION_POOL, Regions
from minifw.ops.sampling import check_images, checked_numbers, sample
from minifw.ops.windows import Sizes, per_dimension

Boxes = Tensor | Sequence[Tensor]


def _corners_and_images(op: str, input: Tensor, boxes: Boxes) -> tuple[Tensor, Tensor]:
    check_floating(op, input=input)
    check_images(op, input)
    parts, columns = ([boxes], 5) if isinstance(boxes, Tensor) else (boxes, 4)
    for part in parts:
        check_floating(op, boxes=part)
    if not parts or any(part.shape[1:] != (columns,) for part in parts):
        raise RuntimeError(
            f"{op}: boxes must be (K, 5) rows of (image's number, x1, y1, x2, y2), or a list with "
            f"(L, 4) corners for each image, but got {[tuple(part.shape) for part in parts]}."
        )
    if isinstance(boxes, Tensor):
        corners, images = boxes[:, 1:], boxes[:, 0].long()
    else:
        numbers = arange(len(boxes), device=input.device).unbind()
        corners = cat(boxes)
        images = cat([n.expand(len(part)) for n, part in zip(numbers, boxes, strict=True)])
    packed = corners.detach().to(dtypes.widened(input.dtype)).contiguous()
    return packed, checked_numbers(op, images, input)


def _pooled(
    op: str, input: Tensor, boxes: Boxes, size: Sizes, scale: float, mode: str, **settings: Any
) -> Tensor:
    if mode not in ("avg", "max"):
        raise ValueError(f"{op}: mode must be 'avg' or 'max', not {mode!r}.")
    corners, images = _corners_and_images(op, input, boxes)
    bins = per_dimension(op, "output_size", size, 2, least=1)
    regions = Regions(tuple(input.shape), bins, float(scale), mode == "max", **settings)
    return REGION_POOL(input, corners, images, None, regions=regions)


def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: str = "avg",
) -> Tensor:
    """Each box, times `spatial_scale`, as `output_size` bins: the "avg" or "max" of its samples.

    A bin has `sampling_ratio` bilinear samples each way, or else about one per pixel. `aligned`
    moves boxes by half a pixel, for corners that count from the image's edge.
    """
    settings = {"ratio": max(int(sampling_ratio), 0), "aligned": bool(aligned)}
    return _pooled("roi_align", input, boxes, output_size, spatial_scale, mode, **settings)


def roi_pool(
    input: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    *,
    mode: str = "max",
) -> Tensor:
    """Each box, times `spatial_scale` and rounded, as bins of whole pixels. An empty bin is 0."""
    return _pooled("roi_pool", input, boxes, output_size, spatial_scale, mode, whole_pixels=True)


def deform_ps_roi_pool(
    input: Tensor,
    boxes: Boxes,
    offset: Tensor | None,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    samples: int = 1,
    trans_std: float = 1.0,
) -> Tensor:
    """Average pooling of boxes whose bins are moved by `offset` (K, 2, Q, Q), x first.

    An offset counts in `trans_std` times its box's side. A bin has `samples` bilinear samples each
    way, and those off the image are left out. All channels are kept.
    """
    op = "deform_ps_roi_pool"
    corners, images = _corners_and_images(op, input, boxes)
    bins = per_dimension(op, "output_size", output_size, 2, least=1)
    (samples,) = per_dimension(op, "samples", samples, 1, least=1)
    check_floating(op, offset=offset)
    moves = corners.new_zeros(len(corners), 2, 1, 1) if offset is None else offset.to(corners.dtype)
    if moves.ndim != 4 or moves.shape[:2] != (len(corners), 2) or 0 in moves.shape[2:]:
        raise RuntimeError(
            f"{op}: offset must be None or ({len(corners)}, 2, Q, Q), not {tuple(moves.shape)}."
        )
    numbers = [arange(count * samples, device=input.device) for count in bins]
    for dim, (number, count) in enumerate(zip(numbers, bins, strict=True), 2):
        moves = moves.index_select(dim, number // samples * moves.shape[dim] // count)
    rounded = (corners.sign() * (corners.abs() + 0.5).floor())[..., None, None]

    def along(axis: int, number: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The samples' coordinates, and which of them to drop."""
        low, high = rounded[:, axis], rounded[:, axis + 2]
        side = ((high + 1 - low) * spatial_scale).clamp_min(0.1)
        fractions = number.to(side.dtype) / number.numel() + moves[:, axis] * trans_std
        places = low * spatial_scale - 0.5 + fractions * side
        return places, (places < -0.5) | (places > size - 0.5)

    def per_bin(values: Tensor) -> Tensor:
        return values.unflatten(3, (bins[1], samples)).unflatten(2, (bins[0], samples)).sum((3, 5))

    ys, off_rows = along(1, numbers[0][:, None], input.shape[2])
    xs, off_columns = along(0, numbers[1], input.shape[3])
    dropped = (off_rows | off_columns).unsqueeze(1)
    reads = widen(sample(input, ys, xs, "bilinear", "replicate", images=images))
    return (per_bin(reads.masked_fill(dropped, 0)) / per_bin(~dropped).clamp_min(1)).to(input.dtype)


class RoIAlign(Module):
    """`roi_align` as a layer."""

    def __init__(
        self, output_size: Sizes, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        settings = self.spatial_scale, self.sampling_ratio, self.aligned
        return roi_align(input, rois, self.output_size, *settings)

    def extra_repr(self) -> str:
        names = "output_size", "spatial_scale", "sampling_ratio", "aligned"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class RoIPool(Module):
    """`roi_pool` as a layer."""

    def __init__(self, output_size: Sizes, spatial_scale: float) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"
