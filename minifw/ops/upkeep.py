"""In-place updates for hand-written optimizers and loss scalers. Neither joins the tape."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from minifw.core import dtypes
from minifw.core.modes import no_grad
from minifw.core.tensor_base import TensorBase
from minifw.ops.checks import check_floating
from minifw.ops.creation import zeros
from minifw.ops.elementwise import Elementwise, floating, numeric, predicate
from minifw.ops.joining import check_list
from minifw.ops.writes import update

if TYPE_CHECKING:
    from minifw._tensor import Tensor

ADD_UPDATE = Elementwise(
    "add_update",
    lambda dest, delta, alpha, beta, bias: alpha * dest + beta * delta + bias,
    "alpha * dest + beta * delta + bias",
    numeric,
    "dest delta alpha beta bias",
)
# x - x is zero for a finite x, and else NaN.
IS_NOT_FINITE = Elementwise("is_not_finite", lambda x: ~np.isfinite(x), "x - x != 0", predicate)
SCALE_FINITE = Elementwise(
    "scale_finite",
    lambda x, scale: np.where(np.isfinite(x), x * scale, x),
    "x - x == 0 ? x * scale : x",
    floating,
    "x scale",
)


@no_grad()
def add_update_(
    dest: Tensor, delta: Tensor, alpha: float = 1, beta: float = 1, bias: float = 0
) -> Tensor:
    """Set `dest` to alpha * dest + beta * delta + bias, and return it. `delta` broadcasts."""
    if not isinstance(dest, TensorBase):
        raise TypeError(f"add_update_: dest must be a Tensor, not {type(dest).__name__}.")
    return update(dest, ADD_UPDATE, delta, alpha, beta, bias)


@no_grad()
def check_non_finite(tensors: Sequence[Tensor], scale: float | Tensor = 1.0) -> Tensor:
    """Multiply the finite elements by `scale` in place. Return whether there were any others.

    The result is a 0-d bool tensor on the first tensor's device, so nothing waits for the GPU.
    """
    check_list("check_non_finite", tensors)
    check_floating("check_non_finite", **{f"tensor {i}": x for i, x in enumerate(tensors)})
    if not tensors:
        return zeros((), dtype=dtypes.bool)
    found = [IS_NOT_FINITE(x).any().to(tensors[0].device) for x in tensors]
    if isinstance(scale, TensorBase) or scale != 1:
        for x in tensors:
            update(x, SCALE_FINITE, scale)
    result: Tensor = functools.reduce(operator.or_, found)
    return result
