"""Generating tokens on the device: a replay predicts one, draws it and appends it.

While the text is shorter than the context, a replay runs one token against the key-value cache.
After that, each new token moves all the others to new positions, which outdates every key.
So a replay then runs the whole window, and the result is always the model's on its window.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from minifw._compile import compile
from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.modes import autocast_down, no_grad
from minifw.ops.creation import arange, tensor, zeros
from minifw.ops.joining import cat

if TYPE_CHECKING:
    from minifw.models._decoder import Decoder

TOKENS_PER_WAIT = 32  # on a GPU; the CPU has nothing to wait for, and yields each token
CAPACITY_STEP = 64  # so that similar lengths share their kernels


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None = None
    top_p: float | None = None

    def check(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"generate: temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 0:
            raise ValueError(f"generate: top_k must be 0 or more, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"generate: top_p must be above 0 and at most 1, not {self.top_p}.")

    def weights(self, logits: Tensor) -> Tensor:
        """Each token's relative chance after the temperature, then top-k, then top-p."""
        scores, places = logits.double(), arange(len(logits), device=logits.device)
        if self.temperature == 0:
            return ((places == scores.argmax()) & ~scores.isnan()).double()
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
    """Up to `count` tokens after prompts of one length. Making one compiles its steps.

    Make and use it under the same `autocast`, with the model in eval mode.
    """

    def __init__(self, model: Decoder, prompt_length: int, count: int, sampling: Sampling) -> None:
        self._model, self._count, self._sampling = model, count, sampling
        device = model.tokens.weight.device
        element = autocast_down(model.tokens.weight.detach()[0, :1]).dtype  # that of a product
        needed = math.ceil((prompt_length + count) / CAPACITY_STEP) * CAPACITY_STEP
        capacity = min(needed, model.context)
        self._cache = model._new_cache(1, capacity, element)
        self._per_wait = 1 if device.type == "cpu" else TOKENS_PER_WAIT
        # Two queues, which each step moves left: the latest tokens, and the draws for the next.
        self._recent = zeros(max(capacity, self._per_wait), dtype=dtypes.int64, device=device)
        self._fractions = zeros(self._per_wait, dtype=dtypes.float64, device=device)
        self._cached_step = compile(lambda: self._step(cached=True), fullgraph=True)
        self._window_step = compile(lambda: self._step(cached=False), fullgraph=True)
        if prompt_length + count > model.context:
            self._window_step()  # the larger goes first: when the arena grows, graphs are redone
        if prompt_length < model.context:
            self._cached_step()

    def _step(self, *, cached: bool) -> None:
        model, recent, fractions = self._model, self._recent, self._fractions
        with no_grad():
            if cached:
                features = model._cached_features(recent[None, -1:], self._cache)
            else:
                features = model._uncached_features(recent[None, -model.context :])
            logits = model.head(features[:, -1])
        token = self._sampling.pick(logits[0], fractions[0])
        recent.copy_(cat([recent[1:], token.view(1)]))
        fractions.copy_(fractions.roll(-1))

    def _read(self, prompt: Sequence[int]) -> None:
        """Cache all but the last token, which the first step reads."""
        window = tensor(prompt[-self._model.context :], device=self._recent.device)
        self._recent[-len(window) :] = window
        self._cache.position.zero_()
        if 1 < len(window) < self._model.context:
            with no_grad():
                self._model._cached_features(window[None, :-1], self._cache)

    def after(
        self, prompt: Sequence[int], seed: int | None, ends: Container[int] = ()
    ) -> Iterator[list[int]]:
        """The new tokens in lists, up to and including the first that is one of `ends`."""
        self._read(prompt)
        random, end = np.random.default_rng(seed), len(prompt) + self._count
        for start in range(len(prompt), end, self._per_wait):
            lengths = range(start, min(start + self._per_wait, end))
            self._fractions.copy_(tensor(random.random(self._per_wait)))
            for length in lengths:
                (self._cached_step if length < self._model.context else self._window_step)()
            piece = self._recent[-len(lengths) :].tolist()
            if max(piece) >= self._model.head.out_features:
                raise RuntimeError("generate: the model's logits are not finite.")
            for index, token in enumerate(piece):
                if token in ends:
                    yield piece[: index + 1]
                    return
            yield piece
