"""Padding and cropping, and the rules for what lies beyond an image's border."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core.layout import as_ints
from minifw.ops.creation import arange
from minifw.ops.elementwise import Elementwise, integral
from minifw.ops.joining import CAT

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Margins = Sequence[tuple[int, int]]  # (before, after) for each of the last dimensions, in order


def _border(name: str, reference: Any, expression: str) -> Elementwise:
    return Elementwise(f"{name}_border", reference, expression, integral, "i size")


# Which of `size` elements stands at position i. Left of abc they put aa, ba, cb and bc.
BORDERS = {
    "replicate": _border(
        "replicate", lambda i, size: np.clip(i, 0, size - 1), "i < 0 ? 0 : i < size ? i : size - 1"
    ),
    "reflect": _border(
        "reflect",
        lambda i, size: np.minimum(i % (2 * size), (-1 - i) % (2 * size)),
        "minimum(floor_remainder(i, 2 * size), floor_remainder(-1 - i, 2 * size))",
    ),
    "reflect_101": _border(
        "reflect_101",
        lambda i, size: np.minimum(i % max(2 * size - 2, 1), -i % max(2 * size - 2, 1)),
        "minimum(floor_remainder(i, 2 * size - 2), floor_remainder(-i, 2 * size - 2))",
    ),
    "wrap": _border("wrap", np.remainder, "floor_remainder(i, size)"),
}
PAD_MODES = {"replicate": "replicate", "reflect": "reflect_101", "circular": "wrap"}


def check_border(op: str, border: str) -> None:
    if border != "constant" and border not in BORDERS:
        raise ValueError(f"{op}: border must be 'constant' or in {list(BORDERS)}, not {border!r}.")


def _with_constant(input: Tensor, margins: Margins, value: float) -> Tensor:
    result = input
    for dim, (before, after) in reversed(list(enumerate(margins, input.ndim - len(margins)))):
        if min(before, after) < 0:
            length = input.shape[dim] + min(before, 0) + min(after, 0)
            result = result.narrow(dim, max(-before, 0), length)
        if max(before, after) > 0:
            border = input.new_full((), value)
            head, tail = result.shape[:dim], result.shape[dim + 1 :]
            first, last = (border.expand(*head, max(n, 0), *tail) for n in (before, after))
            result = CAT(first, result, last, dim=dim)
    return result.clone() if result._storage is input._storage else result


def extended(input: Tensor, margins: Margins, border: str, value: float = 0) -> Tensor:
    """`input` with margins of any width. Those of all dimensions are filled by one gather."""
    if border == "constant" or not margins:
        return _with_constant(input, margins, value)
    outer, plane = input.shape[: -len(margins)], input.shape[-len(margins) :]
    places: Any = None
    for size, (before, after) in zip(plane, margins, strict=True):
        own = BORDERS[border](arange(-before, size + after, device=input.device), size)
        places = own if places is None else places.unsqueeze(-1) * size + own
    rows = input.reshape(math.prod(outer), math.prod(plane))
    return rows.index_select(1, places.flatten()).view(*outer, *places.shape)._as_own()


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Add (before, after) elements per dimension, starting with the last. Negative counts crop.

    Left of abc, "replicate" puts aa, "reflect" cb and "circular" bc.
    """
    counts = as_ints(pad)
    if len(counts) % 2 or len(counts) > 2 * input.ndim:
        raise RuntimeError(f"pad: {counts} must be at most one pair per size in {input.shape}.")
    margins = list(zip(counts[::2], counts[1::2], strict=True))[::-1]
    axes = list(zip(input.shape[input.ndim - len(margins) :], margins, strict=True))
    if any(size + min(before, 0) + min(after, 0) < 0 for size, (before, after) in axes):
        raise RuntimeError(f"pad: {counts} crops more than there is of {input.shape}.")
    if mode == "constant":
        return _with_constant(input, margins, value or 0)
    if mode not in PAD_MODES:
        raise NotImplementedError(
            f"pad: mode must be 'constant' or in {list(PAD_MODES)}, not {mode!r}."
        )
    if value:
        raise RuntimeError(f"pad: only mode 'constant' takes a value, not {mode!r}.")
    if mode == "circular" and min(counts, default=0) < 0:  # what is cropped does not come round
        input = _with_constant(input, [(min(a, 0), min(b, 0)) for a, b in margins], 0)
        axes = [(n + min(a, 0) + min(b, 0), (max(a, 0), max(b, 0))) for n, (a, b) in axes]
    for size, pair in axes:
        widest = {"replicate": math.inf, "reflect": size - 1, "circular": size}[mode]
        if size == 0 or max(pair) > widest:
            raise RuntimeError(
                f"pad: mode {mode!r} cannot add {pair} to a dimension of {size} elements."
            )
    return extended(input, [pair for _, pair in axes], PAD_MODES[mode])
