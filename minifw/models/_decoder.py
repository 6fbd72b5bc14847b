"""What the language models share. Shapes are named B (batch), T (length) and C (width)."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from minifw import nn
from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.models._cache import KeyValueCache, LayerCache
from minifw.models._generation import Generation, Sampling
from minifw.ops.creation import arange, tensor
from minifw.ops.random import randint


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def end_tokens(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else list(ids) if isinstance(ids, Sequence) else [int(ids)]


class Decoder(nn.Module):
    """Embeds tokens, runs causal blocks, and gives each next token's logits."""

    context: int
    tokens: nn.Embedding
    blocks: nn.ModuleList
    head: nn.Linear
    eos_token_id: int | Sequence[int] | None = None
    _key_shape: tuple[int, int]  # heads of keys, and the size of one

    def _features(self, ids: Tensor, places: Tensor, caches: Sequence[LayerCache | None]) -> Tensor:
        """What the head reads, (B, T, C), for ids at these T places."""
        raise NotImplementedError

    def _initialize(self, std: float) -> None:
        for name, weight in self.named_parameters():
            if name.endswith(("out.weight", "down.weight")):
                # These add to the residual, whose variance should not grow with depth.
                nn.init.normal_(weight, std=std / math.sqrt(2 * len(self.blocks)))
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=std)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def _uncached_features(self, ids: Tensor) -> Tensor:
        places = arange(ids.size(1), device=ids.device)
        return self._features(ids, places, [None] * len(self.blocks))

    def forward(self, ids: Tensor) -> Tensor:
        """Map token ids of shape (B, T) to the next token's logits, (B, T, vocab_size)."""
        if ids.ndim != 2 or ids.size(1) > self.context:
            raise ValueError(
                f"{type(self).__name__}: expected ids of shape (batch, length) with a length of "
                f"at most {self.context}, but got {tuple(ids.shape)}."
            )
        logits: Tensor = self.head(self._uncached_features(ids))
        return logits

    def _new_cache(self, batch: int, capacity: int, element: dtypes.dtype) -> KeyValueCache:
        heads, head_size = self._key_shape
        shape = batch, heads, capacity, head_size
        return KeyValueCache(len(self.blocks), shape, element, self.tokens.weight.device)

    def _cached_features(self, ids: Tensor, cache: KeyValueCache) -> Tensor:
        """The ids join those in the cache: one at a time or, while it is empty, several."""
        length = ids.size(1)
        places = cache.position if length == 1 else arange(length, device=ids.device)
        features = self._features(ids, places, cache.layers)
        cache.position.add_(length)
        return features

    def generate(
        self,
        ids: Tensor,
        max_new_tokens: int = 20,
        *,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> Tensor:
        """Continue each row of `ids`, (B, T), and return the rows with their new tokens.

        Takes the likeliest token, or draws one if `do_sample`, which by default is true once
        `temperature`, `top_k` or `top_p` is given. `manual_seed` fixes the draws.

        A row ends with its first end-of-text token, and is padded with that to the longest row.
        `eos_token_id` is one such token or a list; the default is the model's, and `[]` is none.
        """
        if ids.ndim != 2 or not ids.numel() or ids.dtype not in (dtypes.int64, dtypes.int32):
            raise ValueError(
                "generate: expected integer ids of shape (batch, length), and at least one, "
                f"but got {ids.dtype} of shape {tuple(ids.shape)}."
            )
        if max_new_tokens < 0:
            raise ValueError(f"generate: max_new_tokens must be 0 or more, not {max_new_tokens}.")
        sampling = Sampling(1.0 if temperature is None else temperature, top_k, top_p)
        sampling.check()
        if do_sample is None:
            do_sample = (temperature, top_k, top_p) != (None, None, None)
        ends = end_tokens(self.eos_token_id if eos_token_id is None else eos_token_id)
        rows = ids.tolist()
        with _evaluating(self):
            generation = Generation(
                self, ids.size(1), max_new_tokens, sampling if do_sample else Sampling(0)
            )
            for row in rows:
                seed = int(randint(0, 2**31, ()).item()) if do_sample else 0
                row += [token for piece in generation.after(row, seed, ends) for token in piece]
        longest = max(map(len, rows))
        return tensor([row + row[-1:] * (longest - len(row)) for row in rows], device=ids.device)
