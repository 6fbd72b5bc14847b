"""Multi-head attention as a layer."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.nn import functional as F
from minifw.nn import init
from minifw.nn.modules.linear import Linear
from minifw.nn.modules.module import Module
from minifw.nn.parameter import Parameter
from minifw.ops.attention import checked_attention, weights_of
from minifw.ops.comparison import where
from minifw.ops.creation import empty
from minifw.ops.joining import cat
from minifw.ops.packed_attention import packed_attention

NAME = "MultiheadAttention"


def _check_mask(name: str, mask: Tensor, *shapes: Sequence[int]) -> None:
    if mask.shape not in shapes or not (mask.dtype is dtypes.bool or mask.is_floating_point()):
        raise RuntimeError(
            f"{NAME}: {name} ({tuple(mask.shape)}, {mask.dtype}) must be bool or floating point, "
            f"and of shape {' or '.join(map(str, shapes))}. Is batch_first set as you meant?"
        )


def _merged(masks: Sequence[Tensor]) -> Tensor | None:
    """One mask for the attention op, where True attends. In the layer's masks, True hides."""
    if not masks:
        return None
    if all(mask.dtype is dtypes.bool for mask in masks):
        hidden: Tensor = functools.reduce(operator.or_, masks)
        return ~hidden
    terms = [where(mask, -math.inf, 0.0) if mask.dtype is dtypes.bool else mask for mask in masks]
    return functools.reduce(operator.add, terms)


class MultiheadAttention(Module):
    """Inputs are (positions, batch, features), or with `batch_first` (batch, positions, features).

    Pass `need_weights=False` unless you use them: only then does the tiled kernel run.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads:
            raise ValueError(
                f"{NAME}: embed_dim={embed_dim} must be a positive multiple of "
                f"num_heads={num_heads}."
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.dropout, self.batch_first, self.add_zero_attn = dropout, batch_first, add_zero_attn
        is_packed = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        for name, is_wanted, shape in (
            ("in_proj_weight", is_packed, (3 * embed_dim, embed_dim)),
            ("q_proj_weight", not is_packed, (embed_dim, embed_dim)),
            ("k_proj_weight", not is_packed, (embed_dim, self.kdim)),
            ("v_proj_weight", not is_packed, (embed_dim, self.vdim)),
            ("in_proj_bias", bias, (3 * embed_dim,)),
            ("bias_k", add_bias_kv, (1, 1, embed_dim)),
            ("bias_v", add_bias_kv, (1, 1, embed_dim)),
        ):
            value = Parameter(empty(shape, device=device, dtype=dtype)) if is_wanted else None
            self.register_parameter(name, value)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if name.endswith("_proj_weight"):
                init.xavier_uniform_(parameter)
            elif name in ("bias_k", "bias_v"):
                init.xavier_normal_(parameter)
        if self.in_proj_bias is not None:
            init.zeros_(self.in_proj_bias)
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the weights. In a bool mask, True hides a key."""
        masks = attn_mask, key_padding_mask
        mixed, weights = self._attend(query, key, value, *masks, is_causal, need_weights)
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        return self.out_proj(mixed), weights

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        padding: Tensor | None,
        causal: bool,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The merged heads before the output projection, and each head's weights."""
        self._check_inputs(query, key, value)
        is_batched, p = query.ndim == 3, self.dropout * self.training
        swaps = is_batched and not self.batch_first

        def by_batch(x: Tensor) -> Tensor:
            return x.transpose(0, 1) if swaps else x if is_batched else x.unsqueeze(0)

        (batch, queries), keys = by_batch(query).shape[:2], by_batch(key).shape[1]
        masks = self._masks(attn_mask, padding, (batch,) * is_batched, queries, keys)
        heads, weights = (self.num_heads, self.head_dim), None
        adds_keys = self.bias_k is not None or self.add_zero_attn
        if query is key is value and self._qkv_same_embed_dim and not (need_weights or adds_keys):
            qkv = by_batch(F.linear(query, self.in_proj_weight, self.in_proj_bias))
            qkv = qkv.unflatten(2, (3, *heads))
            mixed = packed_attention(NAME, qkv, _merged(masks), p, causal, None)
        else:
            q, k, v = map(by_batch, self._projected(query, key, value))
            if adds_keys:
                if causal:  # every query sees the added keys
                    masks.append(q.new_ones((queries, keys), dtype=dtypes.bool).triu(1))
                k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
                masks = [cat([x, x.new_zeros(*x.shape[:-1], k.shape[1] - keys)], -1) for x in masks]
            q, k, v = (x.unflatten(2, heads).transpose(1, 2) for x in (q, k, v))
            mask, causal = _merged(masks), causal and not adds_keys
            if need_weights:
                weights = weights_of(q, k, mask, causal=causal, scale=self.head_dim**-0.5)
                weights = F.dropout(weights.to(query.dtype), p)
                mixed = (weights @ v).transpose(1, 2)
            else:
                mixed = checked_attention(NAME, (q, k, v), mask, p, causal, None).transpose(1, 2)
        if not is_batched:
            return mixed.squeeze(0).flatten(1), None if weights is None else weights.squeeze(0)
        return by_batch(mixed).flatten(2), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        widths, batch = (self.embed_dim, self.kdim, self.vdim), 0 if self.batch_first else 1
        if not (
            query.ndim == key.ndim == value.ndim in (2, 3)
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == widths
            and key.shape[:-1] == value.shape[:-1]
            and (query.ndim == 2 or query.shape[batch] == key.shape[batch])
        ):
            order = "batch, positions" if self.batch_first else "positions, batch"
            raise RuntimeError(
                f"{NAME}: query {tuple(query.shape)}, key {tuple(key.shape)} and value "
                f"{tuple(value.shape)} must be ({order}, features) with {widths} features, one "
                "batch size, and as many values as keys. Is batch_first set as you meant?"
            )

    def _masks(
        self, attn_mask: Any, padding: Any, batch: Sequence[int], queries: int, keys: int
    ) -> list[Tensor]:
        """Those that were given, shaped to broadcast to (batch, heads, queries, keys)."""
        masks, count = [], math.prod(batch)
        if attn_mask is not None:
            shapes = (queries, keys), (count * self.num_heads, queries, keys)
            _check_mask("attn_mask", attn_mask, *shapes)
            is_shared = attn_mask.ndim == 2
            masks.append(
                attn_mask if is_shared else attn_mask.unflatten(0, (count, self.num_heads))
            )
        if padding is not None:
            _check_mask("key_padding_mask", padding, (*batch, keys))
            masks.append(padding[..., None, None, :])
        return masks

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        if self._qkv_same_embed_dim:
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return list(map(F.linear, (query, key, value), weights, biases))

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values (batch, positions, features), then the learned one, then zeros."""
        row = x.shape[0], 1, x.shape[2]
        extra = [] if learned is None else [learned.to(x.dtype).expand(row)]
        return cat([x, *extra, *([x.new_zeros(row)] if self.add_zero_attn else [])], 1)
