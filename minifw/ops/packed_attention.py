"""Attention on heads that lie side by side: packed q, k and v, and packed sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.bad_indices import BAD_OFFSET, bad_index_message
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.modes import autocast_down
from minifw.core.op import Op
from minifw.ops.attention import UNPACK, checked_attention
from minifw.ops.checks import check_product_types
from minifw.ops.creation import as_tensor
from minifw.ops.linear import linear

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _sequence_of_each(offsets: Array, total: int, caller: str) -> Array:
    least = np.concatenate([[0], offsets[:-1]])
    misplaced = (offsets < least) | (offsets > total)
    misplaced[0] |= offsets[0] != 0
    misplaced[-1] |= offsets[-1] != total
    if misplaced.any():
        raise IndexError(bad_index_message(caller, offsets[misplaced][0], total))
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


class AttentionSpans(Op):
    """From packed sequences' offsets, the keys of each query and then the queries of each key.

    A span is a first position and the one past the last. Neither falls from one row to the next.
    """

    checks_indices = True

    def infer(
        self, of_queries: Layout, of_keys: Layout, *, queries: int, keys: int, **_: Any
    ) -> Layout:
        return Layout.dense(dtypes.int32, (queries + keys, 2))

    def reference(
        self,
        of_queries: Array,
        of_keys: Array,
        *,
        queries: int,
        keys: int,
        causal: bool,
        caller: str,
    ) -> Array:
        def spans(own: Array, other: Array, total: int) -> tuple[Array, Array, Array]:
            sequence = _sequence_of_each(own, total, caller)
            first = other[sequence]
            return first, first + np.arange(total) - own[sequence], other[sequence + 1]

        first, same_place, end = spans(of_queries, of_keys, queries)
        keys_seen = first, np.minimum(end, same_place + 1) if causal else end
        first, same_place, end = spans(of_keys, of_queries, keys)
        seen_by = np.minimum(end, same_place) if causal else first, end
        return np.concatenate([np.stack(keys_seen, 1), np.stack(seen_by, 1)])


ATTENTION_SPANS = AttentionSpans()


def _spans(op: str, q: Tensor, k: Tensor, of_queries: Any, of_keys: Any, causal: bool) -> Tensor:
    of_queries, of_keys = (
        None if x is None else as_tensor(x, device=q.device) for x in (of_queries, of_keys)
    )
    given = [x if x is None else (tuple(x.shape), x.dtype) for x in (of_queries, of_keys)]
    if (
        of_queries is None
        or not all(x.dtype in (dtypes.int32, dtypes.int64) for x in (of_queries, of_keys))
        or not (of_queries.ndim == 1 and of_queries.numel() and of_queries.shape == of_keys.shape)
    ):
        raise RuntimeError(
            f"{op}: cu_seqlens_q {given[0]} and cu_seqlens_k {given[1]} must be int32 or int64 "
            "vectors of one length: where each sequence starts, and then the total."
        )
    if q.shape[0] != 1 or k.shape[0] != 1:
        raise RuntimeError(
            f"{op}: with cu_seqlens, q {tuple(q.shape)} and k {tuple(k.shape)} must have a batch "
            "of 1. Join the sequences along dimension 1."
        )
    caller = BAD_OFFSET.format(op)
    return ATTENTION_SPANS(
        of_queries, of_keys, queries=q.shape[1], keys=k.shape[1], causal=causal, caller=caller
    )


def memory_efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    cu_seqlens_q: Tensor | Sequence[int] | None = None,
    cu_seqlens_k: Tensor | Sequence[int] | None = None,
    *,
    training: bool = True,
) -> Tensor:
    """Attention on (batch, positions, heads, size). k and v may have fewer heads than q.

    `cu_seqlens_q` holds the start of each sequence packed into a batch of one, and then the total.
    `cu_seqlens_k` defaults to it. A query then sees its own sequence only.
    """
    op, spans = "memory_efficient_attention", None
    if not q.ndim == k.ndim == v.ndim == 4:
        raise RuntimeError(
            f"{op}: q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} must each be "
            "(batch, positions, heads, size). Use unsqueeze(0) for a batch of one."
        )
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        of_keys = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
        spans, is_causal = _spans(op, q, k, cu_seqlens_q, of_keys, bool(is_causal)), False
    heads, p = [x.transpose(1, 2) for x in (q, k, v)], dropout_p * training
    options: dict[str, Any] = {"grouped": True, "mask_name": "attn_bias", "spans": spans}
    out = checked_attention(op, heads, attn_bias, p, is_causal, scale, **options)
    return out.transpose(1, 2)._as_own()


def packed_attention(
    op: str, qkv: Tensor, mask: Tensor | None, p: float, causal: bool, scale: float | None
) -> Tensor:
    """(batch, positions, 3, heads, size) to (batch, positions, heads, size)."""
    qkv = autocast_down(qkv)
    if qkv.stride(-1) != 1 or qkv._layout.like().strides[-1] != 1:
        qkv = qkv._copied_as(Layout.dense(qkv.dtype, qkv.shape))
    heads, packing = UNPACK.all_outputs(qkv), qkv._layout.like()
    out = checked_attention(op, heads, mask, p, causal, scale, packing=packing)
    return out.transpose(1, 2)._as_own()


def packed_self_attention(qkv: Tensor, scale: float | None = None) -> Tensor:
    """Attention on (batch, positions, 3, heads, size). Backward writes one packed gradient."""
    op = "packed_self_attention"
    if qkv.ndim != 5 or qkv.shape[2] != 3:
        raise RuntimeError(
            f"{op}: qkv {tuple(qkv.shape)} must be (batch, positions, 3, heads, size). "
            "Split a projection with .unflatten(-1, (3, heads, -1))."
        )
    return packed_attention(op, qkv, None, 0.0, False, scale)


def projected_heads(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, heads: int) -> Tensor:
    """(..., width) to (..., 3, heads, size)."""
    check_product_types(op, x, qkv_weight=weight, qkv_bias=bias)
    if x.ndim != 3 or weight.shape != (3 * x.shape[2], x.shape[2]):
        raise RuntimeError(
            f"{op}: x {tuple(x.shape)} must be (batch, positions, E), and qkv_weight "
            f"{tuple(weight.shape)} must be (3 * E, E): the rows of q, then k, then v."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"{op}: qkv_bias {tuple(bias.shape)} must be ({weight.shape[0]},).")
    if heads <= 0 or x.shape[2] % heads:
        raise RuntimeError(f"{op}: num_heads={heads} must divide the width of x {tuple(x.shape)}.")
    return linear(x, weight, bias).unflatten(2, (3, heads, x.shape[2] // heads))


def multihead_matmul(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    num_heads: int,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Project x (batch, positions, E) to q, k and v, attend, and merge the heads again."""
    qkv = projected_heads("multihead_matmul", x, qkv_weight, qkv_bias, num_heads)
    out = packed_attention("multihead_matmul", qkv, attn_mask, 0.0, False, scale)
    return out.flatten(2)._as_own()
