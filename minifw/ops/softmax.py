"""Softmax and its logarithm."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from minifw.core import dtypes
from minifw.core.layout import Layout, check_dim
from minifw.core.modes import autocast_up
from minifw.core.op import Op
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import widen
from minifw.ops.keywords import numpy_keywords

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Softmax(Op):
    """Exponentiate the last dimension and scale it to sum to one."""

    reads_any_float = ("x",)
    writes_any_float = ("out",)

    def infer(self, x: Layout, *, log: bool) -> Layout:
        return Layout.dense(x.dtype, x.shape)

    def definition(self, x: Tensor, *, log: bool) -> Tensor:
        if x.numel() == 0:  # an empty row has no maximum
            return x
        shifted = widen(x) - x.detach().amax(-1, True)
        weights = shifted.exp()
        total = weights.sum(-1, True)
        return shifted - total.log() if log else weights / total

    def grad_x(self, grad: Tensor, out: Tensor, log: bool) -> Tensor:
        return SOFTMAX_BACKWARD(grad.contiguous(), out, log=log)


class SoftmaxBackward(Op):
    reads_any_float = ("grad",)
    writes_any_float = ("out",)

    def infer(self, grad: Layout, y: Layout, *, log: bool) -> Layout:
        return y

    def definition(self, grad: Tensor, y: Tensor, *, log: bool) -> Tensor:
        grad, y = widen(grad), widen(y)
        if log:
            return grad - y.exp() * grad.sum(-1, True)
        return y * (grad - (grad * y).sum(-1, True))


SOFTMAX, SOFTMAX_BACKWARD = Softmax(), SoftmaxBackward()


def _softmax(op: str, input: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    x = autocast_up(input) if dtype is None else input.to(dtype)
    check_floating(op, input=x)
    if check_dim(op, dim, x.ndim) == x.ndim - 1:
        return SOFTMAX(x.contiguous(), log=op == "log_softmax")
    if x.ndim == 0:
        return _softmax(op, x.view(1), 0, dtype).view(())
    return _softmax(op, x.transpose(dim, -1), -1, dtype).transpose(dim, -1).contiguous()


@numpy_keywords
def softmax(input: Tensor, dim: int | None = None, dtype: dtypes.dtype | None = None) -> Tensor:
    return _softmax("softmax", input, _implied_dim("softmax", input, dim), dtype)


@numpy_keywords
def log_softmax(input: Tensor, dim: int | None = None, dtype: dtypes.dtype | None = None) -> Tensor:
    return _softmax("log_softmax", input, _implied_dim("log_softmax", input, dim), dtype)


def _implied_dim(op: str, input: Tensor, dim: int | None) -> int:
    """The dimension that PyTorch's layers guess when they are given none."""
    if dim is not None:
        return dim
    guess = 0 if input.ndim in (0, 1, 3) else 1
    warnings.warn(f"{op}: no dim was given, so it is {guess}. Pass dim to be sure.", stacklevel=4)
    return guess
