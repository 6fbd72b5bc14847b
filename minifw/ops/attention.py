"""Scaled dot-product attention. The weights are never saved: backward computes them again.

With P the softmax, M the scaled dropout mask and A the scores:

    grad_v = (P * M).mT @ grad           grad_A = P * (M * (grad @ v.mT) - rowsum(grad * out))
    grad_q = scale * grad_A @ k          grad_k = scale * grad_A.mT @ q
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT, Signature
from minifw.core.layout import Layout, Shape, broadcast_shapes
from minifw.core.modes import autocast_down
from minifw.core.op import Op, describe, find_plan
from minifw.core.state import state
from minifw.core.tape import Gradients
from minifw.ops.comparison import where
from minifw.ops.dropout import drop, dropout_draw, dropout_settings
from minifw.ops.elementwise import widen

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _by_position(element: dtypes.dtype, shape: Shape) -> Layout:
    """(B, H, T, D) stored as (B, T, H, D), so that merging the heads again is a view."""
    return Layout.dense(element, shape, (0, 2, 1, 3) if len(shape) == 4 else None)


def _for_each_query_head(x: Tensor, groups: int) -> Tensor:
    return widen(x) if groups == 1 else widen(x).repeat_interleave(groups, -3)


def _for_each_key_head(grad: Tensor, groups: int) -> Tensor:
    return grad if groups == 1 else grad.unflatten(-3, (grad.shape[-3] // groups, groups)).sum(-3)


def weights_of(
    q: Tensor, k: Tensor, mask: Any, *, causal: bool, scale: float, blind_is_nan: bool, **_: Any
) -> Tensor:
    """The softmax of the masked scores. A blind row, with nothing to attend to, is all zero."""
    scores = (q * scale) @ k.mT
    if causal:
        future = q.new_ones(scores.shape[-2:], dtype=dtypes.bool).triu(1)
        scores = scores + where(future, -math.inf, 0.0)
    if mask is not None:
        scores = scores + (where(mask, 0.0, -math.inf) if mask.dtype is dtypes.bool else mask)
    if blind_is_nan or scores.numel() == 0:
        return scores.softmax(-1)
    blind = scores.detach().amax(-1, True) == -math.inf
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


class _AttentionKernel(Op):
    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        return {**signature.settings, **dropout_settings(signature.settings["p"])}


class Attention(_AttentionKernel):
    outputs = ("out", "log_total")
    statistics = ("log_total",)  # each row's logsumexp, which only kernels write and read

    def infer(
        self, q: Layout, k: Layout, v: Layout, mask: Any, key: Any, call: Any, **settings: Any
    ) -> Any:
        rows = q.shape[:-1]
        return _by_position(q.dtype, (*rows, v.shape[-1])), Layout.dense(dtypes.float32, rows)

    def definition(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        key: Any,
        call: Any,
        *,
        p: float,
        groups: int,
        **settings: Any,
    ) -> Tensor:
        weights = weights_of(widen(q), _for_each_query_head(k, groups), mask, **settings)
        return drop(weights, key, call, p) @ _for_each_query_head(v, groups)

    def gradients(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        key: Any,
        call: Any,
        out: Tensor,
        log_total: Tensor,
        needs: Sequence[bool],
        p: float,
        causal: bool,
        scale: float,
        groups: int,
        blind_is_nan: bool,
        any_draws: bool,
    ) -> Gradients:
        inputs = q, k, v, mask, key, call
        settings = {"p": p, "causal": causal, "scale": scale, "groups": groups}
        settings |= {"blind_is_nan": blind_is_nan, "any_draws": any_draws}
        if state.grad_enabled and p and self._has_own_mask(inputs, (out, log_total), settings):
            raise NotImplementedError(
                "scaled_dot_product_attention: cuDNN drew this dropout mask and does not reveal "
                "it, so there is no second derivative. Use float32, or dropout_p=0."
            )
        if grad._layout != out._layout or not _is_aligned(grad):
            grad = grad._copied_as(out._layout)
        return ATTENTION_BACKWARD.all_outputs(
            *inputs, out, log_total, grad, mask_grad=needs[3], **settings
        )

    def _has_own_mask(self, inputs: Any, outputs: Any, settings: Mapping[str, Any]) -> bool:
        layouts = tuple(map(describe, inputs)), tuple(map(describe, outputs))
        plan = find_plan(self, inputs[0]._storage.backend, *layouts, tuple(settings.items()), True)
        return plan is not None and plan.draws_own_mask


class AttentionBackward(_AttentionKernel):
    outputs = ("grad_q", "grad_k", "grad_v", "grad_mask")
    writes_any_strides = outputs[:3]

    def infer(
        self, q: Layout, k: Layout, v: Layout, mask: Any, *saved: Any, mask_grad: bool, **_: Any
    ) -> Any:
        grad_mask = Layout.dense(mask.dtype, mask.shape) if mask_grad else None
        return *(_by_position(x.dtype, x.shape) for x in (q, k, v)), grad_mask

    def definition(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        key: Any,
        call: Any,
        out: Tensor,
        log_total: Tensor,
        grad: Tensor,
        *,
        mask_grad: bool,
        p: float,
        scale: float,
        groups: int,
        **settings: Any,
    ) -> Gradients:
        queries, grad = widen(q), widen(grad)
        keys, values = _for_each_query_head(k, groups), _for_each_query_head(v, groups)
        weights = weights_of(queries, keys, mask, scale=scale, **settings)
        kept = drop(weights, key, call, p)
        flow = kept * (grad @ values.mT)
        grad_scores = flow - weights * flow.sum(-1, True)
        return (
            (grad_scores @ keys) * scale,
            _for_each_key_head(grad_scores.mT @ queries, groups) * scale,
            _for_each_key_head(kept.mT @ grad, groups),
            grad_scores.sum_to_size(mask.shape) if mask_grad else None,
        )


ATTENTION, ATTENTION_BACKWARD = Attention(), AttentionBackward()


def _is_aligned(x: Tensor) -> bool:
    """Whether every row starts on a 16-byte boundary, as tensor-core kernels need."""
    *outer, inner = x._layout.strides
    starts = [x._pointer, *(stride * x.dtype.itemsize for stride in outer)]
    return inner == 1 and not x._layout.is_expanded and not any(s % ALIGNMENT for s in starts)


def _prepared(x: Tensor, batch: Shape) -> Tensor:
    x = x if x.shape[:-2] == batch else x.expand(*batch, -1, -1)
    # Forward and backward must take the same path, whatever addresses they meet.
    needs_copy = x.dtype in dtypes.HALVES and not _is_aligned(x)
    return x._copied_as(Layout.dense(x.dtype, x.shape)) if needs_copy else x


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor | None,
    call: Any,
    *,
    p: float,
    causal: bool,
    scale: float,
    groups: int = 1,
    blind_is_nan: bool = False,
    any_draws: bool = False,
) -> Tensor:
    """Attention on checked operands, with the dropout of the Philox `key` and `call`.

    The dropout mask is that of `dropout` on the contiguous weights, unless `any_draws` lets cuDNN
    draw its own. With `blind_is_nan`, a row with nothing to attend to is NaN, as under `softmax`.
    """
    shared = -2 if groups == 1 else -3
    batch = broadcast_shapes("attention", *(x.shape[:shared] for x in (q, k, v)))
    q, k, v = (_prepared(x, (*batch, *x.shape[shared:-2])) for x in (q, k, v))
    settings = {"p": p, "causal": causal, "scale": scale, "groups": groups}
    return ATTENTION(
        q, k, v, mask, key, call, **settings, blind_is_nan=blind_is_nan, any_draws=any_draws
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """dropout(softmax(scale * query @ key.mT + mask)) @ value. In a bool mask, True attends."""
    op = "scaled_dot_product_attention"
    q, k, v, mask = autocast_down(query), autocast_down(key), autocast_down(value), attn_mask
    facts = f"query {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)}"
    if not (q.dtype is k.dtype is v.dtype and q.dtype.is_floating_point):
        raise RuntimeError(f"{op}: expected one float dtype, not {q.dtype}, {k.dtype}, {v.dtype}.")
    rank = min(q.ndim, k.ndim, v.ndim)
    if rank < 2 + enable_gqa or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise RuntimeError(f"{op}: {facts} do not fit (..., L, D), (..., S, D) and (..., S, Dv).")
    groups = 1
    if enable_gqa and q.shape[-3] != k.shape[-3]:
        groups, left_over = divmod(q.shape[-3], k.shape[-3])
        if left_over or k.shape[-3] != v.shape[-3]:
            raise RuntimeError(f"{op}: with {facts}, the key's heads do not divide the query's.")
    shared = -2 if groups == 1 else -3
    batch = broadcast_shapes(op, *(x.shape[:shared] for x in (q, k, v)))
    if mask is not None:
        scores = (*batch, *q.shape[shared:-1], k.shape[-2])
        if (
            mask.dtype.category == dtypes.INTEGER
            or broadcast_shapes(op, mask.shape, scores) != scores
        ):
            raise RuntimeError(
                f"{op}: attn_mask ({tuple(mask.shape)}, {mask.dtype}) must be bool or floating "
                f"point, and broadcast to the scores' shape {scores}."
            )
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else float(scale)
    philox_key, call, p = dropout_draw(op, q, dropout_p, training=True)
    return attend(
        q,
        k,
        v,
        mask,
        philox_key,
        call,
        p=p,
        causal=bool(is_causal),
        scale=scale,
        groups=groups,
        any_draws=True,
    )
