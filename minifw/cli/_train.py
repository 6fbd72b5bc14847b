"""`minifw train`: a folder for the run, then the loop, then a sample."""

from __future__ import annotations

import argparse
import shlex

import minifw
from minifw.cli._devices import choose_device, describe_device
from minifw.cli._errors import UserError
from minifw.cli._learner import Learner
from minifw.cli._loop import Loop
from minifw.cli._plot import can_plot, plotting
from minifw.cli._run import Run
from minifw.cli._sample import print_sample
from minifw.cli._setup import Setup, new_setup, resumed_setup
from minifw.cli._team import Team
from minifw.core.device import device as Device

TUNED_SAMPLE_TOKENS = 100  # a pretrained model is large, and its tokens are long


def _announce(loop: Loop) -> None:
    learner, recipe, corpus = loop.learner, loop.learner.recipe, loop.learner.corpus
    size, vocabulary = sum(p.numel() for p in learner.model.parameters()), corpus.vocabulary
    print(f"Text: {corpus.name}, {len(corpus.ids):,} {vocabulary.unit} of {len(vocabulary)} kinds.")
    origin = "" if recipe.source is None else f" from {recipe.source}"
    place, ranks = describe_device(learner.device), learner.team.size
    place += f", in {ranks} processes" if ranks > 1 else ""
    print(f"Preset {recipe.preset}, {size:,} parameters{origin}, on {place}.")
    start = f"Resuming after step {loop.progress.step} of" if loop.progress.step else "Training for"
    print(f"{start} {recipe.steps} steps, in {loop.run.folder}.")
    if not can_plot():
        print('For a loss curve, install the plot extra (from a clone: pip install ".[plot]").')


def _conclude(loop: Loop) -> None:
    learner, best, first_loss = loop.learner, loop.progress.best(), loop.progress.first_loss
    print("Best validation loss: {val_loss:.4f}, at step {step}.".format(**best))
    if first_loss is not None and first_loss <= best["val_loss"]:
        print(f"That is no better than the {first_loss:.4f} before training; try a lower --lr.")
    print(f"A sample follows. For more, run: minifw sample {shlex.quote(str(loop.run.folder))}\n")
    loop.run.load_weights_into(learner.model)
    model, vocabulary, seed = learner.model, learner.corpus.vocabulary, learner.recipe.seed
    if learner.recipe.source is None:
        print_sample(model, vocabulary, seed=seed)
    else:
        print_sample(model, vocabulary, seed=seed, tokens=TUNED_SAMPLE_TOKENS)


def _set_up(args: argparse.Namespace, stem: str, device: Device, team: Team) -> tuple[Run, Setup]:
    if args.resume:
        run = Run.latest(stem) if args.out is None else Run(args.out)
        setup = resumed_setup(args, run, device)
    else:
        if args.out is not None:
            Run(args.out).check_unused()  # before any download
        setup = new_setup(args, device)
    if setup.recipe.batch_size < team.size:
        raise UserError(
            f"{team.size} processes cannot share --batch-size {setup.recipe.batch_size}."
        )
    if args.resume:
        return run, setup
    if team.leads:
        args.out = args.out or Run.numbered_anew(stem).folder
        args.out.mkdir(parents=True, exist_ok=True)
    return Run(team.gather("the run's folder", args.out)[0]), setup


def _open_loop(run: Run, setup: Setup, team: Team) -> Loop:
    recipe, corpus, model = setup
    team.check_agreed({"recipe": recipe, "text": corpus.digest})
    if recipe.deterministic:
        minifw.use_deterministic_algorithms(True)
    loop = Loop(Learner(recipe, corpus, model, team), run)
    team.check_agreed({"checkpoint": loop.progress})
    if loop.progress.step > recipe.steps:
        raise UserError(
            f"{run.folder} is at step {loop.progress.step}, past --steps {recipe.steps}."
        )
    if team.leads:
        run.remove_drafts()
        run.write_description(recipe, corpus)
        if not loop.progress.step:
            run.write_model_files(model, corpus.vocabulary)
    _announce(loop)
    if recipe.source is not None and not loop.progress.step:
        loop.validate_first()
    return loop


def train(args: argparse.Namespace) -> int:
    """Train a GPT on a text or a token file, or fine-tune a pretrained GPT-2 or Llama."""
    stem, team = "pydoc" if args.file is None else args.file.stem, Team()
    with team.working():
        run, setup = _set_up(args, stem, team.connect(choose_device(args.device)), team)
        if not team.leads:
            stopped_by = _open_loop(run, setup, team).train(lambda: None)
            return 0 if stopped_by is None else 128 + stopped_by
        with run.claimed():
            if not args.resume:
                run.check_unused()
            loop = _open_loop(run, setup, team)
            with plotting(run.metrics, run.plot, stem, loop.progress.first_loss) as redraw:
                stopped_by = loop.train(redraw)
        if stopped_by is not None:
            folder = shlex.quote(str(run.folder))
            print(f"Saved at step {loop.progress.step}. To go on, add: --resume --out {folder}")
            return 128 + stopped_by
        _conclude(loop)
        return 0
