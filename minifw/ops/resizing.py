"""Resizing signals, images and volumes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw.core import dtypes
from minifw.core.modes import autocast_up
from minifw.ops.checks import check_floating
from minifw.ops.creation import ARANGE, arange, empty
from minifw.ops.elementwise import widen
from minifw.ops.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d
from minifw.ops.sampling import sample
from minifw.ops.windows import Sizes, per_dimension, prefers_channels_last

if TYPE_CHECKING:
    from minifw._tensor import Tensor


# The numbers of spatial dimensions that each mode takes.
RANKS = {"nearest": (1, 2, 3), "nearest-exact": (1, 2, 3), "area": (1, 2)}
SMOOTH_RANKS = {"linear": (1,), "bilinear": (2,), "bicubic": (2,), "trilinear": (3,)}


class _Resize(NamedTuple):
    """What happens to one dimension."""

    old: int
    new: int
    factor: float | None

    @property
    def step(self) -> float:
        return self.old / self.new if self.factor is None else 1 / self.factor

    def places(self, like: Tensor, align_corners: bool) -> Tensor:
        """Where each new element's centre lies among the old ones."""
        step = (self.old - 1) / max(self.new - 1, 1) if align_corners else self.step
        first = 0 if align_corners else (step - 1) / 2
        options: Any = {"dtype": dtypes.widened(like.dtype), "device": like.device}
        return ARANGE(float(first), step, out=empty(self.new, **options), count=self.new)


def _nearest(input: Tensor, dim: int, resize: _Resize, is_exact: bool) -> Tensor:
    old, size, factor = resize
    is_kept = size == old and not is_exact
    if is_kept or (size % old == 0 and factor in (None, size // old)):  # needs no scatter
        return input.repeat_interleave(size // old, dim)
    places = arange(is_exact / 2, size, dtype=dtypes.float32, device=input.device)
    nearest = (places * resize.step).long()  # in float32, which is PyTorch's rounding
    return input.index_select(dim, nearest.clamp_max(old - 1))


def _smooth(x: Tensor, resizes: Sequence[_Resize], mode: str, align_corners: bool) -> Tensor:
    def planes(images: Tensor, down: _Resize, across: _Resize) -> Tensor:
        ys, xs = (resize.places(x, align_corners) for resize in (down, across))
        kind = "bicubic" if mode == "bicubic" else "bilinear"
        order = mode != "linear" and prefers_channels_last(images._layout)
        return sample(images, ys[:, None], xs, kind, "replicate", channels_last=order)

    if len(resizes) == 1:
        return planes(x.unsqueeze(2), _Resize(1, 1, None), *resizes).squeeze(2)._as_own()
    if len(resizes) == 2:
        return planes(x, *resizes)
    depth, down, across = resizes
    slices = planes(widen(x).flatten(1, 2), down, across).unflatten(1, x.shape[1:3]).flatten(3)
    kept = _Resize(slices.shape[3], slices.shape[3], None)
    return planes(slices, depth, kept).unflatten(3, (down.new, across.new))._as_own().to(x.dtype)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dimensions after (N, C) to `size`, or by `scale_factor`.

    The modes are "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear".
    """
    op, rank, ranks = "interpolate", input.ndim - 2, RANKS | SMOOTH_RANKS
    if rank not in ranks.get(mode, ()) or antialias:
        offered = [name for name in ranks if rank in ranks[name]]
        raise NotImplementedError(
            f"{op}: an input of {tuple(input.shape)} takes the modes {offered} without antialias, "
            f"not mode={mode!r}, antialias={antialias}."
        )
    if input.dtype.is_complex:
        raise RuntimeError(f"{op}: it takes no complex tensors. Resize .real and .imag.")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{op}: give either size or scale_factor.")
    if align_corners is not None and mode not in SMOOTH_RANKS:
        raise ValueError(f"{op}: align_corners is for {list(SMOOTH_RANKS)}, not for {mode!r}.")
    factors: Any = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    if len(factors) != rank:
        raise ValueError(f"{op}: {len(factors)} scale factors for {rank} spatial dimensions.")
    if size is None:
        size = [math.floor(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]
    if 0 in input.shape[1:]:
        raise RuntimeError(f"{op}: only the batch may be empty, but got {tuple(input.shape)}.")
    lengths = per_dimension(op, "size", size, rank, least=1)
    factors = [None] * rank if recompute_scale_factor else factors
    resizes = list(map(_Resize, input.shape[2:], lengths, factors))
    if mode == "area":
        return (adaptive_avg_pool1d if rank == 1 else adaptive_avg_pool2d)(input, lengths)
    if mode in SMOOTH_RANKS:
        check_floating(op, input=input)
        # As in PyTorch, a size that stays is not resampled by its factor. Bicubic asks it of both.
        if mode != "bicubic" or lengths == input.shape[2:]:
            resizes = [x._replace(factor=None) if x.old == x.new else x for x in resizes]
        return _smooth(autocast_up(input), resizes, mode, bool(align_corners))
    result = input
    for dim, resize in enumerate(resizes, 2):
        result = _nearest(result, dim, resize, mode == "nearest-exact")
    return result
