"""Mathematical functions of one tensor."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.modes import autocast_up
from minifw.core.tensor_base import TensorBase
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import Elementwise, floating, numeric, promoted, to_real, widen

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _from_scipy(name: str) -> Callable[[Array], Any]:
    def reference(x: Array) -> Any:
        from scipy import special  # slow to import, and few programs need it

        return getattr(special, name)(x)

    return reference


numpy_erf = _from_scipy("erf")


def numpy_sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def zero_gradient(grad: Tensor) -> Tensor:
    return grad.new_zeros(grad.shape)


def conjugated(value: Any) -> Any:
    """A gradient is multiplied by the conjugate of the derivative. A real value is its own."""
    is_complex = isinstance(value, TensorBase) and value._layout.dtype.is_complex
    return CONJ(value) if is_complex else value


def _nonzero(x: Tensor) -> Tensor:
    """A safe divisor. At zero, the gradients of `abs` and `angle` count as zero."""
    return x.masked_fill(x == 0, 1)


def _angle_gradient(grad: Tensor, x: Tensor) -> Tensor:
    turned = CONJ(_nonzero(x))
    return (1j * grad / turned).masked_fill(x == 0, 0)


CONJ = Elementwise(
    "conj", np.conj, "conjugate(x)", promoted, takes_complex=True, x=lambda grad: conjugated(grad)
)
MAGNITUDE = Elementwise(
    "abs",
    np.abs,
    "hypot(x.re, x.im)",
    to_real,
    takes_complex=True,
    x=lambda grad, x, out: x * (grad / _nonzero(out)),
)
ANGLE = Elementwise(
    "angle",
    np.angle,
    "atan2(x.im, x.re)",
    to_real,
    takes_complex=True,
    x=_angle_gradient,
)
NEG = Elementwise("neg", np.negative, "-x", numeric, takes_complex=True, x=lambda grad: -grad)
ABS = Elementwise("abs", np.abs, "absolute(x)", numeric, x=lambda grad, x: grad * x.sign())
SIGN = Elementwise(
    "sign",
    lambda x: 1 * (x > 0) - (x < 0),
    "float(x > 0) - float(x < 0)",
    promoted,
    x=zero_gradient,
)
FLOOR = Elementwise("floor", np.floor, "floor(x)", floating, x=zero_gradient)
CEIL = Elementwise("ceil", np.ceil, "ceil(x)", floating, x=zero_gradient)
ROUND = Elementwise("round", np.rint, "rint(x)", floating, x=zero_gradient)
SQUARE = Elementwise("square", np.square, "x * x", floating, x=lambda grad, x: grad * (2 * x))
CUBE = Elementwise(
    "cube", lambda x: x * x * x, "x * x * x", floating, x=lambda grad, x: grad * (3 * x**2)
)
SQRT = Elementwise("sqrt", np.sqrt, "sqrt(x)", floating, x=lambda grad, out: grad / (2 * out))
RSQRT = Elementwise(
    "rsqrt",
    lambda x: 1 / np.sqrt(x),
    "rsqrt(x)",
    floating,
    x=lambda grad, out: -0.5 * grad * out**3,
)
RECIPROCAL = Elementwise(
    "reciprocal", np.reciprocal, "1 / x", floating, x=lambda grad, out: -grad * out**2
)
EXP = Elementwise(
    "exp",
    np.exp,
    "exp(x)",
    floating,
    takes_complex=True,
    x=lambda grad, out: grad * conjugated(out),
)
EXPM1 = Elementwise("expm1", np.expm1, "expm1(x)", floating, x=lambda grad, out: grad * (out + 1))
LOG = Elementwise("log", np.log, "log(x)", floating, x=lambda grad, x: grad / x)
# These work in float64, so that a power of the base gives a whole float32.
LOG2 = Elementwise(
    "log2",
    np.log2,
    "log2(float64(x))",
    floating,
    x=lambda grad, x: grad / (x * math.log(2)),
)
LOG10 = Elementwise(
    "log10",
    np.log10,
    "log10(float64(x))",
    floating,
    x=lambda grad, x: grad / (x * math.log(10)),
)
LOG1P = Elementwise("log1p", np.log1p, "log1p(x)", floating, x=lambda grad, x: grad / (x + 1))
SIN = Elementwise("sin", np.sin, "sin(x)", floating, x=lambda grad, x: grad * x.cos())
COS = Elementwise("cos", np.cos, "cos(x)", floating, x=lambda grad, x: -grad * x.sin())
ASIN = Elementwise(
    "asin", np.arcsin, "asin(x)", floating, x=lambda grad, x: grad * (1 - x**2).rsqrt()
)
ACOS = Elementwise(
    "acos", np.arccos, "acos(x)", floating, x=lambda grad, x: -grad * (1 - x**2).rsqrt()
)
TANH = Elementwise("tanh", np.tanh, "tanh(x)", floating, x=lambda grad, out: grad * (1 - out**2))
SIGMOID = Elementwise(
    "sigmoid", numpy_sigmoid, "sigmoid(x)", floating, x=lambda grad, out: grad * (1 - out) * out
)
ERF = Elementwise(
    "erf",
    numpy_erf,
    "erf(x)",
    floating,
    x=lambda grad, x: grad * (2 / math.sqrt(math.pi)) * (-(x**2)).exp(),
)
ERFC = Elementwise(
    "erfc",
    _from_scipy("erfc"),
    "erfc(x)",
    floating,
    x=lambda grad, x: grad * (-2 / math.sqrt(math.pi)) * (-(x**2)).exp(),
)
ERFINV = Elementwise(
    "erfinv",
    _from_scipy("erfinv"),
    "erfinv(x)",
    floating,
    x=lambda grad, out: grad * (math.sqrt(math.pi) / 2) * (out**2).exp(),
)
ERFCINV = Elementwise(
    "erfcinv",
    _from_scipy("erfcinv"),
    "erfcinv(x)",
    floating,
    x=lambda grad, out: grad * (-math.sqrt(math.pi) / 2) * (out**2).exp(),
)


def neg(input: Tensor) -> Tensor:
    return NEG(input)


def abs(input: Tensor) -> Tensor:
    return MAGNITUDE(input) if input.dtype.is_complex else ABS(input)


def angle(input: Tensor) -> Tensor:
    """In [-pi, pi]. That of a real number is pi if it is negative, and else 0."""
    if input.dtype.is_complex:
        return ANGLE(input)
    x = input + 0.0  # -0.0 becomes 0.0, and an integer a float
    return ANGLE(x.to(dtypes.complex_of(x.dtype))).to(x.dtype)


def conj(input: Tensor) -> Tensor:
    """A new tensor, unless the input is real."""
    return CONJ(input) if input.dtype.is_complex else input


def sign(input: Tensor) -> Tensor:
    return SIGN(input)


def floor(input: Tensor) -> Tensor:
    return FLOOR(input) if input.dtype.is_differentiable else input.clone()


def ceil(input: Tensor) -> Tensor:
    return CEIL(input) if input.dtype.is_differentiable else input.clone()


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Ties go to the even neighbour."""
    if decimals:
        check_floating("round", input=input)
        x, scale = widen(input), 10.0 ** builtins.abs(decimals)
        rounded = ROUND(x * scale) / scale if decimals > 0 else ROUND(x / scale) * scale
        return rounded.to(input.dtype)
    return ROUND(input) if input.dtype.is_differentiable else input.clone()


def sqrt(input: Tensor) -> Tensor:
    return SQRT(input)


def rsqrt(input: Tensor) -> Tensor:
    return RSQRT(autocast_up(input))


def reciprocal(input: Tensor) -> Tensor:
    return RECIPROCAL(autocast_up(input))


def exp(input: Tensor) -> Tensor:
    return EXP(autocast_up(input))


def expm1(input: Tensor) -> Tensor:
    return EXPM1(autocast_up(input))


def log(input: Tensor) -> Tensor:
    return LOG(autocast_up(input))


def log2(input: Tensor) -> Tensor:
    return LOG2(autocast_up(input))


def log10(input: Tensor) -> Tensor:
    return LOG10(autocast_up(input))


def log1p(input: Tensor) -> Tensor:
    return LOG1P(autocast_up(input))


def sin(input: Tensor) -> Tensor:
    return SIN(input)


def cos(input: Tensor) -> Tensor:
    return COS(input)


def asin(input: Tensor) -> Tensor:
    """The angle in [-pi/2, pi/2] whose sine is the input."""
    return ASIN(autocast_up(input))


def acos(input: Tensor) -> Tensor:
    """The angle in [0, pi] whose cosine is the input."""
    return ACOS(autocast_up(input))


def tanh(input: Tensor) -> Tensor:
    return TANH(input)


def sigmoid(input: Tensor) -> Tensor:
    return SIGMOID(input)


def erf(input: Tensor) -> Tensor:
    return ERF(input)


def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, accurate where that is tiny."""
    return ERFC(input)


def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`, on [-1, 1]."""
    return ERFINV(autocast_up(input))


def erfcinv(x: Tensor) -> Tensor:
    """The inverse of `erfc`, on [0, 2]. Unlike `erfinv(1 - x)`, it is accurate at tiny `x`."""
    return ERFCINV(autocast_up(x))
