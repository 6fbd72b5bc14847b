"""A decoder-only transformer. Shapes are named B (batch), T (length) and C (width)."""

from __future__ import annotations

import math

from minifw import nn
from minifw._tensor import Tensor
from minifw.core.device import DeviceLike
from minifw.core.dtypes import dtype
from minifw.models._cache import KeyValueCache, LayerCache
from minifw.nn import functional as F
from minifw.ops.creation import arange


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, device: DeviceLike | None) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width, bias=False, device=device)
        self.out = nn.Linear(width, width, bias=False, device=device)

    def forward(self, x: Tensor, cache: LayerCache | None = None) -> Tensor:
        B, T, C = x.shape
        q, k, v = (
            part.view(B, T, self.heads, C // self.heads).transpose(1, 2)
            for part in self.qkv(x).split(C, dim=2)
        )
        if cache is None:
            dropout = self.dropout if self.training else 0.0
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        else:
            y = cache.attend(q, k, v)
        projected: Tensor = self.out(y.transpose(1, 2).contiguous().view(B, T, C))
        return projected


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, device: DeviceLike | None) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False, device=device)
        self.attention = Attention(width, heads, dropout, device)
        self.mlp_norm = nn.LayerNorm(width, bias=False, device=device)
        self.up = nn.Linear(width, 4 * width, bias=False, device=device)
        self.gelu = nn.GELU(approximate="tanh")
        self.down = nn.Linear(4 * width, width, bias=False, device=device)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cache: LayerCache | None = None) -> Tensor:
        normed = self.attention_norm(x)
        # A layer that a user has put in attention's place may take no cache.
        x = x + self.dropout(
            self.attention(normed) if cache is None else self.attention(normed, cache)
        )
        out: Tensor = x + self.dropout(self.down(self.gelu(self.up(self.mlp_norm(x)))))
        return out


class GPT(nn.Module):
    """Pre-norm blocks without biases, learned positions, and a head tied to the embedding.

    Maps token ids of shape (B, T) to the next token's logits, of shape (B, T, vocab_size).
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        context: int,
        layers: int,
        heads: int,
        width: int,
        dropout: float = 0.0,
        device: DeviceLike | None = None,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"GPT: a width of {width} cannot be split among {heads} heads.")
        self.context, self._heads = context, heads
        self.tokens = nn.Embedding(vocab_size, width, device=device)
        self.positions = nn.Embedding(context, width, device=device)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList([Block(width, heads, dropout, device) for _ in range(layers)])
        self.norm = nn.LayerNorm(width, bias=False, device=device)
        self.head = nn.Linear(width, vocab_size, bias=False, device=device)
        self.head.weight = self.tokens.weight

        for name, weight in self.named_parameters():
            if name.endswith(("out.weight", "down.weight")):
                # These add to the residual, whose variance should not grow with depth.
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers))
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        if ids.ndim != 2 or ids.size(1) > self.context:
            raise ValueError(
                f"GPT: expected ids of shape (batch, length) with a length of at most "
                f"{self.context}, but got {tuple(ids.shape)}."
            )
        x = self.dropout(self.tokens(ids) + self.positions(arange(ids.size(1), device=ids.device)))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits

    def _new_cache(self, batch: int, element: dtype) -> KeyValueCache:
        table = self.tokens.weight
        shape = batch, self._heads, self.context, table.size(1) // self._heads
        return KeyValueCache(len(self.blocks), shape, element, table.device)

    def _decode(self, ids: Tensor, cache: KeyValueCache) -> Tensor:
        """In eval mode, the logits after ids of shape (B, 1), which join those in the cache."""
        x = self.tokens(ids) + self.positions(cache.position)
        for block, layer_cache in zip(self.blocks, cache.layers, strict=True):
            x = block(x, layer_cache)
        cache.position.add_(1)
        logits: Tensor = self.head(self.norm(x))
        return logits
