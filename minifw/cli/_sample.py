"""`minifw sample`: generating text, a character at a time."""

from __future__ import annotations

import argparse
import sys
import time

from minifw.cli._devices import choose_device, uses_bfloat16
from minifw.cli._errors import UserError
from minifw.cli._run import Run
from minifw.cli._text import normalized
from minifw.models import GPT
from minifw.models._generation import Generation, Sampling

TOKENS = 300
TEMPERATURE = 0.8


def _encode(prompt: str, vocabulary: str) -> list[int]:
    if unknown := [character for character in dict.fromkeys(prompt) if character not in vocabulary]:
        names = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in unknown)
        raise UserError(f"the prompt has {names}, which the training text did not contain.")
    return [vocabulary.index(character) for character in prompt]


def print_sample(
    model: GPT,
    vocabulary: str,
    *,
    prompt: str = "",
    tokens: int = TOKENS,
    temperature: float = TEMPERATURE,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
) -> float:
    """Print the prompt and what follows it. With no prompt, the model sees a line end.

    Returns the seconds that it took, once compiled.
    """
    ids = _encode(prompt, vocabulary) or [max(vocabulary.find("\n"), 0)]
    sampling, mixed = Sampling(temperature, top_k, top_p), uses_bfloat16(model.tokens.weight.device)
    generation = Generation(model.eval(), ids, tokens, sampling, seed=seed, bfloat16=mixed)
    print(prompt, end="")
    started = time.perf_counter()
    for piece in generation:
        print("".join(vocabulary[token] for token in piece), end="", flush=True)
    print(flush=True)
    return time.perf_counter() - started


def sample(args: argparse.Namespace) -> int:
    """Generate text from a run's best weights."""
    run = Run(args.run)
    description, weights = run.read_description(), run.load_weights()
    model = description.recipe.build_model(len(description.vocabulary), choose_device(args.device))
    model.load_state_dict(weights)
    seconds = print_sample(
        model,
        description.vocabulary,
        prompt=normalized(args.prompt),
        tokens=args.tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )
    rate = args.tokens / seconds
    print(f"{args.tokens} tokens in {seconds:.3f} s: {rate:,.0f} tokens/s", file=sys.stderr)
    return 0
