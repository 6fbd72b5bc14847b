"""`minifw sample`: generating text, a character at a time."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import numpy as np

import minifw
from minifw import Tensor
from minifw.cli._devices import choose_device, uses_bfloat16
from minifw.cli._errors import UserError
from minifw.cli._run import Run
from minifw.cli._text import normalized
from minifw.core.dtypes import Array
from minifw.models import GPT

TOKENS = 300
TEMPERATURE = 0.8


def chances(logits: Array, temperature: float, top_k: int | None, top_p: float | None) -> Array:
    """Each token's probability after the temperature, then top-k, then top-p."""
    scores = logits.astype(np.float64)
    kept = np.argsort(-scores, kind="stable")[: top_k if temperature else 1]
    with np.errstate(over="ignore"):
        weights = np.exp((scores[kept] - scores.max()) / (temperature or 1))
    if top_p is not None:
        weights[weights.cumsum() - weights >= top_p * weights.sum()] = 0
    result = np.zeros(len(scores))
    result[kept] = weights / weights.sum()
    return result


def _compile_predictor(model: GPT) -> Callable[[list[int]], Array]:
    """A function from the ids so far to the next one's logits."""
    device = model.tokens.weight.device
    kind, mixed = device.type, uses_bfloat16(device)

    @minifw.compile
    def forward(window: Tensor) -> Tensor:
        with minifw.no_grad(), minifw.autocast(kind, minifw.bfloat16, enabled=mixed):
            logits: Tensor = model(window)
        return logits

    def predict(ids: list[int]) -> Array:
        # One shape serves every length: attention is causal, so padding on the right is unseen.
        recent, window = ids[-model.context :], np.zeros((1, model.context), np.int64)
        window[0, : len(recent)] = recent
        logits: Tensor = forward(minifw.tensor(window, device=device))
        return logits[0, len(recent) - 1].numpy(force=True)

    return predict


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
) -> None:
    """Print the prompt and what follows it. With no prompt, the model sees a line end."""
    ids = _encode(prompt, vocabulary) or [max(vocabulary.find("\n"), 0)]
    predict, random = _compile_predictor(model.eval()), np.random.default_rng(seed)
    print(prompt, end="")
    for _ in range(tokens):
        odds = chances(predict(ids), temperature, top_k, top_p)
        ids.append(int(random.choice(len(odds), p=odds)))
        print(vocabulary[ids[-1]], end="", flush=True)
    print()


def sample(args: argparse.Namespace) -> int:
    """Generate text from a run's best weights."""
    run = Run(args.run)
    description, weights = run.read_description(), run.load_weights()
    model = description.recipe.build_model(len(description.vocabulary), choose_device(args.device))
    model.load_state_dict(weights)
    print_sample(
        model,
        description.vocabulary,
        prompt=normalized(args.prompt),
        tokens=args.tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )
    return 0
