"""Random choices. Invalid chances raise at once, so functions that take any wait for the device."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Unpack

from minifw.core import dtypes
from minifw.core.generator import Generator
from minifw.ops.creation import Options, blank, filled
from minifw.ops.random import rand, randint, whole_numbers
from minifw.ops.scans import first_above

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The order of 63-bit keys, which all but never tie."""
    tensor = blank([n], dtypes.int64, **options)
    least, most = whole_numbers(tensor.dtype)
    if n - 1 > most:
        raise RuntimeError(f"randperm: {tensor.dtype} holds only {least} to {most}, not {n - 1}.")
    keys = randint(2**63 - 1, (n,), generator=generator, device=tensor.device)
    return filled(tensor, keys.argsort())


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    """1 with each element's probability, else 0."""
    if not input.is_floating_point() or not ((input >= 0) & (input <= 1)).all():
        raise RuntimeError("bernoulli: expected floating point probabilities between 0 and 1.")
    wide = dtypes.widened(input.dtype)
    fractions = rand(input.shape, generator=generator, dtype=wide, device=input.device)
    return (fractions < input.to(wide)).to(input.dtype)


def _check_weights(weights: Tensor, needed: int) -> None:
    is_valid = ((weights >= 0) & (weights < math.inf)).all()
    if is_valid & ((weights > 0).sum(-1) >= needed).all():
        return
    if not is_valid:
        raise RuntimeError("multinomial: the weights contain `inf`, `nan` or an element < 0.")
    raise RuntimeError(f"multinomial: each row of weights needs at least {needed} above zero.")


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Indices drawn in proportion to each row's weights. A weight of zero is never drawn."""
    if input.ndim not in (1, 2) or not input.is_floating_point():
        raise RuntimeError(
            "multinomial: expected floating point weights in 1 or 2 dimensions, "
            f"but got {tuple(input.shape)}, {input.dtype}."
        )
    if num_samples <= 0:
        raise RuntimeError(f"multinomial: num_samples must be positive, not {num_samples}.")
    weights = input.detach().double()
    _check_weights(weights, 1 if replacement else num_samples)
    searches = replacement and num_samples > 1
    shape = (*input.shape[:-1], num_samples) if searches else input.shape
    fractions = rand(shape, generator=generator, dtype=dtypes.float64, device=input.device)
    if searches:
        # Whole shares add up exactly, so rounding opens no gap at a weight of zero.
        shares = (weights / weights.amax(-1, True) * (2**62 // input.shape[-1])).long()
        totals = shares.cumsum(-1)
        whole = totals[..., -1:]
        return first_above(totals, (fractions * whole).long().clamp_max(whole - 1))
    # A race: each index finishes after an exponential time at its weight's rate.
    log_times = (-(-fractions).log1p()).log() - weights.log()
    log_times = log_times.masked_fill(weights == 0, math.inf)
    if num_samples == 1:
        return log_times.argmin(-1, True)
    return log_times.topk(num_samples, largest=False).indices
