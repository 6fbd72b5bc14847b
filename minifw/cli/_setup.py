"""From flags to what a run needs: its recipe, its corpus and its model, new or resumed."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any, NamedTuple

import minifw
from minifw.cli._corpus import Corpus
from minifw.cli._errors import UserError, reading_users_files
from minifw.cli._models import architecture_of, model_without_weights, new_model, pretrained_model
from minifw.cli._recipe import PRESETS, Recipe
from minifw.cli._run import Description, Run
from minifw.cli._text import Text, read_text
from minifw.cli._token_file import is_token_file, map_tokens
from minifw.cli._vocabulary import Characters, Numbers, Subwords, Vocabulary, spelled_out
from minifw.core.device import device as Device
from minifw.core.dtypes import Array
from minifw.models._decoder import Decoder

MAY_CHANGE_ON_RESUME = ("steps", "lr", "eval_every")
MOST_IDS = 2**24  # more are a sign that the numbers are no token ids


class Setup(NamedTuple):
    recipe: Recipe
    corpus: Corpus
    model: Decoder


def _given(args: argparse.Namespace) -> dict[str, Any]:
    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    return {name: value for name, value in flags.items() if value is not None}


def _flag(name: str) -> str:
    return "--from" if name == "source" else f"--{name.replace('_', '-')}"


def _read_file(args: argparse.Namespace) -> tuple[Text | Array, str]:
    """FILE's text or ids, and its name."""
    if args.file is not None and is_token_file(args.file):
        return map_tokens(args.file), str(args.file)
    return read_text(args.file, args.encoding), str(args.file or "Python's help")


def _new_recipe(args: argparse.Namespace, device: Device) -> Recipe:
    on_cpu, on_gpu = ("tiny", "char") if args.source is None else ("tune-small", "tune")
    preset = PRESETS[args.preset or (on_gpu if device.type == "cuda" else on_cpu)]
    if (preset.layers is None) != (args.source is not None):
        raise UserError(
            f"--preset {preset.preset} does not go {'with' if args.source else 'without'} --from; "
            f"use {on_cpu} or {on_gpu}."
        )
    recipe = dataclasses.replace(preset, **_given(args))
    if args.source is not None and (recipe.layers or recipe.heads or recipe.width):
        raise UserError("--from fixes the model's sizes, so drop --layers, --heads and --width.")
    if recipe.width and recipe.heads and recipe.width % recipe.heads:
        raise UserError(f"--width {recipe.width} must be a multiple of --heads {recipe.heads}.")
    return recipe


def _new_vocabulary(recipe: Recipe, content: Text | Array, name: str) -> Vocabulary:
    if recipe.tokenizer is not None and recipe.tokenizer.isdecimal():
        if recipe.source is not None or not isinstance(content, Text):
            raise UserError(
                "--tokenizer learns subwords only from text, for a new model; with --from or a "
                "token file, name the tokenizer that goes with it."
            )
        return Subwords.learned(content.pieces(len(content) * 9 // 10), int(recipe.tokenizer))
    with reading_users_files():
        if recipe.tokenizer is not None:
            return Subwords.read(recipe.tokenizer)
        if recipe.source is not None:
            return Subwords.read(recipe.source, with_companions=True)
    if isinstance(content, Text):
        return Characters.of(content)
    if (largest := int(content.max())) >= MOST_IDS or largest < 0:
        raise UserError(f"{name} holds {largest}, but token ids run from 0 to {MOST_IDS - 1}.")
    return Numbers(largest + 1)


def _corpus(content: Text | Array, vocabulary: Vocabulary, name: str) -> Corpus:
    if isinstance(content, Text):
        assert not isinstance(vocabulary, Numbers)
        content = vocabulary.encode_corpus(content)
    return Corpus(content, vocabulary, name)


def _first_model(recipe: Recipe, vocabulary: Vocabulary, device: Device) -> Decoder:
    if recipe.source is None:
        return new_model(recipe, vocabulary, device)
    model = pretrained_model(recipe.source, recipe.dropout, device)
    if len(vocabulary) > model.head.out_features:
        raise UserError(
            f"the tokenizer has {len(vocabulary)} tokens, but {recipe.source} knows only "
            f"{model.head.out_features}."
        )
    return model


def new_setup(args: argparse.Namespace, device: Device) -> Setup:
    (content, name), recipe = _read_file(args), _new_recipe(args, device)
    if recipe.source is not None:
        architecture_of(recipe.source)  # the plainest refusal comes first
    corpus = _corpus(content, _new_vocabulary(recipe, content, name), name)
    minifw.manual_seed(recipe.seed)
    model = _first_model(recipe, corpus.vocabulary, device)
    if recipe.context > model.context:
        if args.context is not None:
            raise UserError(f"{recipe.source} takes a --context of at most {model.context}.")
        recipe = dataclasses.replace(recipe, context=model.context)
    corpus.check_length(recipe.context)
    return Setup(recipe, corpus, model)


def _how_it_differs(corpus: Corpus, saved: Description) -> str:
    if isinstance(corpus.vocabulary, Characters) and isinstance(saved.vocabulary, str):
        now, before = set(corpus.vocabulary.characters), set(saved.vocabulary)
        for verb, characters in ("adds", now - before), ("lacks", before - now):
            if characters:
                return f"this one {verb} characters such as {spelled_out(sorted(characters)[:3])}"
    if saved.text_length not in (None, len(corpus.ids)):
        return (
            f"this one has {len(corpus.ids):,} {corpus.vocabulary.unit}, not {saved.text_length:,}"
        )
    return f"this one has other {corpus.vocabulary.unit} in places"


def resumed_setup(args: argparse.Namespace, run: Run, device: Device) -> Setup:
    """All from the run's folder, once that has a checkpoint. Until then, it starts again."""
    (content, name), saved = _read_file(args), run.read_description()
    differences = [
        f"{_flag(key)} {getattr(saved.recipe, key)}, not {value}"
        for key, value in _given(args).items()
        if key not in MAY_CHANGE_ON_RESUME and value != getattr(saved.recipe, key)
    ]
    if differences:
        raise UserError(f"cannot resume {run.folder}: it has {'; '.join(differences)}.")
    if run.metrics.exists() and not run.checkpoint.exists():
        raise UserError(f"cannot resume {run.folder}: {run.checkpoint.name} is missing.")
    if run.checkpoint.exists():
        vocabulary = run.read_vocabulary(saved)
    else:  # a kill may have come before the tokenizer was written
        vocabulary = _new_vocabulary(saved.recipe, content, name)
    if isinstance(content, Text) and not isinstance(vocabulary, Subwords):
        vocabulary = Characters.of(content)  # the digest tells whether they are the saved ones
    corpus = _corpus(content, vocabulary, name)
    if saved.text_digest != corpus.digest:
        other = "which has changed since" if saved.text_name == name else f"not {name}"
        raise UserError(
            f"cannot resume {run.folder} with another text: it learned {saved.text_name}, {other}; "
            f"{_how_it_differs(corpus, saved)}."
        )
    recipe = dataclasses.replace(saved.recipe, **_given(args))
    minifw.manual_seed(recipe.seed)
    if run.checkpoint.exists() and not isinstance(vocabulary, Characters):
        return Setup(recipe, corpus, model_without_weights(run.folder, device))
    return Setup(recipe, corpus, _first_model(recipe, vocabulary, device))
