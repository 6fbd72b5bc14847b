"""Resizing signals, images and volumes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.ops.creation import arange
from minifw.ops.windows import Sizes, per_dimension

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _nearest(input: Tensor, dim: int, size: int, factor: float | None) -> Tensor:
    old = input.shape[dim]
    if size == old or (size % old == 0 and factor in (None, size // old)):  # needs no scatter
        return input.repeat_interleave(size // old, dim)
    step = old / size if factor is None else 1 / factor
    places = arange(size, dtype=dtypes.float32, device=input.device) * step  # PyTorch's rounding
    return input.index_select(dim, places.long().clamp_max(old - 1))


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the dimensions after (N, C) to `size`, or by `scale_factor`. Only "nearest"."""
    op, rank = "interpolate", input.ndim - 2
    if mode != "nearest" or not 1 <= rank <= 3:
        raise NotImplementedError(
            f"{op}: only mode 'nearest' on 3 to 5 dimensions is supported, not {mode!r} on "
            f"{tuple(input.shape)}."
        )
    if input.dtype.is_complex:
        raise RuntimeError(f"{op}: it takes no complex tensors. Resize .real and .imag.")
    if (size is None) == (scale_factor is None) or align_corners is not None:
        raise ValueError(f"{op}: give either size or scale_factor, and no align_corners.")
    factors: Any = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    if len(factors) != rank:
        raise ValueError(f"{op}: {len(factors)} scale factors for {rank} spatial dimensions.")
    if size is None:
        size = [math.floor(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]
    if 0 in input.shape[1:]:
        raise RuntimeError(f"{op}: only the batch may be empty, but got {tuple(input.shape)}.")
    result = input
    for place, length in enumerate(per_dimension(op, "size", size, rank, least=1)):
        factor = None if recompute_scale_factor else factors[place]
        result = _nearest(result, place + 2, length, factor)
    return result
