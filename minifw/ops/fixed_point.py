"""Saturating arithmetic on quantised integers. Each op is one fusion group.

The integers have at most 32 bits, so their products are exact in int64.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.modes import no_grad
from minifw.core.tensor_base import TensorBase
from minifw.ops.elementwise import Elementwise
from minifw.ops.fake_quantisation import check_range, check_scale, check_zero_point
from minifw.ops.fusion_group import fusion_group
from minifw.ops.joining import check_list
from minifw.ops.limits import iinfo

if TYPE_CHECKING:
    from minifw._tensor import Tensor

SIGNED = dtypes.int8, dtypes.int16, dtypes.int32
QUANTISED = dtypes.uint8, *SIGNED
FLOATS = *dtypes.HALVES, dtypes.float32, dtypes.float64


def _in_int64(inputs: Sequence[Any]) -> tuple[Sequence[dtypes.dtype], dtypes.dtype]:
    return [dtypes.int64] * len(inputs), dtypes.int64


def _round_shift(x: Any, k: Any) -> Any:
    right, left = np.clip(k, 1, 62), -np.clip(k, -31, 0)
    return np.where(k > 0, (x + (1 << (right - 1)) - (x < 0)) >> right, x << left)


# A longer shift changes nothing: to the right it leaves zero, and to the left it saturates.
ROUND_SHIFT = Elementwise(
    "round_shift",
    _round_shift,
    "k > 62 ? 0 : k > 0 ? (x + (1LL << (k - 1)) - (x < 0)) >> k : x * (1LL << -maximum(k, -31LL))",
    _in_int64,
    "x k",
)


def _check_dtype(op: str, name: str, element: Any, allowed: Sequence[dtypes.dtype]) -> None:
    if element not in allowed:
        listed = ", ".join(each.name for each in allowed)
        raise RuntimeError(f"{op}: {name} must be one of {listed}, not {element}.")


def _check_tensor(op: str, name: str, x: Any, allowed: Sequence[dtypes.dtype]) -> None:
    if not isinstance(x, TensorBase):
        raise TypeError(f"{op}: {name} must be a Tensor, not {type(x).__name__}.")
    _check_dtype(op, f"the dtype of {name}", x._layout.dtype, allowed)


def _check_operand(op: str, name: str, value: Any, element: dtypes.dtype) -> None:
    """It is a tensor of this type, or an int that the type can hold."""
    limits = iinfo(element)
    if isinstance(value, TensorBase):
        _check_tensor(op, name, value, [element])
    elif not (isinstance(value, numbers.Integral) and limits.min <= int(value) <= limits.max):
        raise ValueError(f"{op}: {name} must be a Tensor or an int within {element}, not {value}.")


def _check_shift(op: str, k: Any) -> None:
    if not isinstance(k, numbers.Integral):
        _check_tensor(op, "k, unless it is an int,", k, [*QUANTISED, dtypes.int64])


def _check_grid(scale: float | Tensor, zero_point: int | Tensor, element: dtypes.dtype) -> None:
    check_scale("elemwise", scale)
    check_zero_point("elemwise", zero_point, iinfo(element).min, iinfo(element).max)


def _cast(value: float | Tensor, element: dtypes.dtype) -> float | Tensor:
    """Promotion would not do: beside a 0-d tensor, a narrower vector keeps its type."""
    return value.to(element) if isinstance(value, TensorBase) else value


def _saturated(wide: Tensor, element: dtypes.dtype) -> Tensor:
    """`wide` holds whole numbers, in int64 or float64."""
    if wide.is_floating_point():
        wide = wide.masked_fill(wide.isnan(), 0)  # casting it would give each device's own value
    limits = iinfo(element)
    return wide.clamp(limits.min, limits.max).to(element)


@no_grad()
def elemwise(
    fn: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    scales: Sequence[float | Tensor],
    zero_points: Sequence[int | Tensor],
    out_scale: float | Tensor,
    out_zero_point: int | Tensor,
    dtype: dtypes.dtype,
) -> Tensor:
    """Apply the elementwise `fn` to each (q - zero_point) * scale in float32, and quantise again.

    The result is round(y / out_scale) + out_zero_point, saturated to `dtype`.
    """
    check_list("elemwise", inputs)
    if not 0 < len(inputs) == len(scales) == len(zero_points):
        raise ValueError(
            "elemwise: expected some inputs, each with a scale and a zero point, but got "
            f"{len(inputs)} inputs, {len(scales)} scales and {len(zero_points)} zero points."
        )
    _check_dtype("elemwise", "dtype", dtype, QUANTISED)
    _check_grid(out_scale, out_zero_point, dtype)
    grids = list(zip(inputs, scales, zero_points, strict=True))
    for q, scale, zero in grids:
        _check_tensor("elemwise", "an input", q, QUANTISED)
        _check_grid(scale, zero, q.dtype)

    def compute() -> Tensor:
        reals = [
            (q.long() - _cast(zero, dtypes.int64)).float() * _cast(scale, dtypes.float32)
            for q, scale, zero in grids
        ]
        levels = fn(*reals) / _cast(out_scale, dtypes.float32)
        return _saturated(levels.round().double() + out_zero_point, dtype)

    result: Tensor = fusion_group(compute)
    return result


@no_grad()
def mul_add(a: Tensor, b: Tensor | float, c: Tensor | float, dtype: dtypes.dtype) -> Tensor:
    """a * b + c of any mix of dtypes. An integer result is rounded to even, and saturates."""
    _check_tensor("mul_add", "a", a, QUANTISED + FLOATS)
    for name, operand in ("b", b), ("c", c):
        if not isinstance(operand, numbers.Real):
            _check_tensor("mul_add", name, operand, QUANTISED + FLOATS)
    _check_dtype("mul_add", "dtype", dtype, QUANTISED + FLOATS)

    def compute() -> Tensor:
        # Of integers, float64 only rounds what saturates anyway.
        total = a.double() * _cast(b, dtypes.float64) + _cast(c, dtypes.float64)
        return total.to(dtype) if dtype.is_floating_point else _saturated(total.round(), dtype)

    result: Tensor = fusion_group(compute)
    return result


def round_shift(x: Tensor, k: int | Tensor, dtype: dtypes.dtype) -> Tensor:
    """x / 2 ** k, with ties away from zero, saturated to `dtype`. A negative `k` multiplies."""
    _check_tensor("round_shift", "x", x, QUANTISED)
    _check_shift("round_shift", k)
    _check_dtype("round_shift", "dtype", dtype, QUANTISED)
    result: Tensor = fusion_group(lambda: _saturated(ROUND_SHIFT(x, k), dtype))
    return result


def _rmulh(a: Tensor, b: int | Tensor) -> Tensor:
    bits, product = iinfo(a.dtype).bits, a.long() * _cast(b, dtypes.int64)
    return _saturated((product + 2 ** (bits - 2)) >> (bits - 1), a.dtype)


def rmulh(a: Tensor, b: int | Tensor) -> Tensor:
    """The product of signed n-bit fractions: (a * b + 2 ** (n - 2)) >> (n - 1), saturated."""
    _check_tensor("rmulh", "a", a, SIGNED)
    _check_operand("rmulh", "b", b, a.dtype)
    result: Tensor = fusion_group(_rmulh, a, b)
    return result


def requantize(
    x: Tensor, bias: int | Tensor, mult: int | Tensor, k: int | Tensor, lo: int, hi: int
) -> Tensor:
    """round_shift(rmulh(x + bias, mult), k), clipped to [lo, hi], as int8. The sum saturates."""
    _check_tensor("requantize", "x", x, SIGNED)
    _check_operand("requantize", "bias", bias, x.dtype)
    _check_operand("requantize", "mult", mult, x.dtype)
    _check_shift("requantize", k)
    check_range("requantize", lo, hi)
    if lo < -128 or hi > 127:
        raise ValueError(f"requantize: the range [{lo}, {hi}] must lie within int8.")

    def compute() -> Tensor:
        product = _rmulh(_saturated(x.long() + _cast(bias, dtypes.int64), x.dtype), mult)
        return ROUND_SHIFT(product, k).clamp(lo, hi).to(dtypes.int8)

    result: Tensor = fusion_group(compute)
    return result
