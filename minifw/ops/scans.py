"""Running sums, and finding places by them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, check_dim
from minifw.core.modes import autocast_up
from minifw.core.op import Op
from minifw.ops.comparison import where
from minifw.ops.creation import arange
from minifw.ops.joining import stack
from minifw.ops.keywords import numpy_keywords

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Cumsum(Op):
    """Running sums of a contiguous tensor, kept in 64 bits so that they lose no small terms."""

    def infer(self, x: Layout, *, dim: int, backwards: bool) -> Layout:
        return Layout.dense(x.dtype, x.shape)

    def reference(self, x: Array, *, dim: int, backwards: bool) -> Any:
        flipped = (dim,) if backwards else ()
        wide = np.float64 if x.dtype.kind == "f" else np.int64
        return np.flip(np.cumsum(np.flip(x, flipped), dim, wide), flipped)

    def grad_x(self, grad: Tensor, dim: int, backwards: bool) -> Tensor:
        return CUMSUM(grad.contiguous(), dim=dim, backwards=not backwards)


class FirstAbove(Op):
    def infer(self, totals: Layout, targets: Layout) -> Layout:
        return Layout.dense(dtypes.int64, targets.shape)

    def reference(self, totals: Array, targets: Array) -> Any:
        last, found = totals.shape[-1] - 1, np.zeros(targets.shape, np.int64)
        for power in reversed(range(last.bit_length())):
            probe = np.minimum(found + (2**power - 1), last)
            found = np.where(np.take_along_axis(totals, probe, -1) <= targets, probe + 1, found)
        return np.minimum(found, last)


CUMSUM, FIRST_ABOVE = Cumsum(), FirstAbove()


@numpy_keywords
def cumsum(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    dim = check_dim("cumsum", dim, input.ndim)
    if dtype is None:
        dtype = autocast_up(input).dtype if input.is_floating_point() else dtypes.int64
    x = input.to(dtype)
    return CUMSUM(x.contiguous(), dim=dim, backwards=False) if x.ndim else x.clone()


def first_above(totals: Tensor, targets: Tensor) -> Tensor:
    """Where each row of rising `totals` first exceeds each of its targets, or else its end."""
    return FIRST_ABOVE(totals.contiguous(), targets.contiguous())


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The indices of the nonzero elements. Their number decides a shape, so this waits."""
    chosen = input.bool().flatten()
    ranks = cumsum(chosen, 0)
    count = int(ranks[-1]) if chosen.numel() else 0
    places = arange(chosen.numel(), device=input.device)
    # The zeros all land in a first slot, which is then dropped.
    rest = places.new_zeros(count + 1).scatter(0, where(chosen, ranks, 0), places)[1:]
    indices = []
    for size in reversed(input.shape[1:]):
        indices.append(rest % size)
        rest = rest // size
    found = stack([rest, *reversed(indices)], 1)
    return found.unbind(1) if as_tuple else found[:, : input.ndim]
