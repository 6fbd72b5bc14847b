"""`minifw sample`: generating text, a token at a time."""

from __future__ import annotations

import argparse
import sys
import time

import minifw
from minifw.cli._devices import choose_device, uses_bfloat16
from minifw.cli._errors import reading_users_files
from minifw.cli._models import model_without_weights, new_model
from minifw.cli._run import Run
from minifw.cli._text import normalized
from minifw.cli._vocabulary import Vocabulary
from minifw.models._decoder import Decoder, end_tokens
from minifw.models._generation import Generation, Sampling

TOKENS = 300
TEMPERATURE = 0.8
NEIGHBOURS = 8  # tokens that are decoded again with a new one, since its text may depend on them


def print_sample(
    model: Decoder,
    vocabulary: Vocabulary,
    *,
    prompt: str = "",
    tokens: int = TOKENS,
    temperature: float = TEMPERATURE,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
) -> tuple[int, float]:
    """Print the prompt and what follows it.

    Returns the number of new tokens, and the seconds that they took once compiled.
    """
    ids, device = vocabulary.encode_prompt(prompt), model.tokens.weight.device
    with minifw.autocast(device.type, minifw.bfloat16, enabled=uses_bfloat16(device)):
        sampling = Sampling(temperature, top_k, top_p)
        generation = Generation(model.eval(), len(ids), tokens, sampling)
        print(prompt, end="")
        shown, held = ids[-NEIGHBOURS:], list[int]()
        started, count = time.perf_counter(), 0
        for piece in generation.after(ids, seed, end_tokens(model.eos_token_id)):
            count, held = count + len(piece), held + piece
            text = vocabulary.decode(shown + held)
            if not text.endswith("\ufffd"):  # which stands for the first bytes of a character
                print(text[len(vocabulary.decode(shown)) :], end="", flush=True)
                shown, held = (shown + held)[-NEIGHBOURS:], []
    print(vocabulary.decode(shown + held)[len(vocabulary.decode(shown)) :], flush=True)
    return count, time.perf_counter() - started


def sample(args: argparse.Namespace) -> int:
    """Generate text from a run's best weights."""
    run = Run(args.run)
    description, device = run.read_description(), choose_device(args.device)
    vocabulary = run.read_vocabulary(description)
    if isinstance(description.vocabulary, str):
        model = new_model(description.recipe, vocabulary, device)
    else:
        model = model_without_weights(run.folder, device)
    with reading_users_files():
        run.load_weights_into(model)
    count, seconds = print_sample(
        model,
        vocabulary,
        prompt=normalized(args.prompt),
        tokens=args.tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )
    print(f"{count} tokens in {seconds:.3f} s: {count / seconds:,.0f} tokens/s", file=sys.stderr)
    return 0
