"""Normal, Bernoulli and exponential draws with given parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack, cast

from minifw.core.bad_indices import BAD_STD
from minifw.core.generator import Generator
from minifw.core.layout import broadcast_shapes
from minifw.core.tensor_base import TensorBase
from minifw.ops.checks import check_floating
from minifw.ops.creation import LikeOptions, Options, blank_like, empty
from minifw.ops.elementwise import common_dtype
from minifw.ops.limits import finfo
from minifw.ops.random import (
    BERNOULLI,
    EXPONENTIAL,
    NORMAL,
    integers_into,
    moments,
    randn,
    resample,
    sample_into,
)
from minifw.ops.requiring import required

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def normal(
    mean: Tensor | float,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal draws with no history: `size` of them for numbers, or one per element of tensors."""
    tensors: list[Any] = [x for x in (mean, std) if isinstance(x, TensorBase)]
    if bool(tensors) == (size is not None) or (tensors and options):
        raise TypeError("normal: give either two numbers and a size, or tensors and nothing else.")
    if size is not None:
        result = empty(size, **options)
        numbers = moments("normal", result, cast("float", mean), cast("float", std))
        return sample_into(NORMAL, result, generator, *numbers)
    check_floating("normal", mean=tensors[0], std=tensors[-1])
    if isinstance(std, TensorBase):
        std = required(std.detach(), std >= 0, BAD_STD.format("normal"))
    else:
        moments("normal", tensors[0], 0, std)
    size = broadcast_shapes("normal", *(x.shape for x in tensors))
    element = common_dtype([x._layout for x in tensors])
    device = max(tensors, key=lambda x: x.ndim).device
    noise = randn(size, generator=generator, dtype=element, device=device)
    return (noise * std + mean).detach()


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[LikeOptions],
) -> Tensor:
    """Uniform integers in [low, high), shaped like the input. One bound alone is `high`."""
    bounds = (0, low) if high is None else (low, high)
    return integers_into(blank_like(input, **options), *bounds, generator)


def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """1 with each element's probability, or with `p` if that is given, else 0."""
    if p is not None:
        return bernoulli_(input.new_empty(input.shape), p, generator=generator)
    check_floating("bernoulli", input=input)
    result = input.new_empty(input.shape)
    return sample_into(BERNOULLI, result, generator, input.detach().contiguous())


def bernoulli_(
    input: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None
) -> Tensor:
    """Fill with 1 with probability `p`, else 0."""
    if input.dtype.is_complex:
        raise RuntimeError("bernoulli_: it takes no complex tensors.")
    if isinstance(p, TensorBase):
        return input.copy_(bernoulli(p.expand(input.shape), generator=generator))
    if not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_: p must be between 0 and 1, not {p}.")
    return resample(BERNOULLI, input, generator, float(p))


def exponential_(
    input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with waiting times at the rate `lambd`. None is zero, since samplers divide by them."""
    check_floating("exponential_", input=input)
    if not 0 < lambd < math.inf:
        raise RuntimeError(f"exponential_: lambd must be above 0 and finite, not {lambd}.")
    limits = finfo(input.dtype)
    least = limits.tiny * limits.eps  # the smallest subnormal
    return resample(EXPONENTIAL, input, generator, 1 / float(lambd), float(least))
