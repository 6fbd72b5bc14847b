"""One step of a recurrent cell: "lstm", "gru", or the plain "tanh" and "relu".

`a` is the input's share of the gates and `b` the state's, each with the gates side by side in its
last dimension. Only the LSTM has `c` and `peephole`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minifw.core.dtypes import Array
from minifw.ops.activations import relu
from minifw.ops.unary import sigmoid, tanh

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


class Functions(NamedTuple):
    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    relu: Callable[[Any], Any]


ON_ARRAYS = Functions(lambda x: 1 / (1 + np.exp(-x)), np.tanh, lambda x: np.maximum(x, 0))
ON_TENSORS = Functions(sigmoid, tanh, relu)


def _gates(x: Any, count: int) -> list[Any]:
    size = x.shape[-1] // count
    return [x[..., gate * size : (gate + 1) * size] for gate in range(count)]


def step(
    on: Functions, cell: str, a: Any, b: Any, h: Any, c: Any, peephole: Any
) -> tuple[Any, Any, Sequence[Any]]:
    """The new h and c, and the values on the way that `step_backward` needs."""
    if cell == "lstm":
        i, f, g, o = _gates(a + b, 4)
        if peephole is not None:
            i, f = i + peephole[0] * c, f + peephole[1] * c
        i, f, g = on.sigmoid(i), on.sigmoid(f), on.tanh(g)
        new_c = f * c + i * g
        o = on.sigmoid(o if peephole is None else o + peephole[2] * new_c)
        squashed = on.tanh(new_c)
        return o * squashed, new_c, (i, f, g, o, c, squashed)
    if cell == "gru":
        (a_r, a_z, a_n), (b_r, b_z, b_n) = _gates(a, 3), _gates(b, 3)
        r, z = on.sigmoid(a_r + b_r), on.sigmoid(a_z + b_z)
        n = on.tanh(a_n + r * b_n)
        return (1 - z) * n + z * h, None, (r, z, n, b_n, h)
    new_h = (on.tanh if cell == "tanh" else on.relu)(a + b)
    return new_h, None, (new_h,)


def step_backward(
    cell: str, values: Sequence[Array], grad_h: Array, grad_c: Array, peephole: Array | None
) -> tuple[Any, Any, Any, Any]:
    """The gradients of a, of b, of the old h other than through b, and of the old c."""
    if cell == "lstm":
        i, f, g, o, c, squashed = values
        grad_o = grad_h * squashed * o * (1 - o)
        grad_c = grad_c + grad_h * o * (1 - squashed**2)
        if peephole is not None:
            grad_c += grad_o * peephole[2]
        grad_i, grad_f = grad_c * g * i * (1 - i), grad_c * c * f * (1 - f)
        grad_a = np.hstack([grad_i, grad_f, grad_c * i * (1 - g**2), grad_o])
        peeped = 0 if peephole is None else grad_i * peephole[0] + grad_f * peephole[1]
        return grad_a, grad_a, 0, grad_c * f + peeped
    if cell == "gru":
        r, z, n, b_n, h = values
        grad_n = grad_h * (1 - z) * (1 - n**2)
        shared = grad_n * b_n * r * (1 - r), grad_h * (h - n) * z * (1 - z)
        return np.hstack([*shared, grad_n]), np.hstack([*shared, grad_n * r]), grad_h * z, 0
    (h,) = values
    grad_a = grad_h * (1 - h**2) if cell == "tanh" else np.where(h <= 0, 0, grad_h)
    return grad_a, grad_a, 0, 0
