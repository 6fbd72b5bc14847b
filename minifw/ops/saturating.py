"""Activations whose slope follows from their output, so that backward needs no other tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from minifw.ops import unary
from minifw.ops.activations import RELU, RELU_BACKWARD, Activation
from minifw.ops.comparison import where
from minifw.ops.elementwise import Elementwise, floating, numeric, widen
from minifw.ops.writes import update

if TYPE_CHECKING:
    from minifw._tensor import Tensor

RELU6_BACKWARD = Elementwise(
    "relu6_backward",
    None,
    "x <= 0 || x >= 6 ? 0 : grad",
    floating,
    "grad x",
    definition=lambda grad, x: where((x <= 0) | (x >= 6), 0, grad),
)
RELU6 = Elementwise(
    "relu6",
    lambda x: np.clip(x, 0, 6),
    "x <= 0 ? 0 : x >= 6 ? 6 : x",
    numeric,
    x=lambda grad, out: RELU6_BACKWARD(grad, out),
)
SIGMOID_BACKWARD = Elementwise(
    "sigmoid_backward",
    None,
    "grad * x * (1 - x)",
    floating,
    "grad x",
    definition=lambda grad, x: grad * widen(x) * (1 - widen(x)),
)
TANH_BACKWARD = Elementwise(
    "tanh_backward",
    None,
    "grad * (1 - x * x)",
    floating,
    "grad x",
    definition=lambda grad, x: grad * (1 - widen(x) ** 2),
)

# Unlike those of `ACTIVATIONS`, these backward ops take the output as their x.
SATURATING = {
    "relu": Activation(RELU, RELU_BACKWARD),
    "relu6": Activation(RELU6, RELU6_BACKWARD),
    "sigmoid": Activation(unary.SIGMOID, SIGMOID_BACKWARD),
    "tanh": Activation(unary.TANH, TANH_BACKWARD),
}


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return update(input, RELU6) if inplace else RELU6(input)
