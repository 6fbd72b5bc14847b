"""Losses over classes."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.layout import Layout
from minifw.core.modes import autocast_up, autocast_up_dtype
from minifw.core.op import Op
from minifw.ops.checks import as_number
from minifw.ops.creation import arange
from minifw.ops.elementwise import widen
from minifw.ops.gathering import GATHER
from minifw.ops.joining import cat
from minifw.ops.softmax import SOFTMAX

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _picked(op: str, values: Tensor, target: Tensor, ignored: Tensor) -> Tensor:
    """values[..., target], and zero where the target is ignored."""
    places = target.masked_fill(ignored, 0).unsqueeze(-1)
    picked = GATHER(values, places, dim=values.ndim - 1, caller=op)
    return picked.squeeze(-1).masked_fill(ignored, 0)


class CrossEntropy(Op):
    """Each row's loss, from logits whose last dimension is the classes."""

    checks_indices = True
    outputs = ("out", "log_total")
    statistics = ("log_total",)  # each row's maximum, and the log of its sum below that
    reads_any_float = reads_any_strides = ("logits",)

    def infer(self, logits: Layout, target: Layout, *, ignore: int, smoothing: float) -> Any:
        element = dtypes.widened(logits.dtype)
        return Layout.dense(element, target.shape), Layout.dense(element, (*target.shape, 2))

    def definition(self, logits: Tensor, target: Tensor, *, ignore: int, smoothing: float) -> Any:
        surprise = -SOFTMAX.definition(logits, log=True)
        ignored = target == ignore
        losses = _picked("cross_entropy", surprise, target, ignored)
        if smoothing:
            losses = losses.lerp(surprise.mean(-1).masked_fill(ignored, 0), smoothing)
        peak = widen(logits).amax(-1, True)
        return losses, cat([peak, surprise.amin(-1, True)], -1)

    def grad_logits(
        self,
        grad: Tensor,
        logits: Tensor,
        target: Tensor,
        log_total: Tensor,
        ignore: int,
        smoothing: float,
    ) -> Tensor:
        return CROSS_ENTROPY_BACKWARD(
            grad.contiguous(), logits, target, log_total, ignore=ignore, smoothing=smoothing
        )


class CrossEntropyBackward(Op):
    """grad * (softmax(logits) - the smoothed one-hot target)."""

    reads_any_float = reads_any_strides = ("logits",)
    writes_any_float = writes_any_strides = ("out",)
    may_overwrite = "logits"  # they are a step's largest tensor

    def infer(
        self, grad: Layout, logits: Layout, target: Layout, log_total: Layout, **_: Any
    ) -> Any:
        return logits

    def definition(
        self,
        grad: Tensor,
        logits: Tensor,
        target: Tensor,
        log_total: Tensor,
        *,
        ignore: int,
        smoothing: float,
    ) -> Tensor:
        # From the logits, not from log_total, so that it can be differentiated again.
        chances = SOFTMAX.definition(logits, log=False)
        classes, target = logits.shape[-1], target.unsqueeze(-1)
        one_hot = (arange(classes, device=logits.device) == target).to(chances.dtype)
        wanted = one_hot * (1 - smoothing) + smoothing / classes if smoothing else one_hot
        return (grad.unsqueeze(-1) * (chances - wanted)).masked_fill(target == ignore, 0)


CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD = CrossEntropy(), CrossEntropyBackward()


def reduced(op: str, losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """The mean divides by the sum of `weights`, if given."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{op}: reduction must be 'none', 'sum' or 'mean', not {reduction!r}.")
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if weights is None else losses.sum() / weights.sum()


def _classes_last(op: str, input: Tensor, weight: Tensor | None) -> Tensor:
    if input.ndim == 0 or not input.dtype.is_floating_point:
        raise RuntimeError(f"{op}: the input must be floating point with a dimension of classes.")
    scores = input.movedim(1, -1) if input.ndim > 2 else input
    if weight is not None and weight.shape != scores.shape[-1:]:
        raise RuntimeError(
            f"{op}: weight has shape {tuple(weight.shape)} for {scores.shape[-1]} classes."
        )
    return scores


def _class_indices(op: str, input: Tensor, scores: Tensor, target: Tensor) -> Tensor:
    if target.shape != scores.shape[:-1]:
        raise ValueError(
            f"{op}: input {tuple(input.shape)} calls for a target of shape "
            f"{tuple(scores.shape[:-1])}, not {tuple(target.shape)}. Classes are dimension 1: "
            "for (batch, time, classes), flatten the first two dimensions of both."
        )
    if target.numel() and not scores.shape[-1]:
        raise IndexError(f"{op}: input {tuple(input.shape)} has no classes for a target to name.")
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(f"{op}: class indices must be int64, not {target.dtype}. Use .long().")
    return target.long().contiguous()


def _class_weights(op: str, weight: Tensor | None, target: Tensor, ignored: Tensor) -> Tensor:
    if weight is None:
        return ~ignored
    return _picked(op, weight.expand(*target.shape, -1), target, ignored)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """From logits (N, C, ...), against class indices (N, ...) or probabilities (N, C, ...)."""
    op = "cross_entropy"
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{op}: label_smoothing must be in [0, 1], not {label_smoothing}.")
    logits = _classes_last(op, input, weight)
    # The kernel widens as it reads, so autocast needs no float32 copy of the logits.
    classes, element = logits.shape[-1], autocast_up_dtype(input, on_cpu=True)
    if target.shape == input.shape and target.dtype.is_floating_point:
        given = autocast_up(_classes_last(op, target, None), on_cpu=True)
        chances = given * (1 - label_smoothing) + label_smoothing / classes
        terms = -widen(logits).log_softmax(-1) * chances
        losses = (terms if weight is None else terms * weight).sum(-1)
        factors = [given] if weight is None else [given, autocast_up(weight, on_cpu=True)]
        element = functools.reduce(dtypes.promote_types, (x.dtype for x in factors), element)
        return reduced(op, losses, reduction).to(element)

    target, ignore_index = _class_indices(op, input, logits, target), operator.index(ignore_index)
    ignored = target == ignore_index
    weights = _class_weights(op, weight, target, ignored)
    smoothing = (
        as_number("cross_entropy", "label_smoothing", label_smoothing) if weight is None else 0.0
    )
    losses = CROSS_ENTROPY(logits.contiguous(), target, ignore=ignore_index, smoothing=smoothing)
    if weight is not None:
        losses = losses * weights
        if label_smoothing:
            evenly = -(widen(logits).log_softmax(-1) * weight).mean(-1)
            losses = losses.lerp(evenly.masked_fill(ignored, 0), label_smoothing)
    return reduced(op, losses, reduction, weights).to(element)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    op = "nll_loss"
    scores = autocast_up(_classes_last(op, input, weight), on_cpu=True)
    target = _class_indices(op, input, scores, target)
    ignored = target == ignore_index
    weights = _class_weights(op, weight, target, ignored)
    losses = -widen(_picked(op, scores, target, ignored)) * weights
    return reduced(op, losses, reduction, weights).to(scores.dtype)
