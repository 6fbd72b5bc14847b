"""Connectionist temporal classification: the loss of a target over all its alignments to frames.

A target of U labels has 2U + 1 states: a blank around each label. alpha[t, s] is the log
probability of reaching state s at frame t, and beta[t, s] that of going on from there to the end,
which is alpha of the reversed problem. Both count the frame's own emission, so

    grad log_probs[t, c] = -sum of exp(alpha + beta - log_probs[t, c] + loss) over c's states
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.bad_indices import BAD_INPUT_LENGTH, BAD_LABEL, BAD_TARGET_LENGTH, BLANK_LABEL
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.modes import autocast_up
from minifw.core.op import Op
from minifw.core.state import state
from minifw.core.tensor_base import TensorBase
from minifw.ops.creation import arange
from minifw.ops.gathering import GATHER
from minifw.ops.lengths import Lengths, as_integers, as_lengths, check_range
from minifw.ops.losses import reduced

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def checked_labels(
    op: str, targets: Array, frames: Array, labels: Array, steps: int, classes: int, blank: int
) -> Array:
    """`targets` with the blank as its padding. `frames` and `labels` are the samples' lengths."""
    check_range(BAD_INPUT_LENGTH.format(op), frames, steps + 1)
    check_range(BAD_TARGET_LENGTH.format(op), labels, targets.shape[1] + 1)
    used = np.arange(targets.shape[1]) < labels[:, None]
    check_range(BAD_LABEL.format(op), targets[used], classes)
    check_range(BLANK_LABEL.format(op), targets[used & (targets == blank)], 0)
    return np.where(used, targets, blank)


class OnceDifferentiable(Op):
    """The backward op of the loss called `loss`."""

    loss: str

    def gradients(self) -> Any:
        raise NotImplementedError(
            f"{self.loss} has no second derivative. Detach its gradient, or use another loss."
        )


def _emissions(
    log_probs: Array, targets: Array, frames: Array, labels: Array, blank: int
) -> tuple[Array, Array]:
    """Each state's class (B, S), and its log probability (T, B, S): -inf in the padding."""
    steps, batch, count = log_probs.shape
    classes = np.full((batch, 2 * targets.shape[1] + 1), blank)
    classes[:, 1::2] = checked_labels("ctc_loss", targets, frames, labels, steps, count, blank)
    t, b, s = np.ogrid[:steps, :batch, : classes.shape[1]]
    inside = (t < frames[b]) & (s <= 2 * labels[b])
    return classes, np.where(inside, log_probs[t, b, classes].astype(np.float64), -np.inf)


def _alphas(classes: Array, emissions: Array) -> Array:
    """Row 0 is the start, before any frame."""
    steps, batch, states = emissions.shape
    skips = np.full((batch, states), -np.inf)
    skips[:, 2:][classes[:, 2:] != classes[:, :-2]] = 0
    alpha = np.full((steps + 1, batch, states + 2), -np.inf)
    alpha[0, :, 2] = 0
    for t, row in enumerate(alpha[:-1]):
        arriving = np.logaddexp(np.logaddexp(row[:, 2:], row[:, 1:-1]), row[:, :-2] + skips)
        alpha[t + 1, :, 2:] = arriving + emissions[t]
    return alpha[..., 2:]


class CtcLoss(Op):
    """Each sample's loss. `frames` and `labels` are the lengths of its input and its target."""

    checks_indices = True
    outputs = ("out", "paths", "repeats")
    # alpha and beta; and for the kernels, if a label is the first of its class, and the next one
    statistics = ("paths", "repeats")

    def infer(
        self, log_probs: Layout, targets: Layout, frames: Layout, labels: Layout, *, blank: int
    ) -> Any:
        wide, (batch, longest) = dtypes.widened(log_probs.dtype), targets.shape
        return (
            Layout.dense(wide, (batch,)),
            Layout.dense(wide, (2, log_probs.shape[0], batch, 2 * longest + 1)),
            Layout.dense(dtypes.int32, (batch, longest, 2)),
        )

    def reference(
        self, log_probs: Array, targets: Array, frames: Array, labels: Array, *, blank: int
    ) -> Any:
        classes, emissions = _emissions(log_probs, targets, frames, labels, blank)
        steps, batch, states = emissions.shape
        t, b, s = np.ogrid[:steps, :batch, :states]
        flipped = (frames[b] - 1 - t) % steps, b, (2 * labels[b] - s) % states
        alpha = _alphas(classes, emissions)
        beta = _alphas(classes[flipped[1:]][0], emissions[flipped])[1:][flipped]
        last, samples = alpha[frames, np.arange(batch)], np.arange(batch)
        on_label = np.where(labels > 0, last[samples, 2 * labels - 1], -np.inf)
        return -np.logaddexp(last[samples, 2 * labels], on_label), np.stack([alpha[1:], beta]), 0

    def grad_log_probs(
        self,
        grad: Tensor,
        log_probs: Tensor,
        targets: Tensor,
        frames: Tensor,
        labels: Tensor,
        out: Tensor,
        paths: Tensor,
        repeats: Tensor,
        blank: int,
    ) -> Tensor:
        problem = log_probs, targets, frames, labels
        return CTC_LOSS_BACKWARD(grad.contiguous(), *problem, out, paths, repeats, blank=blank)


class CtcLossBackward(OnceDifferentiable):
    """A loss that is not finite has the gradient NaN, unless its own `grad` is zero."""

    loss = "ctc_loss"

    def infer(self, grad: Layout, log_probs: Layout, *saved: Layout, blank: int) -> Layout:
        return log_probs.like()

    def reference(
        self,
        grad: Array,
        log_probs: Array,
        targets: Array,
        frames: Array,
        labels: Array,
        losses: Array,
        paths: Array,
        repeats: Array,
        *,
        blank: int,
    ) -> Any:
        classes, emissions = _emissions(log_probs, targets, frames, labels, blank)
        shares = np.exp(paths[0] - emissions + paths[1] + losses[:, None])
        shares[emissions == -np.inf] = 0
        steps, batch, count = log_probs.shape
        places = np.arange(steps * batch).reshape(steps, batch, 1) * count + classes
        sums = np.bincount(places.ravel(), shares.ravel(), log_probs.size).reshape(log_probs.shape)
        sums[:, ~np.isfinite(losses)] = np.nan
        counted = (np.arange(steps)[:, None] < frames) & (grad != 0)
        return np.where(counted[..., None], -grad[:, None] * sums, 0)


CTC_LOSS, CTC_LOSS_BACKWARD = CtcLoss(), CtcLossBackward()


def _padded(targets: Tensor, given: Lengths, labels: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Concatenated targets as rows, and their lengths.

    A target longer than the input is impossible, so it is cut to the shortest such length.
    """
    longest = len(targets)  # all that a trace can know of lengths in a tensor
    if state.tracer is None or not isinstance(given, TensorBase):
        counts = np.ravel(given.tolist() if isinstance(given, TensorBase) else given)
        check_range(BAD_TARGET_LENGTH.format("ctc_loss"), counts[counts < 0], len(targets) + 1)
        if counts.sum() != len(targets):
            raise RuntimeError(
                f"ctc_loss: the target lengths add up to {counts.sum()}, but the concatenated "
                f"targets hold {len(targets)} labels. Padded targets must be (batch, longest)."
            )
        longest = int(counts.max(initial=0))
    places = arange(min(longest, steps + 1), device=targets.device)
    ends = labels.cumsum(0).unsqueeze(1)
    index = (ends - labels.unsqueeze(1) + places).where(places < labels.unsqueeze(1), 0)
    blamed = "ctc_loss: the target lengths reach label {index}, but the targets hold only {size}."
    rows = GATHER(targets.expand(len(labels), -1), index, dim=1, caller=blamed)
    return rows, labels.clamp_max(steps + 1)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """From `log_probs` (time, batch, classes), against targets (batch, longest) or concatenated.

    A target that does not fit its input has the loss inf, or 0 with `zero_infinity`. "mean" divides
    each loss by its target's length first.
    """
    op, blank = "ctc_loss", operator.index(blank)
    if log_probs.ndim not in (2, 3) or not log_probs.is_floating_point() or not log_probs.numel():
        raise RuntimeError(
            f"{op}: log_probs must be floating point, (time, batch, classes) and not empty, but is "
            f"{log_probs.dtype} of shape {tuple(log_probs.shape)}."
        )
    scores = autocast_up(log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1), on_cpu=True)
    steps, batch, classes = scores.shape
    if not 0 <= blank < classes:
        raise RuntimeError(f"{op}: blank must be one of the {classes} classes, not {blank}.")
    frames = as_lengths(op, "input_lengths", input_lengths, batch, scores)
    labels = as_lengths(op, "target_lengths", target_lengths, batch, scores)
    rows = as_integers(op, "targets", targets, scores)
    if rows.ndim == 1 and log_probs.ndim == 3:
        rows, labels = _padded(rows, target_lengths, labels, steps)
    elif rows.ndim == 1:
        rows = rows.unsqueeze(0)
    if rows.ndim != 2 or len(rows) != batch:
        raise RuntimeError(
            f"{op}: targets {tuple(targets.shape)} must be ({batch}, longest) or concatenated, for "
            f"log_probs {tuple(log_probs.shape)}, which is (time, batch, classes)."
        )
    losses = CTC_LOSS(scores, rows, frames, labels, blank=blank)
    if zero_infinity:
        losses = losses.masked_fill(losses == math.inf, 0)
    if reduction == "mean":
        losses = losses / labels.clamp_min(1)
    losses = losses if log_probs.ndim == 3 else losses[0]._as_own()
    return reduced(op, losses, reduction).to(scores.dtype)
