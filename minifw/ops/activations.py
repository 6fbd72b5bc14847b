"""Activations. Each has a backward op of its own, so that its gradient is one pass over memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core.dtypes import Array
from minifw.ops.checks import check_floating
from minifw.ops.comparison import where
from minifw.ops.elementwise import Elementwise, floating, numeric, widen
from minifw.ops.unary import numpy_erf, numpy_sigmoid
from minifw.ops.writes import update

if TYPE_CHECKING:
    from minifw._tensor import Tensor

# tanh GELU is x * (1 + tanh(LINEAR * x + CUBIC * x^3)) / 2.
LINEAR = math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


class Activation(NamedTuple):
    forward: Elementwise  # of x
    backward: Elementwise  # of grad and x


def _smooth(
    name: str, reference: Callable[[Array], Any], slope: Callable[[Tensor], Tensor]
) -> Activation:
    """An activation whose C++ is `name(x)` and `name_slope(x)` in `scalar.cuh`."""
    backward = Elementwise(
        f"{name}_backward",
        None,
        f"grad * {name}_slope(x)",
        floating,
        "grad x",
        definition=lambda grad, x: grad * slope(widen(x)),
    )
    forward = Elementwise(
        name, reference, f"{name}(x)", floating, x=lambda grad, x: backward(grad, x)
    )
    return Activation(forward, backward)


def _gelu_slope(x: Tensor) -> Tensor:
    density = (-0.5 * x**2).exp() / math.sqrt(2 * math.pi)
    return 0.5 * (1 + (x * math.sqrt(0.5)).erf()) + x * density


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    square = x**2
    gate = (x * (2 * LINEAR + 2 * CUBIC * square)).sigmoid()
    return gate * (1 + (1 - gate) * x * (2 * LINEAR + 6 * CUBIC * square))


def _silu_slope(x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return gate * (1 + x * (1 - gate))


def _fast_tanh_slope(x: Tensor) -> Tensor:
    return (1 / 3 - 4 / (3 + x**2)) ** 2


RELU_BACKWARD = Elementwise(
    "relu_backward",
    None,
    "x <= 0 ? 0 : grad",
    floating,
    "grad x",
    definition=lambda grad, x: where(x <= 0, 0, grad),
)
RELU = Elementwise(
    "relu",
    lambda x: np.maximum(x, 0),
    "x <= 0 ? 0 : x",
    numeric,
    x=lambda grad, out: RELU_BACKWARD(grad, out),  # out has x's sign, and is usually kept anyway
)
ACTIVATIONS = {
    "relu": Activation(RELU, RELU_BACKWARD),
    "gelu": _smooth("gelu", lambda x: 0.5 * x * (1 + numpy_erf(x * math.sqrt(0.5))), _gelu_slope),
    "gelu_tanh": _smooth(
        "gelu_tanh",
        lambda x: x * numpy_sigmoid(x * (2 * LINEAR + 2 * CUBIC * x * x)),
        _gelu_tanh_slope,
    ),
    "silu": _smooth("silu", lambda x: x * numpy_sigmoid(x), _silu_slope),
}
# Written so that x * x may overflow.
FAST_TANH = Elementwise(
    "fast_tanh",
    lambda x: x * ((1 + 24 / (3 + x * x)) / 9),
    "x * ((1 + 24 / (3 + x * x)) / 9)",
    floating,
    x=lambda grad, x: grad * _fast_tanh_slope(widen(x)),
)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return update(input, RELU) if inplace else RELU(input)


def relu_(input: Tensor) -> Tensor:
    return update(input, RELU)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    op = ACTIVATIONS["silu"].forward
    return update(input, op) if inplace else op(input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}.")
    return ACTIVATIONS["gelu" if approximate == "none" else "gelu_tanh"].forward(input)


def fast_tanh(x: Tensor) -> Tensor:
    """x(27 + x²) / (27 + 9x²), which is near tanh between -3 and 3. It is not clamped beyond."""
    check_floating("fast_tanh", x=x)
    return FAST_TANH(x)
