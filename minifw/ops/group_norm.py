"""Normalising groups of channels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from minifw.core.modes import autocast_up
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import widen
from minifw.ops.norms import layer_norm

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each sample's groups of channels, of (N, C, ...). Then scale and shift channels."""
    check_floating("group_norm", input=input, weight=weight, bias=bias)
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise RuntimeError(
            f"group_norm: expected (N, C, ...) with C divisible by num_groups={num_groups}, but "
            f"got {tuple(input.shape)}."
        )
    samples, channels, *plane = input.shape
    if any(term is not None and term.shape != (channels,) for term in (weight, bias)):
        raise RuntimeError(f"group_norm: weight and bias must be vectors of {channels} channels.")
    size = channels // num_groups * math.prod(plane)
    rows = widen(input).reshape(samples, num_groups, size)
    result = layer_norm(rows, [size], eps=eps).view(input.shape)._as_own()
    per_channel = channels, *[1] * len(plane)
    result = result if weight is None else result * weight.view(per_channel)
    result = result if bias is None else result + bias.view(per_channel)
    return result.to(autocast_up(input).dtype)
