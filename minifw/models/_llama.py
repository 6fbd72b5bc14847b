"""Llama: rotary positions, grouped queries, RMS norms and a gated MLP.

Shapes are named B (batch), T (length) and C (width).
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from minifw import nn
from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.models._cache import LayerCache, attend
from minifw.models._config import (
    Key,
    completed,
    number,
    one_of,
    positive,
    size,
    table,
    token,
    tokens,
)
from minifw.models._pretrained import Pretrained
from minifw.nn import functional as F
from minifw.ops.creation import arange
from minifw.ops.joining import cat

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each (T, head size / 2)

SCALING_KEYS: dict[str, dict[str, Key]] = {
    "default": {},
    "linear": {"factor": positive(None)},
    "llama3": {
        "factor": positive(None),
        "low_freq_factor": positive(None),
        "high_freq_factor": positive(None),
        "original_max_position_embeddings": positive(None),
    },
}


def _with_plain_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Of the spellings that files have, keep the one that every `transformers` reads."""
    newer = config.pop("rope_parameters")
    given = dict(config["rope_scaling"] or newer or {})
    kind = given.pop("rope_type", given.pop("type", "default"))
    completed("Llama", {"rope_type": kind}, {"rope_type": one_of(*SCALING_KEYS)})
    shared = {"rope_theta": positive(config["rope_theta"]), "partial_rotary_factor": one_of(1)}
    rope = completed(f"Llama's {kind} rope scaling", given, shared | SCALING_KEYS[kind])
    scaling = {"rope_type": kind} | {key: rope[key] for key in SCALING_KEYS[kind]}
    config["rope_theta"] = float(rope["rope_theta"])
    config["rope_scaling"] = None if kind == "default" else scaling
    return config


def _rotation(places: Tensor, config: Mapping[str, Any]) -> Rotation:
    """Worked out at each call, since a buffer would lose its precision with the weights'."""
    head_size, scaling = config["head_dim"], config["rope_scaling"]
    exponents = arange(0, head_size, 2, dtype=dtypes.float32, device=places.device) / head_size
    speeds = 1 / config["rope_theta"] ** exponents
    if scaling is not None:
        kept: Tensor | float = 0.0  # the share of each speed that is not slowed
        if scaling["rope_type"] == "llama3":
            turns = speeds * (scaling["original_max_position_embeddings"] / (2 * math.pi))
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = (turns > low).float() if low == high else (turns - low) / (high - low)
            kept = kept.clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / scaling["factor"])
    angles = places.float()[:, None] * speeds
    return angles.cos(), angles.sin()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Feature i turns together with feature i + half."""
    first, second = x.chunk(2, dim=-1)
    return cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: Mapping[str, Any], device: DeviceLike | None) -> None:
        super().__init__()
        self.head_size, self.dropout = config["head_dim"], config["attention_dropout"]
        width, bias = config["hidden_size"], config["attention_bias"]
        queries = config["num_attention_heads"] * self.head_size
        keys = config["num_key_value_heads"] * self.head_size
        self.q = nn.Linear(width, queries, bias, device=device)
        self.k = nn.Linear(width, keys, bias, device=device)
        self.v = nn.Linear(width, keys, bias, device=device)
        self.out = nn.Linear(queries, width, bias, device=device)

    def forward(self, x: Tensor, rotation: Rotation, cache: LayerCache | None = None) -> Tensor:
        B, T, _ = x.shape
        q, k, v = (
            layer(x).view(B, T, -1, self.head_size).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        q, k = _rotate(q, *rotation), _rotate(k, *rotation)
        y = attend(q, k, v, cache, self.dropout if self.training else 0.0)
        projected: Tensor = self.out(y.transpose(1, 2).contiguous().view(B, T, -1))
        return projected


class Block(nn.Module):
    def __init__(self, config: Mapping[str, Any], device: DeviceLike | None) -> None:
        super().__init__()
        width, hidden, bias = config["hidden_size"], config["intermediate_size"], config["mlp_bias"]
        self.attention_norm = nn.RMSNorm(width, config["rms_norm_eps"], device=device)
        self.attention = Attention(config, device)
        self.mlp_norm = nn.RMSNorm(width, config["rms_norm_eps"], device=device)
        self.gate = nn.Linear(width, hidden, bias, device=device)
        self.up = nn.Linear(width, hidden, bias, device=device)
        self.down = nn.Linear(hidden, width, bias, device=device)

    def forward(self, x: Tensor, rotation: Rotation, cache: LayerCache | None = None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation, cache)
        normed = self.mlp_norm(x)
        out: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return out


class Llama(Pretrained):
    """Llama 1 to 3 and its kin. Maps token ids (B, T) to logits of shape (B, T, vocab_size).

    The keywords and their defaults are those of `transformers.LlamaConfig`: `vocab_size`,
    `max_position_embeddings`, `num_hidden_layers`, `num_attention_heads`, `num_key_value_heads`,
    `head_dim`, `hidden_size`, `intermediate_size`, `attention_bias`, `mlp_bias`,
    `attention_dropout`, `rms_norm_eps`, `rope_theta`, `rope_scaling` or `rope_parameters` (linear
    or llama3), `tie_word_embeddings`, `initializer_range` and the special tokens' ids.
    """

    _MODEL_TYPE, _ARCHITECTURE = "llama", "LlamaForCausalLM"
    _KEYS: ClassVar[Mapping[str, Key]] = {
        "vocab_size": size(32000),
        "max_position_embeddings": size(2048),
        "num_hidden_layers": size(32),
        "num_attention_heads": size(32),
        "num_key_value_heads": size(None),
        "head_dim": size(None),
        "hidden_size": size(4096),
        "intermediate_size": size(11008),
        "attention_bias": one_of(False, True),
        "mlp_bias": one_of(False, True),
        "attention_dropout": number(0.0, most=1),
        "rms_norm_eps": number(1e-6),
        "rope_theta": positive(10000.0),
        "rope_scaling": table(),
        "rope_parameters": table(),
        "tie_word_embeddings": one_of(False, True),
        "bos_token_id": token(1),
        "eos_token_id": tokens(2),
        "hidden_act": one_of("silu", "swish"),
        "rope_interleaved": one_of(False),
        "partial_rotary_factor": one_of(1, None),
    }
    _DROPOUT_KEYS = ("attention_dropout",)
    _BODY, _TRANSPOSED = "model.", False
    _FILE_NAMES: ClassVar[Mapping[str, str]] = {
        "tokens": "embed_tokens",
        "blocks": "layers",
        "attention_norm": "input_layernorm",
        "attention.q": "self_attn.q_proj",
        "attention.k": "self_attn.k_proj",
        "attention.v": "self_attn.v_proj",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
        "norm": "norm",
    }

    def __init__(self, *, device: DeviceLike | None = None, **config: Any) -> None:
        super().__init__()
        config = _with_plain_rope(self._completed(config))
        width, heads = config["hidden_size"], config["num_attention_heads"]
        key_heads = config["num_key_value_heads"] = config["num_key_value_heads"] or heads
        head_size = config["head_dim"] = config["head_dim"] or width // heads
        if width % heads or heads % key_heads or head_size % 2:
            raise ValueError(
                f"Llama: num_attention_heads ({heads}) must divide hidden_size ({width}) and be a "
                f"multiple of num_key_value_heads ({key_heads}), and head_dim ({head_size}) must "
                "be even."
            )
        self._remember(config)
        self.context, self._key_shape = config["max_position_embeddings"], (key_heads, head_size)
        vocab_size, layers = config["vocab_size"], config["num_hidden_layers"]
        self.tokens = nn.Embedding(vocab_size, width, config["pad_token_id"], device=device)
        self.blocks = nn.ModuleList([Block(config, device) for _ in range(layers)])
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"], device=device)
        self.head = nn.Linear(width, vocab_size, bias=False, device=device)
        if config["tie_word_embeddings"]:
            self.head.weight = self.tokens.weight
        self._initialize(config["initializer_range"])

    def _features(self, ids: Tensor, places: Tensor, caches: Sequence[LayerCache | None]) -> Tensor:
        x, rotation = self.tokens(ids), _rotation(places, self._config)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, rotation, cache)
        features: Tensor = self.norm(x)
        return features
