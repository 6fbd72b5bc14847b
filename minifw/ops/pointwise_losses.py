"""Losses that compare each element with its own target."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core.dtypes import Array
from minifw.core.modes import autocast_up
from minifw.ops.checks import check_floating
from minifw.ops.comparison import where
from minifw.ops.elementwise import Elementwise, common_dtype, floating, widen
from minifw.ops.losses import reduced
from minifw.ops.rectifiers import LOG_SIGMOID

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _surprise(p: Array, y: Array) -> Any:
    return (y - 1) * np.maximum(np.log1p(-p), -100) - y * np.maximum(np.log(p), -100)


# As in PyTorch, the logarithms stop at -100, but a certain and wrong guess still has a gradient.
BINARY_CROSS_ENTROPY = Elementwise(
    "binary_cross_entropy",
    _surprise,
    "(y - 1) * maximum(log1p(-p), decltype(+p)(-100)) - y * maximum(log(p), decltype(+p)(-100))",
    floating,
    "p y",
    p=lambda grad, p, y: grad * (p - y) / ((1 - p) * p).clamp_min(1e-12),
    y=lambda grad, p: grad * ((-p).log1p() - p.log()),
)


def _finished(op: str, losses: Tensor, reduction: str, *operands: Tensor) -> Tensor:
    """Reduced, and only then rounded to the operands' type."""
    element = common_dtype([autocast_up(x, on_cpu=True)._layout for x in operands])
    return reduced(op, losses, reduction).to(element if element.is_floating_point else None)


def _difference(op: str, input: Tensor, target: Tensor) -> Tensor:
    if input.shape != target.shape:
        warnings.warn(
            f"{op}: input {tuple(input.shape)} and target {tuple(target.shape)} differ in "
            "shape, so they are broadcast. That is rarely what is meant.",
            stacklevel=3,
        )
    return autocast_up(input, on_cpu=True) - autocast_up(target, on_cpu=True)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared difference."""
    return reduced("mse_loss", _difference("mse_loss", input, target) ** 2, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute difference."""
    return reduced("l1_loss", _difference("l1_loss", input, target).abs(), reduction)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute difference, rounded off to a parabola within `beta` of zero."""
    op = "smooth_l1_loss"
    check_floating(op, input=input)
    if beta < 0:
        raise RuntimeError(f"{op}: beta must not be negative, but is {beta}.")
    difference = widen(_difference(op, input, target))
    losses = difference.abs()
    if beta:
        losses = where(losses < beta, difference**2 * (0.5 / beta), losses - 0.5 * beta)
    return _finished(op, losses, reduction, input, target)


def _check_binary(op: str, input: Tensor, target: Tensor) -> None:
    check_floating(op, input=input, target=target)
    if input.shape != target.shape:
        raise ValueError(
            f"{op}: target {tuple(target.shape)} must have the input's shape {tuple(input.shape)}."
        )


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight.expand(losses.shape)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """From probabilities. An input or a target outside [0, 1] gives NaN."""
    op = "binary_cross_entropy"
    _check_binary(op, input, target)
    chances = widen(target).masked_fill((target < 0) | (target > 1), math.nan)
    losses = _weighted(BINARY_CROSS_ENTROPY(widen(input), chances), weight)
    return _finished(op, losses, reduction, input, target)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`. `pos_weight` scales the positive term."""
    op = "binary_cross_entropy_with_logits"
    _check_binary(op, input, target)
    x, y = widen(input), widen(target)
    losses = (y - 1) * LOG_SIGMOID(-x) - _weighted(y * LOG_SIGMOID(x), pos_weight)
    return _finished(op, _weighted(losses, weight), reduction, input, target)


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """target * (log(target) - input), where the input holds logarithms of probabilities.

    "batchmean" divides the sum by the size of dimension 0, which gives the divergence per sample.
    """
    check_floating("kl_div", input=input, target=target)
    x, y = widen(input), widen(target)
    losses = y.exp() * (y - x) if log_target else y * (y.masked_fill(y == 0, 1).log() - x)
    if reduction == "batchmean":
        losses, reduction = losses.sum() / (len(x) if x.ndim else 1), "none"
    return _finished("kl_div", losses, reduction, input, target)
