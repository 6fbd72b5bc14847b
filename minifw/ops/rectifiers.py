"""Relatives of ReLU that let something through below zero."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from minifw.core.modes import autocast_up
from minifw.ops.checks import as_number, check_floating
from minifw.ops.comparison import where
from minifw.ops.elementwise import Elementwise, floating, widen
from minifw.ops.writes import update

if TYPE_CHECKING:
    from minifw._tensor import Tensor

LEAKY_RELU = Elementwise(
    "leaky_relu",
    lambda x, slope: np.where(x > 0, x, x * slope),
    "x > 0 ? x : x * slope",
    floating,
    "x slope",
    x=lambda grad, x, slope: where(x > 0, grad, grad * slope),
)
ELU = Elementwise(
    "elu",
    lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "x > 0 ? x : alpha * expm1(x)",
    floating,
    "x alpha",
    x=lambda grad, x, alpha: where(x > 0, grad, grad * alpha * widen(x).clamp_max(0).exp()),
)
LOG_SIGMOID = Elementwise(
    "logsigmoid",
    lambda x: np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x))),
    "(x < 0 ? x : 0) - log1p(exp(-fabs(x)))",
    floating,
    x=lambda grad, x: grad * (-x).sigmoid(),
)
HARDSWISH_BACKWARD = Elementwise(
    "hardswish_backward",
    None,
    "x <= -3 ? 0 : x >= 3 ? grad : grad * (2 * x + 3) / 6",
    floating,
    "grad x",
    definition=lambda grad, x: where(x <= -3, 0, where(x >= 3, grad, grad * (widen(x) / 3 + 0.5))),
)
HARDSWISH = Elementwise(
    "hardswish",
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "x * (x <= -3 ? 0 : x >= 3 ? 1 : (x + 3) / 6)",
    floating,
    x=lambda grad, x: HARDSWISH_BACKWARD(grad, x),
)


def _rectified(op: Elementwise, input: Tensor, setting: float, inplace: bool) -> Tensor:
    check_floating(op.name, input=input)
    setting = as_number(op.name, op.inputs[1], setting)
    return update(input, op, setting) if inplace else op(input, setting)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x above zero, and `negative_slope * x` below."""
    return _rectified(LEAKY_RELU, input, negative_slope, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, and `alpha * (exp(x) - 1)` below."""
    return _rectified(ELU, input, alpha, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * relu6(x + 3) / 6."""
    check_floating("hardswish", input=input)
    return update(input, HARDSWISH) if inplace else HARDSWISH(input)


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x)), which stays finite for very negative x."""
    check_floating("logsigmoid", input=input)
    return LOG_SIGMOID(input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x itself where `beta * x` exceeds `threshold`."""
    check_floating("softplus", input=input)
    x = widen(input)
    result = where(x * beta > threshold, x, LOG_SIGMOID(x * -beta) / -beta)
    return result.to(autocast_up(input).dtype)
