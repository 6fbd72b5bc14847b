"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from minifw.core.layout import as_ints
from minifw.ops.joining import CAT

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Add (before, after) elements per dimension, starting with the last. Negative counts crop."""
    if mode != "constant":
        raise NotImplementedError(f"pad: only mode 'constant' is supported, not {mode!r}.")
    counts = as_ints(pad)
    if len(counts) % 2 or len(counts) > 2 * input.ndim:
        raise RuntimeError(f"pad: {counts} must be at most one pair per size in {input.shape}.")
    result = input
    for place, (before, after) in enumerate(zip(counts[::2], counts[1::2], strict=True)):
        dim = input.ndim - 1 - place
        start, length = max(-before, 0), input.shape[dim] + min(before, 0) + min(after, 0)
        if length < 0:
            raise RuntimeError(f"pad: {counts} crops more than there is of {input.shape}.")
        result = result.narrow(dim, start, length) if min(before, after) < 0 else result
        if max(before, after) > 0:
            border = input.new_full((), value or 0)
            head, tail = result.shape[:dim], result.shape[dim + 1 :]
            first, last = (border.expand(*head, max(n, 0), *tail) for n in (before, after))
            result = CAT(first, result, last, dim=dim)
    return result.clone() if result._storage is input._storage else result
