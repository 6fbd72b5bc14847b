"""A transformer's encoder and decoder layers.

A block runs on the fused ops while its parts are the stock ones. Once a part is replaced or a
method overridden, that block calls its parts one by one, with the same result and the same draws.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.nn import functional as F
from minifw.nn.modules.activation import GELU, ReLU, SiLU
from minifw.nn.modules.attention import MultiheadAttention
from minifw.nn.modules.dropout import Dropout
from minifw.nn.modules.linear import Linear
from minifw.nn.modules.module import Module
from minifw.nn.modules.normalization import LayerNorm
from minifw.ops.dropout import bias_act_dropout
from minifw.ops.transformer import RowNorm, residual_block

Branch = Callable[[Tensor], Tensor]


def _is_stock(module: Any, kind: type[Module]) -> bool:
    return type(module) is kind and "forward" not in vars(module)


def _rate(dropout: Dropout) -> float:
    return dropout.p * dropout.training


def _fusable_name(activation: Any) -> str | None:
    if _is_stock(activation, GELU):
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(activation.approximate)
    for function, kind in ((F.relu, ReLU), (F.gelu, GELU), (F.silu, SiLU)):
        if activation is function or _is_stock(activation, kind):
            return function.__name__
    return None


class _Layer(Module):
    """Each block has a norm and a dropout, numbered from 1. The feed-forward block is the last."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Branch = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str):
            if activation not in ("relu", "gelu"):
                raise RuntimeError(
                    f"{type(self).__name__}: activation must be 'relu', 'gelu' or a callable, "
                    f"not {activation!r}."
                )
            activation = getattr(F, activation)
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            layer = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **options)
            self.add_module(name, layer)
        self.linear1 = Linear(d_model, dim_feedforward, **options)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **options)
        blocks = range(1, len(self._attentions) + 2)
        for number in blocks:
            self.add_module(f"norm{number}", LayerNorm(d_model, layer_norm_eps, **options))
        for number in blocks:
            self.add_module(f"dropout{number}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation: Any = activation

    # PyTorch's names for the branches, which subclasses call and override.

    def _sa_block(
        self, x: Tensor, attn_mask: Any, key_padding_mask: Any, is_causal: bool = False
    ) -> Tensor:
        options = {"attn_mask": attn_mask, "key_padding_mask": key_padding_mask}
        attended = self.self_attn(x, x, x, **options, is_causal=is_causal, need_weights=False)[0]
        result: Tensor = self.dropout1(attended)
        return result

    def _ff_block(self, x: Tensor) -> Tensor:
        hidden = self.dropout(self.activation(self.linear1(x)))
        result: Tensor = getattr(self, f"dropout{len(self._attentions) + 1}")(self.linear2(hidden))
        return result

    def _keeps(self, method: str, owner: type[Module]) -> bool:
        return getattr(getattr(self, method), "__func__", None) is getattr(owner, method)

    def _fuses(self, x: Tensor, number: int, last: Any) -> bool:
        """Whether a block's end is stock: its `last` linear layer, its dropout and its norm."""
        norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
        is_stock = all(map(_is_stock, (last, dropout, norm), (Linear, Dropout, LayerNorm)))
        return is_stock and norm.normalized_shape == x.shape[-1:]

    def _fused(self, x: Tensor, number: int, start: Branch, last: Linear) -> Tensor:
        """A block whose branch is `start` and then `last`."""
        norm, p = getattr(self, f"norm{number}"), _rate(getattr(self, f"dropout{number}"))
        row_norm = RowNorm(norm.weight, norm.bias, norm.eps)
        return residual_block(
            x, start, last.weight, last.bias, row_norm, p=p, norm_first=self.norm_first
        )

    def _part_by_part(self, x: Tensor, number: int, branch: Branch) -> Tensor:
        norm: Branch = getattr(self, f"norm{number}")
        return x + branch(norm(x)) if self.norm_first else norm(x + branch(x))

    def _attend_to_self(self, x: Tensor, mask: Any, padding: Any, causal: bool) -> Tensor:
        layer = self.self_attn
        is_stock = _is_stock(layer, MultiheadAttention) and self._keeps("_sa_block", _Layer)
        if is_stock and self._fuses(x, 1, layer.out_proj):
            return self._fused(
                x, 1, lambda u: layer._attend(u, u, u, mask, padding, causal)[0], layer.out_proj
            )
        return self._part_by_part(
            x, 1, lambda u: self._sa_block(u, mask, padding, is_causal=causal)
        )

    def _feed_forward(self, x: Tensor) -> Tensor:
        number, act = len(self._attentions) + 1, _fusable_name(self.activation)

        def hidden(u: Tensor) -> Tensor:
            product = F.linear(u, self.linear1.weight)
            return bias_act_dropout(product, self.linear1.bias, act, _rate(self.dropout))

        if (
            act is not None
            and self._keeps("_ff_block", _Layer)
            and all(map(_is_stock, (self.linear1, self.dropout), (Linear, Dropout)))
            and self._fuses(x, number, self.linear2)
        ):
            return self._fused(x, number, hidden, self.linear2)
        return self._part_by_part(x, number, self._ff_block)


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a feed-forward block. In a bool mask, True hides a key."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        return self._feed_forward(
            self._attend_to_self(src, src_mask, src_key_padding_mask, is_causal)
        )


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to `memory`, then a feed-forward block."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._attend_to_self(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        sight = memory_mask, memory_key_padding_mask, memory_is_causal
        return self._feed_forward(self._attend_to_memory(x, memory, *sight))

    def _attend_to_memory(self, x: Tensor, memory: Tensor, *sight: Any) -> Tensor:
        layer, is_kept = self.multihead_attn, self._keeps("_mha_block", TransformerDecoderLayer)
        if is_kept and _is_stock(layer, MultiheadAttention) and self._fuses(x, 2, layer.out_proj):
            return self._fused(
                x, 2, lambda u: layer._attend(u, memory, memory, *sight)[0], layer.out_proj
            )
        return self._part_by_part(x, 2, lambda u: self._mha_block(u, memory, *sight))

    def _mha_block(
        self, x: Tensor, mem: Tensor, attn_mask: Any, key_padding_mask: Any, is_causal: bool = False
    ) -> Tensor:
        options = {"attn_mask": attn_mask, "key_padding_mask": key_padding_mask}
        attended = self.multihead_attn(
            x, mem, mem, **options, is_causal=is_causal, need_weights=False
        )
        result: Tensor = self.dropout2(attended[0])
        return result
