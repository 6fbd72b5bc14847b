"""Random tensors that are a few ops away from uniform and normal draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from minifw.core import dtypes
from minifw.core.generator import Generator
from minifw.core.layout import broadcast_shapes
from minifw.core.tensor_base import TensorBase
from minifw.ops.checks import check_floating
from minifw.ops.choosing import bernoulli
from minifw.ops.creation import LikeOptions, Options, blank_like, empty, filled
from minifw.ops.elementwise import common_dtype
from minifw.ops.limits import finfo
from minifw.ops.random import rand, randint, randn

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
    if not isinstance(std, TensorBase) and not std >= 0:
        raise RuntimeError(f"normal: std must be at least 0, not {std}.")
    if size is None:
        check_floating("normal", mean=tensors[0], std=tensors[-1])
        size = broadcast_shapes("normal", *(x.shape for x in tensors))
        options["dtype"] = common_dtype([x._layout for x in tensors])
        options["device"] = max(tensors, key=lambda x: x.ndim).device
    result = empty(size, **options)
    noise = randn(size, generator=generator, dtype=result.dtype, device=result.device)
    return filled(result, (noise * std + mean).detach())


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[LikeOptions],
) -> Tensor:
    """Uniform integers in [low, high), shaped like the input. One bound alone is `high`."""
    result = blank_like(input, **options)
    where: Options = {"dtype": result.dtype, "device": result.device}
    return filled(result, randint(low, high, result.shape, generator=generator, **where))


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
    fractions = rand(input.shape, generator=generator, dtype=dtypes.float32, device=input.device)
    return input.copy_(fractions < p)


def exponential_(
    input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with waiting times at the rate `lambd`. None is zero, since samplers divide by them."""
    check_floating("exponential_", input=input)
    if not lambd > 0:
        raise RuntimeError(f"exponential_: lambd must be above 0, not {lambd}.")
    fractions = rand(input.shape, generator=generator, dtype=dtypes.float64, device=input.device)
    limits = finfo(input.dtype)
    least = limits.tiny * limits.eps  # the smallest subnormal
    return input.copy_(((-fractions).log1p() / -lambd).clamp_min(least))
