"""The commands and their flags."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import minifw
from minifw.cli._doctor import doctor
from minifw.cli._recipe import PRESETS
from minifw.cli._sample import TEMPERATURE, TOKENS, sample
from minifw.cli._train import train


def _number(
    kind: type[float], wanted: str, accepts: Callable[[float], bool]
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not accepts(value := kind(text)):
            raise argparse.ArgumentTypeError(f"expected {wanted}, but got {text}")
        return value

    number.__name__ = kind.__name__  # argparse says "invalid int value"
    return number


def _name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected a name, but got none")
    return text


LEARNED_TOKENS = "4096"
COUNT = _number(int, "1 or more", lambda value: value >= 1)
NATURAL = _number(int, "0 or more", lambda value: value >= 0)
POSITIVE = _number(float, "a number above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = _number(float, "0 or more", lambda value: 0 <= value < math.inf)
BELOW_ONE = _number(float, "at least 0 and below 1", lambda value: 0 <= value < 1)
UP_TO_ONE = _number(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
DEVICE_HELP = "cpu, cuda or cuda:N (default: the GPU if there is one)"


def _describe_train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="a text, or token ids in a .bin or .npy file (default: Python's own help)",
    )
    add(
        "--from",
        dest="source",
        type=_name,
        metavar="NAME",
        help="fine-tune this GPT-2 or Llama: a Hugging Face name or a folder",
    )
    add(
        "--tokenizer",
        nargs="?",
        const=LEARNED_TOKENS,
        type=_name,
        metavar="NAME|N",
        help="use subwords: those of a Hugging Face name, a folder or a tokenizer.json, "
        f"or N that are learned from FILE (N is {LEARNED_TOKENS} if left out)",
    )
    add(
        "--preset",
        choices=PRESETS,
        help="default: char on a GPU and tiny on the CPU; with --from, tune and tune-small",
    )
    add("--steps", type=COUNT, metavar="N", help="optimizer steps (default: the preset's)")
    add("--device", metavar="D", help=DEVICE_HELP)
    add("--seed", type=NATURAL, metavar="S", help="for weights, dropout and batches (default: 0)")
    add(
        "--deterministic",
        action="store_true",
        default=None,
        help="make a run on a GPU repeat and resume bit for bit, as one on the CPU does",
    )
    add("--encoding", default="utf-8", metavar="E", help="FILE's encoding (default: utf-8)")
    add("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one in runs/)")
    add("--resume", action="store_true", help="continue the run in DIR, or FILE's latest run")
    add = parser.add_argument_group("changes to the preset").add_argument
    add("--layers", type=COUNT, metavar="N", help="transformer blocks")
    add("--heads", type=COUNT, metavar="N", help="attention heads")
    add("--width", type=COUNT, metavar="N", help="features per token")
    add("--context", type=COUNT, metavar="N", help="tokens that the model sees at once")
    add("--batch-size", type=COUNT, metavar="N", help="windows per batch, of all ranks together")
    add("--grad-accum", type=COUNT, metavar="N", help="batches per optimizer step")
    add("--dropout", type=BELOW_ONE, metavar="P", help="the share of values dropped")
    add("--lr", type=POSITIVE, metavar="X", help="the peak learning rate")
    add("--eval-every", type=COUNT, metavar="N", help="steps between checkpoints")
    add("--eval-tokens", type=COUNT, metavar="N", help="the most tokens that a validation covers")
    add("--warm-up", type=NATURAL, metavar="N", help="steps in which the learning rate rises")


def _describe_sample(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="DIR", help="a folder that `minifw train` wrote")
    add("--prompt", default="", metavar="TEXT", help="the text to continue")
    add("--tokens", type=NATURAL, default=TOKENS, metavar="N", help="default: %(default)s")
    add(
        "--temperature",
        type=NOT_NEGATIVE,
        default=TEMPERATURE,
        metavar="X",
        help="higher is wilder, and 0 takes the likeliest token (default: %(default)s)",
    )
    add("--top-k", type=COUNT, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=UP_TO_ONE, metavar="P", help="draw from the fewest whose chances reach P")
    add("--seed", type=NATURAL, metavar="S", help="default: another text each time")
    add("--device", metavar="D", help=DEVICE_HELP)


def build_parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a flag is added.
    parser = argparse.ArgumentParser("minifw", description=minifw.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"minifw {minifw.__version__}")
    commands = parser.add_subparsers(required=True)

    def add_command(command: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        about = command.__doc__
        own = commands.add_parser(
            command.__name__, help=about, description=about, allow_abbrev=False
        )
        own.set_defaults(command=command)
        return own

    _describe_train(add_command(train))
    _describe_sample(add_command(sample))
    add_command(doctor)
    # Only for the help: `main` hands these commands their arguments unparsed.
    commands.add_parser("run", help="run a PyTorch script with minifw in PyTorch's place")
    commands.add_parser("launch", help="run a script, or `train`, on several processes")
    return parser
