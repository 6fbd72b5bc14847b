"""Generating tokens on the device: a replay predicts one, draws it and appends it.

While the text is shorter than the context, a replay runs one token against the key-value cache.
After that, each new token moves all the others to new learned positions, which outdates every key.
So a replay then runs the whole window, and the result is always the model's on its window.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minifw._compile import compile
from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.modes import autocast, no_grad
from minifw.models._gpt import GPT
from minifw.ops.creation import arange, tensor, zeros
from minifw.ops.joining import cat

TOKENS_PER_WAIT = 32


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None = None
    top_p: float | None = None

    def weights(self, logits: Tensor) -> Tensor:
        """Each token's relative chance after the temperature, then top-k, then top-p."""
        scores, places = logits.double(), arange(len(logits), device=logits.device)
        if self.temperature == 0:
            return (places == scores.argmax()).double()
        weights: Tensor = ((scores - scores.amax()) / self.temperature).exp()
        if self.top_k is None and self.top_p is None:
            return weights
        order = scores.argsort(descending=True)
        ranked = weights.gather(0, order) * (places < min(self.top_k or len(places), len(places)))
        if self.top_p is not None:
            ranked = ranked * (ranked.cumsum(0) - ranked < self.top_p * ranked.sum())
        return weights.scatter(0, order, ranked)

    def pick(self, logits: Tensor, fraction: Tensor) -> Tensor:
        """The token at this fraction of the way through the chances. NaN gives no valid token."""
        totals = self.weights(logits).cumsum(0)
        token: Tensor = len(totals) - (totals > fraction * totals[-1]).sum()
        return token


class Generation:
    """`count` tokens that follow `prompt`. Making one compiles; iterating yields them in lists."""

    def __init__(
        self,
        model: GPT,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling,
        *,
        seed: int | None,
        bfloat16: bool,
    ) -> None:
        self._model, self._sampling, self._bfloat16 = model, sampling, bfloat16
        self._prompt, self._count, self._seed = prompt, count, seed
        device = model.tokens.weight.device
        self._cache = model._new_cache(1, dtypes.bfloat16 if bfloat16 else dtypes.float32)
        # Two queues, which each step moves left: the latest tokens, and the draws for the next.
        self._recent = zeros(max(model.context, TOKENS_PER_WAIT), dtype=dtypes.int64, device=device)
        self._fractions = zeros(TOKENS_PER_WAIT, dtype=dtypes.float64, device=device)
        self._cached_step = compile(lambda: self._step(cached=True), fullgraph=True)
        self._window_step = compile(lambda: self._step(cached=False), fullgraph=True)
        if len(prompt) < model.context:
            self._cached_step()
        if len(prompt) + count > model.context:
            self._window_step()

    def _step(self, *, cached: bool) -> None:
        model, recent, fractions = self._model, self._recent, self._fractions
        with no_grad(), autocast(recent.device.type, dtypes.bfloat16, enabled=self._bfloat16):
            if cached:
                logits = model._decode(recent[None, -1:], self._cache)
            else:
                logits = model(recent[None, -model.context :])
        token = self._sampling.pick(logits[0, -1], fractions[0])
        recent.copy_(cat([recent[1:], token.view(1)]))
        fractions.copy_(fractions.roll(-1))

    def _read_prompt(self) -> None:
        self._cache.position.zero_()
        window = self._prompt[-self._model.context :]
        if len(window) == self._model.context:
            self._recent[-len(window) :] = tensor(window, device=self._recent.device)
            return
        for token in window[:-1]:
            self._recent[-1] = token  # in place of the one that the last step drew
            self._cached_step()
        self._recent[-1] = window[-1]

    def __iter__(self) -> Iterator[list[int]]:
        self._read_prompt()
        random, end = np.random.default_rng(self._seed), len(self._prompt) + self._count
        for start in range(len(self._prompt), end, TOKENS_PER_WAIT):
            lengths = range(start, min(start + TOKENS_PER_WAIT, end))
            self._fractions.copy_(tensor(random.random(TOKENS_PER_WAIT)))
            for length in lengths:
                (self._cached_step if length < self._model.context else self._window_step)()
            yield self._recent[-len(lengths) :].tolist()
