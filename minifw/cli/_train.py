"""`minifw train`: from flags to a recipe and a folder, then the loop, then a sample."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
from typing import Any

from minifw.cli._devices import choose_device, describe_device
from minifw.cli._errors import UserError
from minifw.cli._learner import Learner
from minifw.cli._loop import Loop
from minifw.cli._recipe import PRESETS, Recipe
from minifw.cli._run import Description, Run
from minifw.cli._sample import print_sample
from minifw.cli._text import Corpus, read_text
from minifw.core.device import device as Device

MAY_CHANGE_ON_RESUME = ("steps", "lr", "eval_every")


def _given(args: argparse.Namespace) -> dict[str, Any]:
    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    return {name: value for name, value in flags.items() if value is not None}


def _new_recipe(args: argparse.Namespace, device: Device) -> Recipe:
    preset = args.preset or ("char" if device.type == "cuda" else "tiny")
    recipe = dataclasses.replace(PRESETS[preset], **_given(args))
    if recipe.width % recipe.heads:
        raise UserError(f"--width {recipe.width} must be a multiple of --heads {recipe.heads}.")
    return recipe


def _resumed_recipe(args: argparse.Namespace, run: Run, corpus: Corpus) -> Recipe:
    saved = run.read_description()
    if saved.text_digest != corpus.digest:
        other = (
            "which has changed since" if saved.text_name == corpus.name else f"not {corpus.name}"
        )
        raise UserError(
            f"cannot resume {run.folder} with another text: it learned {saved.text_name}, {other}."
        )
    differences = [
        f"--{name.replace('_', '-')} {getattr(saved.recipe, name)}, not {value}"
        for name, value in _given(args).items()
        if name not in MAY_CHANGE_ON_RESUME and value != getattr(saved.recipe, name)
    ]
    if differences:
        raise UserError(f"cannot resume {run.folder}: it has {'; '.join(differences)}.")
    if run.metrics.exists() and not run.checkpoint.exists():
        raise UserError(f"cannot resume {run.folder}: {run.checkpoint.name} is missing.")
    return dataclasses.replace(saved.recipe, **_given(args))


def _announce(loop: Loop) -> None:
    learner, recipe, corpus = loop.learner, loop.learner.recipe, loop.learner.corpus
    size = sum(parameter.numel() for parameter in learner.model.parameters())
    print(f"Text: {corpus.name}, {len(corpus.ids):,} characters of {len(corpus.vocabulary)} kinds.")
    print(f"Preset {recipe.preset}, {size:,} parameters, on {describe_device(learner.device)}.")
    start = f"Resuming after step {loop.progress.step} of" if loop.progress.step else "Training for"
    print(f"{start} {recipe.steps} steps, in {loop.run.folder}.")


def train(args: argparse.Namespace) -> int:
    """Train a GPT on the characters of a text."""
    name = "Python's help" if args.file is None else str(args.file)
    stem = "pydoc" if args.file is None else args.file.stem
    corpus = Corpus(read_text(args.file, args.encoding), name)
    device = choose_device(args.device)
    if args.resume:
        run = Run.latest(stem) if args.out is None else Run(args.out)
        recipe = _resumed_recipe(args, run, corpus)
    else:
        recipe = _new_recipe(args, device)
        corpus.check_length(recipe.context)
        run = Run.numbered_anew(stem) if args.out is None else Run(args.out)
        if run.folder.is_file():
            raise UserError(f"--out must be a folder, but {run.folder} is a file.")
        run.folder.mkdir(parents=True, exist_ok=True)

    with run.claimed():
        if not args.resume and run.holds_results():
            raise UserError(
                f"{run.folder} holds an earlier run; continue it with --resume, "
                "or choose another --out."
            )
        if not args.resume and run.description.exists():
            run.read_description()  # a start that saved nothing may be replaced, other files not
        loop = Loop(Learner(recipe, corpus, device), run)
        if loop.progress.step > recipe.steps:
            raise UserError(
                f"{run.folder} is at step {loop.progress.step}, past --steps {recipe.steps}."
            )
        run.remove_drafts()
        run.write_description(Description(recipe, corpus.vocabulary, name, corpus.digest))
        _announce(loop)
        stopped_by = loop.train()

    folder = shlex.quote(str(run.folder))
    if stopped_by is not None:
        print(f"Saved at step {loop.progress.step}. To go on, add: --resume --out {folder}")
        return 128 + stopped_by
    print("Best validation loss: {val_loss:.4f}, at step {step}.".format(**loop.progress.best()))
    print(f"A sample follows. For more, run: minifw sample {folder}\n")
    loop.learner.model.load_state_dict(run.load_weights())
    print_sample(loop.learner.model, corpus.vocabulary, seed=recipe.seed)
    return 0
