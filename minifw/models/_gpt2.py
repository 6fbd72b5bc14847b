"""GPT-2: GPT's layers with biases, and how its files spell them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from minifw import nn
from minifw.core.device import DeviceLike
from minifw.models._config import Key, number, one_of, size, token, tokens
from minifw.models._gpt import Design, GPTLayers
from minifw.models._pretrained import Pretrained

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu_new": partial(nn.GELU, approximate="tanh"),
    "gelu_fast": partial(nn.GELU, approximate="tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, approximate="tanh"),
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class GPT2(GPTLayers, Pretrained):
    """GPT-2. Maps token ids of shape (B, T) to logits of shape (B, T, vocab_size).

    The keywords and their defaults are those of `transformers.GPT2Config`: `vocab_size`,
    `n_positions`, `n_layer`, `n_head`, `n_embd`, `n_inner`, `activation_function`, `embd_pdrop`,
    `attn_pdrop`, `resid_pdrop`, `layer_norm_epsilon`, `tie_word_embeddings`, `initializer_range`
    and the special tokens' ids.
    """

    _MODEL_TYPE, _ARCHITECTURE = "gpt2", "GPT2LMHeadModel"
    _KEYS: ClassVar[Mapping[str, Key]] = {
        "vocab_size": size(50257),
        "n_positions": size(1024),
        "n_layer": size(12),
        "n_head": size(12),
        "n_embd": size(768),
        "n_inner": size(None),
        "activation_function": one_of(*ACTIVATIONS),
        "embd_pdrop": number(0.1, most=1),
        "attn_pdrop": number(0.1, most=1),
        "resid_pdrop": number(0.1, most=1),
        "layer_norm_epsilon": number(1e-5),
        "tie_word_embeddings": one_of(True, False),
        "bos_token_id": token(50256),
        "eos_token_id": tokens(50256),
        "scale_attn_weights": one_of(True),
        "scale_attn_by_inverse_layer_idx": one_of(False),
        "add_cross_attention": one_of(False),
    }
    _DROPOUT_KEYS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
    _BODY, _TRANSPOSED = "transformer.", True
    _FILE_NAMES: ClassVar[Mapping[str, str]] = {
        "tokens": "wte",
        "positions": "wpe",
        "blocks": "h",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
        "norm": "ln_f",
    }

    def __init__(self, *, device: DeviceLike | None = None, **config: Any) -> None:
        config = self._completed(config)
        design = Design(
            vocab_size=config["vocab_size"],
            context=config["n_positions"],
            layers=config["n_layer"],
            heads=config["n_head"],
            width=config["n_embd"],
            hidden=config["n_inner"] or 4 * config["n_embd"],
            embedding_dropout=config["embd_pdrop"],
            attention_dropout=config["attn_pdrop"],
            residual_dropout=config["resid_pdrop"],
            bias=True,
            tied=config["tie_word_embeddings"],
            eps=config["layer_norm_epsilon"],
            std=config["initializer_range"],
            activation=ACTIVATIONS[config["activation_function"]],
        )
        super().__init__(design, device)
        self._remember(config)
