"""Random orders and weighted choices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Unpack

import numpy as np

from minifw.core import dtypes
from minifw.core.bad_indices import BAD_WEIGHTS
from minifw.core.generator import Generator
from minifw.core.layout import Layout, check_dim
from minifw.core.op import Op
from minifw.core.tensor_base import TensorBase
from minifw.ops.creation import Options, blank, filled
from minifw.ops.elementwise import Elementwise, predicate
from minifw.ops.random import rand, randint, whole_numbers
from minifw.ops.requiring import required
from minifw.ops.scans import first_above

if TYPE_CHECKING:
    from minifw._tensor import Tensor

ARE_WEIGHTS = Elementwise(
    "are_weights",
    lambda smallest, largest: (smallest >= 0) & (largest > 0) & (largest < math.inf),
    "smallest >= 0 && largest > 0 && largest < highest<float64>()",
    predicate,
    "smallest largest",
)
# Whole shares add up exactly, so rounding opens no gap at a weight of zero.
SHARE = Elementwise(
    "share",
    lambda weight, largest, most: weight / largest * most,
    "weight / largest * most",
    lambda inputs: ([dtypes.float64] * 3, dtypes.int64),
    "weight largest most",
)
PART_OF = Elementwise(
    "part_of",
    lambda fraction, whole: np.minimum((fraction * whole).astype(np.int64), whole - 1),
    "minimum(int64(fraction * whole), whole - 1)",
    lambda inputs: ([dtypes.float64, dtypes.int64], dtypes.int64),
    "fraction whole",
)
# A bad weight finishes first and a zero last, so that either shows among the winners.
FINISH = Elementwise(
    "finish",
    lambda time, rate: np.where(rate >= 0, np.log(time) - np.log(rate), -math.inf),
    "rate >= 0 ? log(time) - log(rate) : lowest<float32>()",
    lambda inputs: ([inputs[0].dtype] * 2, inputs[0].dtype),
    "time rate",
)


class OrderOfRandomKeys(Op):
    """A kernel may count on the keys to be spread evenly from 0 to 2^63."""

    def infer(self, keys: Layout) -> Layout:
        return Layout.dense(dtypes.int64, keys.shape)

    def definition(self, keys: Tensor) -> Tensor:
        return keys.argsort()


class Choose(Op):
    """For each fraction, the index at which its row's weights pass that part of their sum."""

    checks_indices = True

    def infer(self, weights: Layout, fractions: Layout, *, most: float, blamed: str) -> Layout:
        return Layout.dense(dtypes.int64, fractions.shape)

    def definition(self, weights: Tensor, fractions: Tensor, *, most: float, blamed: str) -> Tensor:
        largest = weights.amax(-1, True)
        largest = required(largest, ARE_WEIGHTS(weights.amin(-1, True), largest), blamed)
        totals = SHARE(weights, largest, most).cumsum(-1)
        return first_above(totals, PART_OF(fractions, totals[..., -1:]))


ORDER_OF_RANDOM_KEYS, CHOOSE = OrderOfRandomKeys(), Choose()


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The order of 63-bit keys, which all but never tie."""
    tensor = blank([n], dtypes.int64, **options)
    least, most = whole_numbers(tensor.dtype)
    if n - 1 > most:
        raise RuntimeError(f"randperm: {tensor.dtype} holds only {least} to {most}, not {n - 1}.")
    keys = randint(2**63 - 1, (n,), generator=generator, device=tensor.device)
    if tensor.dtype is dtypes.int64:
        return ORDER_OF_RANDOM_KEYS(keys, out=tensor)
    return filled(tensor, ORDER_OF_RANDOM_KEYS(keys))


def shuffle(x: Tensor, dim: int = 0, *, generator: Generator | None = None) -> Tensor:
    """A copy with the slices along `dim` in random order. Gradients go back to their slices."""
    dim = check_dim("shuffle", dim, x.ndim)
    order = randperm(x.shape[dim] if x.ndim else 1, generator=generator, device=x.device)
    return x.index_select(dim, order)


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Indices drawn in proportion to each row's weights. A weight of zero is never drawn."""
    if not isinstance(input, TensorBase):
        raise TypeError(f"multinomial: the weights must be a Tensor, not {type(input).__name__}.")
    if input.ndim not in (1, 2) or not input.is_floating_point():
        raise RuntimeError(
            "multinomial: expected floating point weights in 1 or 2 dimensions, "
            f"but got {tuple(input.shape)}, {input.dtype}."
        )
    if num_samples <= 0:
        raise RuntimeError(f"multinomial: num_samples must be positive, not {num_samples}.")
    weights, size = input.detach(), input.shape[-1]
    needed = 1 if replacement else num_samples
    if needed > size:
        raise RuntimeError(
            f"multinomial: a row needs at least {needed} above zero, but has {size} weights."
        )
    blamed = BAD_WEIGHTS.format("multinomial", needed)
    if needed == 1:
        shape = (*input.shape[:-1], num_samples)
        fractions = rand(shape, generator=generator, dtype=dtypes.float64, device=input.device)
        return CHOOSE(weights, fractions, most=float(2**62 // size), blamed=blamed)
    # A race: each index finishes after an exponential time at its weight's rate.
    times = weights.new_empty(input.shape, dtype=dtypes.widened(input.dtype))
    times = FINISH(times.exponential_(generator=generator), weights)
    times, winners = times.topk(needed, largest=False)
    return required(winners, times.isfinite(), blamed, width=needed)
