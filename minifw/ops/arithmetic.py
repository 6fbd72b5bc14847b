"""Arithmetic between tensors and numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array, Number
from minifw.core.modes import autocast_up
from minifw.core.op import describe
from minifw.core.tensor_base import TensorBase
from minifw.ops import unary
from minifw.ops.comparison import where
from minifw.ops.conversion import clone
from minifw.ops.elementwise import (
    Elementwise,
    TensorLike,
    check_representable,
    common_dtype,
    floating,
    numeric,
    promoted,
)

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _dividing(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def checked(x: Array, y: Array) -> Array:
        if y.dtype.kind != "f" and not y.all():
            raise RuntimeError("ZeroDivisionError: integer division or remainder by zero.")
        return function(x, y)

    return checked


def _truncated_quotient(x: Array, y: Array) -> Any:
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind == "f":
        return np.power(x, y)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.abs(y)))


def _base_gradient(grad: Tensor, x: Tensor, y: TensorLike) -> Tensor:
    if isinstance(y, TensorBase):
        return where(y == 0, 0, grad * y * x ** (y - 1))
    return grad * 0 if y == 0 else grad * y * x ** (y - 1)


def _exponent_gradient(grad: Tensor, x: TensorLike, y: Tensor, out: Tensor) -> Tensor:
    base = x if isinstance(x, TensorBase) else out.new_full((), x)
    return where((base == 0) & (y >= 0), 0, grad * out * base.log())


def _over_squared_length(side: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """At the origin, the gradient of the angle counts as zero."""
    squared: Any = x * x + y * y
    quotient: Tensor = side / squared.masked_fill(squared == 0, 1)
    return quotient


def _winner_gradient(grad: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return where(loses, 0, where(ties, grad / 2, grad))


ADD = Elementwise(
    "add",
    np.add,
    "x + y",
    promoted,
    "x y",
    takes_complex=True,
    x=lambda grad: grad,
    y=lambda grad: grad,
)
SUB = Elementwise(
    "sub",
    np.subtract,
    "x - y",
    numeric,
    "x y",
    takes_complex=True,
    x=lambda grad: grad,
    y=lambda grad: -grad,
)
MUL = Elementwise(
    "mul",
    np.multiply,
    "x * y",
    promoted,
    "x y",
    takes_complex=True,
    x=lambda grad, y: grad * unary.conjugated(y),
    y=lambda grad, x: grad * unary.conjugated(x),
)
DIV = Elementwise(
    "div",
    np.true_divide,
    "x / y",
    floating,
    "x y",
    takes_complex=True,
    x=lambda grad, y: grad / unary.conjugated(y),
    y=lambda grad, x, y: -grad * unary.conjugated(x / y / y),
)
FLOOR_DIVIDE = Elementwise(
    "floor_divide",
    _dividing(np.floor_divide),
    "floor_divide(x, y)",
    numeric,
    "x y",
    x=unary.zero_gradient,
    y=unary.zero_gradient,
)
TRUNC_DIVIDE = Elementwise(
    "div",
    _dividing(_truncated_quotient),
    "trunc_divide(x, y)",
    numeric,
    "x y",
    x=unary.zero_gradient,
    y=unary.zero_gradient,
)
REMAINDER = Elementwise(
    "remainder",
    _dividing(np.remainder),
    "floor_remainder(x, y)",
    numeric,
    "x y",
    x=lambda grad: grad,
    y=lambda grad, x, y: -grad * (x // y),
)
FMOD = Elementwise(
    "fmod",
    _dividing(np.fmod),
    "trunc_remainder(x, y)",
    numeric,
    "x y",
    x=lambda grad: grad,
    y=lambda grad, x, y: -grad * TRUNC_DIVIDE(x, y),
)
ATAN2 = Elementwise(
    "atan2",
    np.arctan2,
    "atan2(y, x)",
    floating,
    "y x",
    y=lambda grad, y, x: grad * _over_squared_length(x, x, y),
    x=lambda grad, y, x: -grad * _over_squared_length(y, x, y),
)
LOGADDEXP = Elementwise(
    "logaddexp",
    np.logaddexp,
    "logaddexp(x, y)",
    floating,
    "x y",
    x=lambda grad, x, y: grad * (x - y).sigmoid(),
    y=lambda grad, x, y: grad * (y - x).sigmoid(),
)
POW = Elementwise(
    "pow", _power, "power(x, y)", numeric, "x y", x=_base_gradient, y=_exponent_gradient
)
MAXIMUM = Elementwise(
    "maximum",
    np.maximum,
    "maximum(x, y)",
    promoted,
    "x y",
    x=lambda grad, x, y: _winner_gradient(grad, x < y, x == y),
    y=lambda grad, x, y: _winner_gradient(grad, y < x, x == y),
)
MINIMUM = Elementwise(
    "minimum",
    np.minimum,
    "minimum(x, y)",
    promoted,
    "x y",
    x=lambda grad, x, y: _winner_gradient(grad, x > y, x == y),
    y=lambda grad, x, y: _winner_gradient(grad, y > x, x == y),
)
# Unlike maximum and minimum, these give all of a tie's gradient to x.
CLAMP_MIN = Elementwise(
    "clamp_min",
    np.maximum,
    "maximum(x, y)",
    promoted,
    "x y",
    x=lambda grad, x, y: where(x >= y, grad, 0),
    y=lambda grad, x, y: where(x < y, grad, 0),
)
CLAMP_MAX = Elementwise(
    "clamp_max",
    np.minimum,
    "minimum(x, y)",
    promoted,
    "x y",
    x=lambda grad, x, y: where(x <= y, grad, 0),
    y=lambda grad, x, y: where(x > y, grad, 0),
)
LERP = Elementwise(
    "lerp",
    lambda x, y, t: np.where(t < 0.5, x + t * (y - x), y - (y - x) * (1 - t)),
    "t < 0.5f ? x + t * (y - x) : y - (y - x) * (1 - t)",  # exact at both ends
    floating,
    "x y t",
    x=lambda grad, t: grad * (1 - t),
    y=lambda grad, t: grad * t,
    t=lambda grad, x, y: grad * (y - x),
)

DIVISIONS = {None: DIV, "floor": FLOOR_DIVIDE, "trunc": TRUNC_DIVIDE}
# Common exponents, as ops that are faster than the general power.
_POWERS: dict[Number, Callable[[Tensor], Tensor]] = {
    1: clone,
    2: unary.SQUARE,
    3: unary.CUBE,
    0.5: unary.SQRT,
    -0.5: unary.RSQRT,
    -1: unary.RECIPROCAL,
}


def _common(*operands: TensorLike) -> dtypes.dtype:
    return common_dtype(list(map(describe, operands)))


def scaled(input: Tensor, term: TensorLike, factor: TensorLike) -> TensorLike:
    """term * factor, in a type no narrower than that of its sum with `input`."""
    if not isinstance(factor, TensorBase) and factor == 1:
        return term
    if isinstance(term, TensorBase) and isinstance(input, TensorBase) and term.ndim:
        term = term.to(_common(input, term))
    return term * factor


def check_exponent(op: str, input: Tensor, exponent: TensorLike) -> None:
    if isinstance(exponent, int | np.integer) and exponent < 0 and not input.is_floating_point():
        raise RuntimeError(f"{op}: integers to negative integer powers are not allowed.")


def check_bounds(op: str, input: Tensor, *bounds: TensorLike | None) -> None:
    if all(bound is None for bound in bounds):
        raise RuntimeError(f"{op}: at least one of min and max must be given.")
    for bound in bounds:
        if isinstance(bound, int | np.integer) and input.dtype.category == dtypes.INTEGER:
            check_representable(op, int(bound), input.dtype)


def division(rounding_mode: str | None) -> Elementwise:
    if rounding_mode not in DIVISIONS:
        raise RuntimeError(
            f"div: rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}."
        )
    return DIVISIONS[rounding_mode]


def add(input: Tensor, other: TensorLike, *, alpha: Number = 1) -> Tensor:
    return ADD(input, scaled(input, other, alpha))


def sub(input: Tensor, other: TensorLike, *, alpha: Number = 1) -> Tensor:
    return SUB(input, scaled(input, other, alpha))


def mul(input: Tensor, other: TensorLike) -> Tensor:
    return MUL(input, other)


def div(input: Tensor, other: TensorLike, *, rounding_mode: str | None = None) -> Tensor:
    return division(rounding_mode)(input, other)


def floor_divide(input: Tensor, other: TensorLike) -> Tensor:
    return FLOOR_DIVIDE(input, other)


def remainder(input: Tensor, other: TensorLike) -> Tensor:
    return REMAINDER(input, other)


def fmod(input: Tensor, other: TensorLike) -> Tensor:
    """The remainder that has the sign of `input`, as in C."""
    return FMOD(input, other)


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of the point (other, input), in [-pi, pi]."""
    return ATAN2(input, other)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    return LOGADDEXP(input, other)


def pow(input: TensorLike, exponent: TensorLike) -> Tensor:
    if isinstance(input, TensorBase):
        input = autocast_up(input)
        if isinstance(exponent, int | float) and input.is_floating_point() and exponent in _POWERS:
            return _POWERS[exponent](input)
        check_exponent("pow", input, exponent)
    return POW(input, exponent)


def square(input: Tensor) -> Tensor:
    return pow(input, 2)


def maximum(input: Tensor, other: Tensor) -> Tensor:
    return MAXIMUM(input, other)


def minimum(input: Tensor, other: Tensor) -> Tensor:
    return MINIMUM(input, other)


def clamp_min(input: Tensor, min: TensorLike) -> Tensor:
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: TensorLike) -> Tensor:
    return clamp(input, max=max)


def clamp(input: Tensor, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    check_bounds("clamp", input, min, max)
    if isinstance(min, TensorBase) and isinstance(max, TensorBase):  # all three promote together
        input = input.to(_common(input, min, max))
    raised = input if min is None else CLAMP_MIN(input, min)
    return raised if max is None else CLAMP_MAX(raised, max)


def lerp(input: Tensor, end: Tensor, weight: TensorLike) -> Tensor:
    return LERP(input, end, weight)


def joined(
    op: Elementwise, input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Number
) -> TensorLike:
    """op(tensor1, tensor2) * value. In a half type, the first step alone could overflow."""
    wide = dtypes.widened(_common(input, tensor1, tensor2))
    operands = (x.to(wide) if isinstance(x, TensorBase) else x for x in (tensor1, tensor2))
    return scaled(input, op(*operands), value)


def _add_joined(
    op: Elementwise, input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Number
) -> Tensor:
    total = ADD(input, joined(op, input, tensor1, tensor2, value))
    element = _common(input, tensor1, tensor2)
    return total.to(element) if element in dtypes.HALVES else total


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return _add_joined(MUL, input, tensor1, tensor2, value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return _add_joined(DIV, input, tensor1, tensor2, value)
