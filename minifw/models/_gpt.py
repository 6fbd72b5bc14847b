"""A transformer with learned positions. Shapes are named B (batch), T (length) and C (width)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from minifw import nn
from minifw._tensor import Tensor
from minifw.core.device import DeviceLike
from minifw.models._cache import LayerCache, attend
from minifw.models._decoder import Decoder


class Design(NamedTuple):
    vocab_size: int
    context: int
    layers: int
    heads: int
    width: int
    hidden: int
    embedding_dropout: float
    attention_dropout: float
    residual_dropout: float
    bias: bool = False
    tied: bool = True
    eps: float = 1e-5
    std: float = 0.02
    activation: Callable[[], nn.Module] = partial(nn.GELU, approximate="tanh")

    def norm(self, device: DeviceLike | None) -> nn.LayerNorm:
        return nn.LayerNorm(self.width, self.eps, bias=self.bias, device=device)


class Attention(nn.Module):
    def __init__(self, design: Design, device: DeviceLike | None) -> None:
        super().__init__()
        self.heads, self.dropout = design.heads, design.attention_dropout
        self.qkv = nn.Linear(design.width, 3 * design.width, design.bias, device=device)
        self.out = nn.Linear(design.width, design.width, design.bias, device=device)

    def forward(self, x: Tensor, cache: LayerCache | None = None) -> Tensor:
        B, T, C = x.shape
        q, k, v = (
            part.view(B, T, self.heads, C // self.heads).transpose(1, 2)
            for part in self.qkv(x).split(C, dim=2)
        )
        y = attend(q, k, v, cache, self.dropout if self.training else 0.0)
        projected: Tensor = self.out(y.transpose(1, 2).contiguous().view(B, T, C))
        return projected


class Block(nn.Module):
    def __init__(self, design: Design, device: DeviceLike | None) -> None:
        super().__init__()
        self.attention_norm = design.norm(device)
        self.attention = Attention(design, device)
        self.mlp_norm = design.norm(device)
        self.up = nn.Linear(design.width, design.hidden, design.bias, device=device)
        self.activation = design.activation()
        self.down = nn.Linear(design.hidden, design.width, design.bias, device=device)
        self.dropout = nn.Dropout(design.residual_dropout)

    def forward(self, x: Tensor, cache: LayerCache | None = None) -> Tensor:
        normed = self.attention_norm(x)
        # A layer that a user has put in attention's place may take no cache.
        x = x + self.dropout(
            self.attention(normed) if cache is None else self.attention(normed, cache)
        )
        out: Tensor = x + self.dropout(self.down(self.activation(self.up(self.mlp_norm(x)))))
        return out


class GPTLayers(Decoder):
    """The layers of both GPT and GPT2."""

    def __init__(self, design: Design, device: DeviceLike | None) -> None:
        super().__init__()
        width, heads = design.width, design.heads
        if heads < 1 or width % heads:
            raise ValueError(
                f"{type(self).__name__}: a width of {width} cannot be split among {heads} heads."
            )
        self.context, self._key_shape = design.context, (heads, width // heads)
        self.tokens = nn.Embedding(design.vocab_size, width, device=device)
        self.positions = nn.Embedding(design.context, width, device=device)
        self.dropout = nn.Dropout(design.embedding_dropout)
        self.blocks = nn.ModuleList([Block(design, device) for _ in range(design.layers)])
        self.norm = design.norm(device)
        self.head = nn.Linear(width, design.vocab_size, bias=False, device=device)
        if design.tied:
            self.head.weight = self.tokens.weight
        self._initialize(design.std)

    def _features(self, ids: Tensor, places: Tensor, caches: Sequence[LayerCache | None]) -> Tensor:
        x = self.dropout(self.tokens(ids) + self.positions(places))
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x) if cache is None else block(x, cache)
        features: Tensor = self.norm(x)
        return features


class GPT(GPTLayers):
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
        sizes = vocab_size, context, layers, heads, width, 4 * width
        super().__init__(Design(*sizes, dropout, dropout, dropout), device)
