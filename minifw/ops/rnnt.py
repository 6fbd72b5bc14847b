"""The RNN transducer's loss.

A path starts at cell (0, 0) of a grid of frames t and labels u. The blank moves it to (t + 1, u),
and the next label to (t, u + 1). It ends with a blank from the last cell. alpha is the log
probability of reaching a cell, and beta that of ending from it. A move's share of all paths is

    exp(alpha[from] + log_prob[move] + beta[to] + loss)

and a cell's logits get softmax times its two shares, less each share at the move's own class.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.modes import is_autocast_enabled
from minifw.core.op import Op
from minifw.ops.checks import as_number
from minifw.ops.ctc import OnceDifferentiable, checked_labels
from minifw.ops.lengths import Lengths, as_integers, as_lengths
from minifw.ops.losses import reduced

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _grid(
    logits: Array, targets: Array, frames: Array, labels: Array, blank: int
) -> tuple[tuple[Array, ...], Array, Array]:
    """The index of each cell's next label in `logits`, the cells in use, and the last ones."""
    batch, steps, places, classes = logits.shape
    rows = checked_labels("rnnt_loss", targets, frames, labels, steps, classes, blank)
    b, t, u = np.ogrid[:batch, :steps, :places]
    following = np.pad(rows, [(0, 0), (0, 1)], constant_values=blank)[b, u]
    inside = (t < frames[b]) & (u <= labels[b])
    return (b, t, u, following), inside, (t == frames[b] - 1) & (u == labels[b])


class RnntLoss(Op):
    """Each sample's loss. `frames` and `labels` are the lengths of its input and its target."""

    checks_indices = True
    outputs = ("out", "cells", "paths")
    # A cell's maximum, the log of its sum below that, and its moves' log probabilities; alpha, beta
    statistics = ("cells", "paths")
    reads_any_float = ("logits",)

    def infer(
        self, logits: Layout, targets: Layout, frames: Layout, labels: Layout, **settings: Any
    ) -> Any:
        grid = logits.shape[:3]
        shapes = grid[:1], (*grid, 4), (2, *grid)
        return [Layout.dense(dtypes.widened(logits.dtype), shape) for shape in shapes]

    def reference(
        self, logits: Array, targets: Array, frames: Array, labels: Array, *, blank: int, **_: Any
    ) -> Any:
        on_label, inside, is_last = _grid(logits, targets, frames, labels, blank)
        peak = logits.max(-1)
        log_total = np.log(np.exp(logits - peak[..., None]).sum(-1))
        stay, move = (
            np.where(inside, picked - peak - log_total, -np.inf)
            for picked in (logits[..., blank], logits[on_label])
        )
        batch, steps, places = inside.shape
        alpha, beta = np.full((2, batch, steps + 1, places + 1), -np.inf)  # index -1 is a border
        alpha[:, 0, 0] = 0
        t, u = np.indices((steps, places))
        diagonals = [(t[t + u == d], u[t + u == d]) for d in range(steps + places - 1)]
        for t, u in diagonals[1:]:
            waited = alpha[:, t - 1, u] + stay[:, t - 1, u]
            alpha[:, t, u] = np.logaddexp(waited, alpha[:, t, u - 1] + move[:, t, u - 1])
        for t, u in diagonals[::-1]:
            waiting = np.where(is_last[:, t, u], 0, beta[:, t + 1, u]) + stay[:, t, u]
            beta[:, t, u] = np.logaddexp(waiting, beta[:, t, u + 1] + move[:, t, u])
        cells = np.stack([peak, log_total, stay, move], -1)
        return -beta[:, 0, 0], cells, np.stack([alpha, beta])[..., :-1, :-1]

    def grad_logits(
        self,
        grad: Tensor,
        logits: Tensor,
        targets: Tensor,
        frames: Tensor,
        labels: Tensor,
        cells: Tensor,
        paths: Tensor,
        blank: int,
        fastemit: float,
    ) -> Tensor:
        operands = grad.contiguous(), logits, targets, frames, labels, cells, paths
        return RNNT_LOSS_BACKWARD(*operands, blank=blank, fastemit=fastemit)


class RnntLossBackward(OnceDifferentiable):
    loss = "rnnt_loss"
    reads_any_float = ("logits",)
    writes_any_float = ("out",)
    may_overwrite = "logits"  # they are a step's largest tensor

    def infer(
        self,
        grad: Layout,
        logits: Layout,
        targets: Layout,
        frames: Layout,
        labels: Layout,
        cells: Layout,
        paths: Layout,
        **settings: Any,
    ) -> Layout:
        return Layout.dense(logits.dtype, logits.shape)

    def reference(
        self,
        grad: Array,
        logits: Array,
        targets: Array,
        frames: Array,
        labels: Array,
        cells: Array,
        paths: Array,
        *,
        blank: int,
        fastemit: float,
    ) -> Any:
        on_label, inside, is_last = _grid(logits, targets, frames, labels, blank)
        peak, log_total, stay, move = np.moveaxis(cells, -1, 0)
        before = paths[0] - paths[1, :, :1, :1]
        beta = np.pad(paths[1], [(0, 0), (0, 1), (0, 1)], constant_values=-np.inf)
        staying = np.exp(before + stay + np.where(is_last, 0, beta[:, 1:, :-1]))
        moving = np.exp(before + move + beta[:, :-1, 1:]) * (1 + fastemit)
        chances = np.exp(logits - peak[..., None] - log_total[..., None])
        result = chances * (staying + moving)[..., None]
        result[..., blank] -= staying
        result[on_label] -= moving
        return np.where(inside[..., None], result * grad[:, None, None, None], 0)


RNNT_LOSS, RNNT_LOSS_BACKWARD = RnntLoss(), RnntLossBackward()


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """From `logits` (batch, time, longest + 1, classes), against targets (batch, longest).

    "mean" is over the batch. FastEmit scales the labels' gradients by 1 + `fastemit_lambda`, and
    leaves the loss alone.
    """
    op, blank = "rnnt_loss", operator.index(blank)
    if logits.ndim != 4 or not logits.is_floating_point() or not logits.numel():
        raise RuntimeError(
            f"{op}: logits must be floating point, (batch, time, longest + 1, classes) and not "
            f"empty, but are {logits.dtype} of shape {tuple(logits.shape)}."
        )
    batch, _, places, classes = logits.shape
    rows = as_integers(op, "targets", targets, logits)
    if rows.shape != (batch, places - 1):
        raise RuntimeError(
            f"{op}: logits {tuple(logits.shape)} call for targets of shape {(batch, places - 1)}, "
            f"not {tuple(rows.shape)}. Dimension 2 has a place before the first label too."
        )
    if not -classes <= blank < classes:
        raise RuntimeError(f"{op}: blank must be one of the {classes} classes, not {blank}.")
    if not fastemit_lambda >= 0:
        raise ValueError(f"{op}: fastemit_lambda must be at least 0, not {fastemit_lambda}.")
    frames = as_lengths(op, "logit_lengths", logit_lengths, batch, logits)
    labels = as_lengths(op, "target_lengths", target_lengths, batch, logits)
    settings: dict[str, Any] = {
        "blank": blank % classes,
        "fastemit": as_number(op, "fastemit_lambda", fastemit_lambda),
    }
    loss = reduced(op, RNNT_LOSS(logits.contiguous(), rows, frames, labels, **settings), reduction)
    # Autocast gets its float32 loss without a float32 copy of the logits.
    return loss if is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)
