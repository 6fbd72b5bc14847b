"""The model that a run starts from: a new one, a pretrained one, or that of its own folder."""

from __future__ import annotations

from pathlib import Path

import minifw
from minifw.cli._errors import UserError, reading_users_files
from minifw.cli._recipe import Recipe
from minifw.cli._vocabulary import Characters, Subwords, Vocabulary
from minifw.core.device import device as Device
from minifw.models import GPT, GPT2, Llama
from minifw.models._decoder import Decoder
from minifw.models._hub import Source
from minifw.models._pretrained import Pretrained

ARCHITECTURES: tuple[type[Pretrained], ...] = (GPT2, Llama)


def architecture_of(name: str | Path) -> type[Pretrained]:
    with reading_users_files():
        kind = Source(name).configs()[0].get("model_type")
    for architecture in ARCHITECTURES:
        if kind == architecture._MODEL_TYPE:
            return architecture
    raise UserError(f"{name} has the model_type {kind!r}, but minifw has only 'gpt2' and 'llama'.")


def pretrained_model(name: str, dropout: float | None, device: Device) -> Pretrained:
    architecture = architecture_of(name)
    changes = {} if dropout is None else dict.fromkeys(architecture._DROPOUT_KEYS, dropout)
    with reading_users_files():
        return architecture.from_pretrained(name, device=device, **changes)  # type: ignore[arg-type]


def model_without_weights(folder: Path, device: Device) -> Pretrained:
    with reading_users_files():
        return architecture_of(folder)._without_weights(Source(folder), device, minifw.float32, {})


def new_model(recipe: Recipe, vocabulary: Vocabulary, device: Device) -> Decoder:
    """A GPT for characters, and for tokens a GPT2, since `transformers` knows that one."""
    assert recipe.layers and recipe.heads and recipe.width and recipe.dropout is not None
    if isinstance(vocabulary, Characters):
        return GPT(
            len(vocabulary),
            context=recipe.context,
            layers=recipe.layers,
            heads=recipe.heads,
            width=recipe.width,
            dropout=recipe.dropout,
            device=device,
        )
    end_of_text = vocabulary.end_of_text if isinstance(vocabulary, Subwords) else None
    return GPT2(
        vocab_size=len(vocabulary),
        n_positions=recipe.context,
        n_layer=recipe.layers,
        n_head=recipe.heads,
        n_embd=recipe.width,
        bos_token_id=end_of_text,
        eos_token_id=end_of_text,
        device=device,
        **dict.fromkeys(GPT2._DROPOUT_KEYS, recipe.dropout),
    )
