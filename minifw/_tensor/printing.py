"""A tensor as text, laid out as PyTorch does it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes, host
from minifw.core.dtypes import Array

if TYPE_CHECKING:
    from minifw._tensor import Tensor

OPENING = "tensor("


@dataclasses.dataclass
class Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


PROFILES = {"default": Options(), "short": Options(2, edgeitems=2), "full": Options(4, math.inf)}
options = Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. With more than `threshold` elements, only their edges do.

    `profile` is "default", "short" or "full", and the other arguments override it. `sci_mode`
    forces or forbids exponents; a call without it leaves them to the values again.
    """
    if profile is not None:
        if profile not in PROFILES:
            raise ValueError(f"set_printoptions: profile {profile!r} is not in {list(PROFILES)}.")
        vars(options).update(vars(PROFILES[profile]))
    given = precision, threshold, edgeitems, linewidth
    for field, value in zip(dataclasses.fields(options), given, strict=False):
        if value is not None:
            setattr(options, field.name, value)
    options.sci_mode = sci_mode


def _number_format(values: Array) -> tuple[Callable[[Any], str], int]:
    """One style for all the values, and the width that it pads them to."""
    if values.dtype.kind == "c":
        (real, left), (imag, right) = map(_number_format, (values.real, values.imag))
        return (
            lambda z: f"{real(z.real)}+{imag(z.imag).lstrip()}j".replace("+-", "-"),
            left + right + 1,
        )
    style, measured = "", values
    if values.dtype.kind == "f":
        measured = values[np.isfinite(values) & (values != 0)].astype(np.float64)
        sizes = np.abs(measured) if measured.size else np.ones(1)
        is_wide = sizes.max() > 1000 * sizes.min() or sizes.max() > 1e8 or sizes.min() < 1e-4
        if measured.size and (is_wide if options.sci_mode is None else options.sci_mode):
            style = f".{options.precision}e"
        else:
            style = "#.0f" if (sizes == np.ceil(sizes)).all() else f".{options.precision}f"
    width = max((len(format(x, style)) for x in measured.ravel().tolist()), default=1)
    return lambda x: format(x, style).rjust(width), width


def _values_text(tensor: Tensor) -> str:
    values, edge = host.to_array(tensor), options.edgeitems
    is_cut = [values.size > options.threshold and size > 2 * edge for size in values.shape]
    for dim in np.flatnonzero(is_cut).tolist():
        size = values.shape[dim]
        values = values.take([*range(edge), *range(size - edge, size)], dim)
    values = values.astype(dtypes.widened(tensor.dtype).numpy, copy=False)
    number, width = _number_format(values)

    def nested(items: Any, dim: int) -> str:
        if dim == values.ndim:
            return number(items)
        inner, indent = values.ndim - dim - 1, len(OPENING) + dim
        parts = [nested(item, dim + 1) for item in items]
        if is_cut[dim]:
            parts.insert(edge, "..." if inner else " ...")
        count = 1 if inner else max((options.linewidth - indent) // (width + 2), 1)
        lines = (", ".join(parts[start : start + count]) for start in range(0, len(parts), count))
        separator = "," + "\n" * max(inner, 1) + " " * (indent + 1)
        return f"[{separator.join(lines)}]"

    return nested(values.tolist(), 0)


def _remarks(tensor: Tensor, shows_values: bool) -> list[str]:
    remarks = []
    if tensor.device.type != "cpu":
        remarks.append(f"device='{tensor.device}'")
    if not shows_values and tensor.shape != (0,):
        remarks.append(f"size={tuple(tensor.shape)}")
    implied = dtypes.OF_NUMBER.values() if shows_values else [dtypes.OF_NUMBER[float]]
    if tensor.dtype not in implied:
        remarks.append(f"dtype={tensor.dtype}")
    if tensor.grad_fn is not None:
        remarks.append(f"grad_fn={tensor.grad_fn}")
    elif tensor.requires_grad:
        remarks.append("requires_grad=True")
    return remarks


def describe_tensor(tensor: Tensor) -> str:
    has_memory = tensor.device.type != "meta"
    shows_values = has_memory and tensor.numel() > 0
    text = OPENING + (_values_text(tensor) if shows_values else "[]" if has_memory else "...")
    for remark in _remarks(tensor, shows_values):
        line = text.rpartition("\n")[2]
        fits = len(f"{line}, {remark}),") <= options.linewidth
        text += f", {remark}" if fits else f",\n{' ' * len(OPENING)}{remark}"
    return f"{text})"
