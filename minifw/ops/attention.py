"""Scaled dot-product attention. The weights are never saved: backward computes them again.

With P the softmax, M the scaled dropout mask and A the scores:

    grad_v = (P * M).mT @ grad           grad_A = P * (M * (grad @ v.mT) - rowsum(grad * out))
    grad_q = scale * grad_A @ k          grad_k = scale * grad_A.mT @ q

The ops take q, k, v and the mask as (batch, heads, rows, columns). `attend` brings them there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT, Signature
from minifw.core.layout import Layout, Shape, broadcast_shapes, remembered
from minifw.core.modes import autocast_down
from minifw.core.op import Op, View, describe, edges_of, find_plan
from minifw.core.state import state
from minifw.core.tape import Gradients
from minifw.core.tensor_base import allocate
from minifw.ops.checks import as_number
from minifw.ops.comparison import where
from minifw.ops.creation import arange
from minifw.ops.dropout import drop, dropout_draw, dropout_settings
from minifw.ops.elementwise import widen
from minifw.ops.joining import stack

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _by_position(like: Layout, size: int) -> Layout:
    """Heads stored side by side, so that merging them again is a view. The batch goes outside the
    positions, unless `like` has it inside.
    """
    batch_is_inside = like.shape[0] > 1 and like.strides[2] > like.strides[0] > 0
    order = (2, 0, 1, 3) if batch_is_inside else (0, 2, 1, 3)
    return Layout.dense(like.dtype, (*like.shape[:3], size), order)


def _for_each_query_head(x: Tensor, groups: int) -> Tensor:
    return widen(x) if groups == 1 else widen(x).repeat_interleave(groups, -3)


def _for_each_key_head(grad: Tensor, groups: int) -> Tensor:
    return grad if groups == 1 else grad.unflatten(-3, (grad.shape[-3] // groups, groups)).sum(-3)


def weights_of(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    spans: Tensor | None = None,
    *,
    causal: bool,
    scale: float,
    blind_is_nan: bool = False,
    **_: Any,
) -> Tensor:
    """The softmax of the masked scores. A blind row, with nothing to attend to, is all zero."""
    scores = (q * scale) @ k.mT
    if causal:
        future = q.new_ones(scores.shape[-2:], dtype=dtypes.bool).triu(1)
        scores = scores + where(future, -math.inf, 0.0)
    if spans is not None:
        keys, (first, end) = arange(k.shape[-2], device=k.device), spans[: q.shape[-2]].split(1, 1)
        scores = scores.masked_fill((keys < first) | (keys >= end), -math.inf)
    if mask is not None:
        scores = scores + (where(mask, 0.0, -math.inf) if mask.dtype is dtypes.bool else mask)
    if blind_is_nan or scores.numel() == 0:
        return scores.softmax(-1)
    blind = scores.detach().amax(-1, True) == -math.inf
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


class Unpack(View):
    """(batch, positions, 3, heads, size) as q, k and v."""

    def infer(self, qkv: Layout) -> Any:
        return [(qkv.permuted((0, 3, 1, 4)), part * qkv.strides[2]) for part in range(3)]

    def grad_qkv(self, grads: Sequence[Any]) -> Tensor:
        some = next(grad for grad in grads if grad is not None)
        whole: Tensor | None = some._base
        if whole is not None and whole.ndim == 5 and whole.shape[2] == 3:
            pairs = zip(grads, self.all_outputs(whole), strict=True)
            if all(x is not None and _place(x) == _place(part) for x, part in pairs):
                return whole  # attention's backward has written them there
        parts = [some.new_zeros(some.shape) if grad is None else grad for grad in grads]
        return stack([part.transpose(1, 2) for part in parts], 2)


def _place(x: Tensor) -> tuple[Any, ...]:
    return x._storage, x._offset, x._layout


class _AttentionKernel(Op):
    reads_any_strides = ("q", "k", "v")

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        return {**signature.settings, **dropout_settings(signature.settings["p"])}


class Attention(_AttentionKernel):
    outputs = ("out", "totals")
    statistics = ("totals",)  # of each row's exponentials; only kernels write and read them

    def infer(
        self, q: Layout, k: Layout, v: Layout, mask: Any, key: Any, call: Any, spans: Any, **_: Any
    ) -> Any:
        return _by_position(q, v.shape[3]), Layout.dense(dtypes.widened(q.dtype), (*q.shape[:3], 2))

    def definition(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        key: Any,
        call: Any,
        spans: Any,
        *,
        p: float,
        groups: int,
        **settings: Any,
    ) -> Tensor:
        weights = weights_of(widen(q), _for_each_query_head(k, groups), mask, spans, **settings)
        return drop(weights, key, call, p).to(dtypes.widened(v.dtype)) @ _for_each_query_head(
            v, groups
        )

    def gradients(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        key: Any,
        call: Any,
        spans: Any,
        out: Tensor,
        totals: Tensor,
        needs: Sequence[bool],
        p: float,
        causal: bool,
        scale: float,
        groups: int,
        blind_is_nan: bool,
        any_draws: bool,
        packing: Layout | None,
    ) -> Gradients:
        inputs = q, k, v, mask, key, call, spans
        settings: dict[str, Any] = {"p": p, "causal": causal, "scale": scale, "groups": groups}
        settings |= {"blind_is_nan": blind_is_nan, "any_draws": any_draws}
        if state.grad_enabled and p and self._has_own_mask(inputs, (out, totals), settings):
            raise NotImplementedError(
                "scaled_dot_product_attention: cuDNN drew this dropout mask and does not reveal "
                "it, so there is no second derivative. Use float32, or dropout_p=0."
            )
        if grad._layout != out._layout or grad._pointer % ALIGNMENT:
            grad = grad._copied_as(out._layout)
        targets = None
        if packing is not None and not state.grad_enabled:
            targets = [*UNPACK.all_outputs(allocate(q._storage.backend, packing))]
            targets += [mask.new_empty(mask.shape)] if needs[3] else []
        settings["mask_grad"] = needs[3]
        return ATTENTION_BACKWARD.apply((*inputs, out, totals, grad), settings, targets)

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
        return *(_by_position(x, x.shape[3]) for x in (q, k, v)), grad_mask

    def definition(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        key: Any,
        call: Any,
        spans: Any,
        out: Tensor,
        totals: Tensor,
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
        weights = weights_of(queries, keys, mask, spans, scale=scale, **settings).to(grad.dtype)
        kept = drop(weights, key, call, p)
        flow = kept * (grad @ values.mT)
        grad_scores = flow - weights * flow.sum(-1, True)
        return (
            (grad_scores @ keys) * scale,
            _for_each_key_head(grad_scores.mT @ queries, groups) * scale,
            _for_each_key_head(kept.mT @ grad, groups),
            grad_scores.sum_to_size(mask.shape) if mask_grad else None,
        )


ATTENTION, ATTENTION_BACKWARD, UNPACK = Attention(), AttentionBackward(), Unpack()


@remembered
def _suits_kernels(x: Layout, is_aligned: bool) -> bool:
    """Rows are contiguous and, if tensor cores could take them, start on 16-byte boundaries."""
    *outer, inner = x.strides
    if x.dtype not in dtypes.HALVES or x.shape[-1] * x.dtype.itemsize % ALIGNMENT:
        return inner == 1
    is_aligned &= not any(stride * x.dtype.itemsize % ALIGNMENT for stride in outer)
    return inner == 1 and is_aligned and not x.is_expanded


def _dense_copy(x: Tensor) -> Tensor:
    return x._copied_as(Layout.dense(x.dtype, x.shape))


def _in_four_dimensions(x: Tensor, leading: Shape, groups: int) -> Tensor:
    """`leading` is the output's shape before its rows. A lone dimension there counts as the batch,
    unless its heads are grouped.
    """
    shape = (1,) * (len(leading) + 2 - x.ndim) + x.shape
    if len(leading) < 2:
        shape = (1, *shape) if groups > 1 else (math.prod(shape[:-2]), 1, *shape[-2:])
    elif len(leading) > 2:
        if set(shape[:-3]) != {1}:
            x = x.expand(shape := (*leading[:-1], *shape[-3:]))
        shape = (math.prod(shape[:-3]), *shape[-3:])
    return x if x.shape == shape else x.reshape(shape)


@remembered
def _batch_of(op: str, shared: int, shapes: tuple[Shape, ...]) -> Shape:
    return broadcast_shapes(op, *(shape[:shared] for shape in shapes))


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
    spans: Tensor | None = None,
    packing: Layout | None = None,
) -> Tensor:
    """Attention on checked operands, with the dropout of the Philox `key` and `call`.

    The dropout mask is that of `dropout` on the contiguous weights, unless `any_draws` lets cuDNN
    draw its own. With `blind_is_nan`, a row with nothing to attend to is NaN, as under `softmax`.
    `spans` limit each query to its packed sequence. `packing` is the layout of one tensor that is
    to hold all three gradients.
    """
    shared, shapes = -2 if groups == 1 else -3, (q._layout.shape, k._layout.shape, v._layout.shape)
    batch = _batch_of("attention", shared, shapes)
    leading = (*batch, *shapes[0][shared:-2])

    def prepared(x: Tensor) -> Tensor:
        if len(leading) != 2 or x._layout.shape[:shared] != batch:
            x = x if x.shape[:shared] == batch else x.expand(*batch, *x.shape[shared:])
            x = _in_four_dimensions(x, leading, groups)
        return x if _suits_kernels(x._layout, x._pointer % ALIGNMENT == 0) else _dense_copy(x)

    if mask is not None:
        mask = _in_four_dimensions(mask, leading, groups)
        mask = _dense_copy(mask) if mask._pointer % ALIGNMENT else mask
    # Such a call may be a step of generation. One with dropout must draw the mask that it would
    # with a gradient, since checkpointing runs it both ways.
    is_taped = state.grad_enabled and edges_of((q, k, v, mask))
    is_one_off = state.tracer is None and not is_taped and not p
    out = ATTENTION(
        *map(prepared, (q, k, v)),
        *(mask, key, call, spans),
        p=p,
        causal=causal,
        scale=scale,
        groups=groups,
        blind_is_nan=blind_is_nan,
        any_draws=any_draws,
        is_one_off=is_one_off,
        packing=packing,
    )
    return out if len(leading) == 2 else out.contiguous().view(*leading, *out.shape[2:])._as_own()


def check_mask(op: str, name: str, mask: Tensor | None, scores: Shape) -> None:
    if mask is None:
        return
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    fits = mask.ndim <= len(scores) and all(own in (1, wanted) for own, wanted in sizes)
    if not fits or not (mask.dtype is dtypes.bool or mask.dtype.is_floating_point):
        raise RuntimeError(
            f"{op}: {name} ({tuple(mask.shape)}, {mask.dtype}) must be bool or floating point, and "
            f"broadcast to the scores' shape {scores}. A padding mask is (batch, 1, 1, keys)."
        )


@remembered
def _groups_and_scores(
    op: str, q: Layout, k: Layout, v: Layout, grouped: bool
) -> tuple[int, Shape]:
    """How many query heads share a key's head, and the shape of the scores."""
    facts = f"query {q.shape}, key {k.shape} and value {v.shape}"
    if not (q.dtype is k.dtype is v.dtype and q.dtype.is_floating_point):
        raise RuntimeError(f"{op}: expected one float dtype, not {q.dtype}, {k.dtype}, {v.dtype}.")
    rank = min(q.ndim, k.ndim, v.ndim)
    if rank < 2 + grouped or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise RuntimeError(f"{op}: {facts} do not fit (..., L, D), (..., S, D) and (..., S, Dv).")
    groups = 1
    if grouped and q.shape[-3] != k.shape[-3]:
        groups, left_over = divmod(q.shape[-3], max(k.shape[-3], 1))
        if left_over or 0 in (groups, k.shape[-3]) or k.shape[-3] != v.shape[-3]:
            raise RuntimeError(f"{op}: with {facts}, the key's heads do not divide the query's.")
    shared = -2 if groups == 1 else -3
    batch = _batch_of(op, shared, (q.shape, k.shape, v.shape))
    return groups, (*batch, *q.shape[shared:-1], k.shape[-2])


def checked_attention(
    op: str,
    operands: Sequence[Tensor],
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
    *,
    grouped: bool = False,
    mask_name: str = "attn_mask",
    **options: Any,
) -> Tensor:
    """What the public functions share: autocast, refusals, the default scale and the draw."""
    q, k, v = map(autocast_down, operands)
    groups, scores = _groups_and_scores(op, q._layout, k._layout, v._layout, bool(grouped))
    check_mask(op, mask_name, mask, scores)
    if scale is None:
        scale = 1 / math.sqrt(max(q._layout.shape[-1], 1))
    scale = as_number(op, "scale", scale, "To learn it, multiply the query by it, with scale=1.")
    key, call, p = dropout_draw(op, q, p, training=True)
    options |= {"causal": bool(causal), "scale": scale, "groups": groups, "any_draws": True}
    return attend(q, k, v, mask, key, call, p=p, **options)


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
    op, operands = "scaled_dot_product_attention", (query, key, value)
    return checked_attention(
        op, operands, attn_mask, dropout_p, is_causal, scale, grouped=enable_gqa
    )
