"""Comparisons, bitwise ops, and choosing between values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import dtype
from minifw.core.layout import Layout, broadcast_shapes
from minifw.core.tensor_base import TensorBase
from minifw.ops.elementwise import (
    Elementwise,
    TensorLike,
    as_operand,
    check_representable,
    integral,
    numeric,
    predicate,
    promoted,
)

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _check_condition(condition: Any) -> None:
    if not isinstance(condition, Layout) or condition.dtype is not dtypes.bool:
        raise TypeError("the condition must be a bool tensor. Compare it, or call .bool()")


def _chosen(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    _check_condition(inputs[0])
    elements, result = promoted(inputs[1:])
    return [dtypes.bool, *elements], result


def _filled(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    x, mask, _ = inputs
    _check_condition(mask)
    return [x.dtype, dtypes.bool, x.dtype], x.dtype


def _shifted(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    integral(inputs)
    return numeric(inputs)


EQ = Elementwise("eq", np.equal, "x == y", predicate, "x y", takes_complex=True)
NE = Elementwise("ne", np.not_equal, "x != y", predicate, "x y", takes_complex=True)
LT = Elementwise("lt", np.less, "x < y", predicate, "x y")
LE = Elementwise("le", np.less_equal, "x <= y", predicate, "x y")
GT = Elementwise("gt", np.greater, "x > y", predicate, "x y")
GE = Elementwise("ge", np.greater_equal, "x >= y", predicate, "x y")
BITWISE_AND = Elementwise("bitwise_and", np.bitwise_and, "x & y", integral, "x y")
BITWISE_OR = Elementwise("bitwise_or", np.bitwise_or, "x | y", integral, "x y")
BITWISE_XOR = Elementwise("bitwise_xor", np.bitwise_xor, "x ^ y", integral, "x y")
BITWISE_NOT = Elementwise("bitwise_not", np.invert, "invert(x)", integral)
LEFT_SHIFT = Elementwise("bitwise_left_shift", np.left_shift, "shift_left(x, y)", _shifted, "x y")
RIGHT_SHIFT = Elementwise(
    "bitwise_right_shift", np.right_shift, "shift_right(x, y)", _shifted, "x y"
)
WHERE = Elementwise(
    "where",
    np.where,
    "condition ? x : y",
    _chosen,
    "condition x y",
    takes_complex=True,
    x=lambda grad, condition: where(condition, grad, 0),
    y=lambda grad, condition: where(condition, 0, grad),
)
MASKED_FILL = Elementwise(
    "masked_fill",
    lambda x, mask, value: np.where(mask, value, x),
    "mask ? value : x",
    _filled,
    "x mask value",
    takes_complex=True,
    x=lambda grad, mask: where(mask, 0, grad),
    value=lambda grad, mask: where(mask, grad, 0),
)


def eq(input: Tensor, other: TensorLike) -> Tensor:
    return EQ(input, other)


def ne(input: Tensor, other: TensorLike) -> Tensor:
    return NE(input, other)


def lt(input: Tensor, other: TensorLike) -> Tensor:
    return LT(input, other)


def le(input: Tensor, other: TensorLike) -> Tensor:
    return LE(input, other)


def gt(input: Tensor, other: TensorLike) -> Tensor:
    return GT(input, other)


def ge(input: Tensor, other: TensorLike) -> Tensor:
    return GE(input, other)


def bitwise_and(input: Tensor, other: TensorLike) -> Tensor:
    return BITWISE_AND(input, other)


def bitwise_or(input: Tensor, other: TensorLike) -> Tensor:
    return BITWISE_OR(input, other)


def bitwise_xor(input: Tensor, other: TensorLike) -> Tensor:
    return BITWISE_XOR(input, other)


def bitwise_not(input: Tensor) -> Tensor:
    return BITWISE_NOT(input)


def bitwise_left_shift(input: TensorLike, other: TensorLike) -> Tensor:
    """`input << other`. A count that is negative, or too large for the type, gives 0."""
    return LEFT_SHIFT(input, other)


def bitwise_right_shift(input: TensorLike, other: TensorLike) -> Tensor:
    """`input >> other`, which keeps the sign."""
    return RIGHT_SHIFT(input, other)


IS_FINITE = Elementwise(
    "isfinite", np.isfinite, "x > lowest<float32>() && x < highest<float32>()", predicate, "x"
)


def isnan(input: Tensor) -> Tensor:
    return NE(input, input)


def isinf(input: Tensor) -> Tensor:
    if input.dtype.is_complex:
        return isinf(input.real) | isinf(input.imag)
    return EQ(input, float("inf")) | EQ(input, float("-inf"))


def isfinite(input: Tensor) -> Tensor:
    if input.dtype.is_complex:
        return isfinite(input.real) & isfinite(input.imag)
    return IS_FINITE(input)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: TensorLike, other: TensorLike) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the condition holds, else `other`. With neither, the indices where it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return WHERE(condition, input, other)


def check_fill_value(op: str, input: Tensor, value: TensorLike) -> None:
    if isinstance(value, TensorBase) and value.ndim:
        raise RuntimeError(f"{op}: the value must be 0-d, but has shape {value.shape}.")
    check_representable(op, as_operand(op, value), input.dtype)


def filled_where(input: Tensor, mask: Tensor, value: TensorLike) -> Tensor:
    """`masked_fill` that keeps the input's order of dimensions."""
    check_fill_value("masked_fill", input, value)
    return MASKED_FILL(input, mask, value)


def masked_fill(input: Tensor, mask: Tensor, value: TensorLike) -> Tensor:
    """A contiguous copy with `value` where the mask holds."""
    return filled_where(input, mask, value).contiguous()


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    if input.dtype is not other.dtype:
        raise RuntimeError(f"isclose: {input.dtype} did not match {other.dtype}.")
    broadcast_shapes("isclose", input.shape, other.shape)
    wide = dtypes.promote_types(input.dtype, dtypes.float64)
    x, y = input.detach().to(wide), other.detach().to(wide)
    distance = (x - y).abs()
    close = (input == other) | (isfinite(distance) & (distance <= atol + rtol * y.abs()))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool(eq(input, other).all())
