"""The token ids to learn from, and the windows of them that the model sees."""

from __future__ import annotations

import hashlib

import numpy as np

from minifw.cli._errors import UserError
from minifw.cli._token_file import spread_sample
from minifw.cli._vocabulary import Characters, Vocabulary
from minifw.core.dtypes import Array

IGNORED = -100  # cross_entropy's ignore_index


class Corpus:
    """The first nine tenths of the ids are for training. The rest is held out."""

    def __init__(self, ids: Array, vocabulary: Vocabulary, name: str) -> None:
        self.ids, self.vocabulary, self.name = ids, vocabulary, name
        self.training, self.held_out = np.split(ids, [len(ids) * 9 // 10])
        if isinstance(ids, np.memmap):  # which may be too long to read before starting
            digest = hashlib.sha256(str(len(ids)).encode())
            digest.update(self._checked(spread_sample(ids)).data)
        else:
            letters = vocabulary.characters if isinstance(vocabulary, Characters) else ""
            digest = hashlib.sha256(letters.encode("utf-8", "surrogatepass"))
            digest.update(ids.data)
        self.digest = digest.hexdigest()

    def _checked(self, ids: Array) -> Array:
        wrong = ids[(ids < 0) | (ids >= len(self.vocabulary))]
        if wrong.size:
            raise UserError(
                f"{self.name} holds the id {wrong[0]}, but the ids run from 0 to "
                f"{len(self.vocabulary) - 1}; use the tokenizer that made the file."
            )
        return np.asarray(ids, np.int64)

    def check_length(self, context: int) -> None:
        """Training needs one window and its next token, and validation two tokens."""
        needed = max(-(-10 * (context + 1) // 9), 11)
        if len(self.ids) < needed:
            raise UserError(
                f"{self.name} is too short: it has {len(self.ids)} {self.vocabulary.unit}, "
                f"and --context {context} needs at least {needed}."
            )

    def training_batch(
        self, random: np.random.Generator, size: int, context: int
    ) -> tuple[Array, Array]:
        """Windows at random offsets, and the same windows one token on."""
        starts = random.integers(len(self.training) - context, size=(size, 1))
        windows = self._checked(self.training[starts + np.arange(context + 1)])
        return windows[:, :-1].copy(), windows[:, 1:].copy()

    def validation_batches(self, size: int, context: int, most: int) -> tuple[Array, Array]:
        """Inputs and targets, each (batches, size, context) and padded with ignored targets.

        The windows tile the held-out part or, if it has over `most` tokens, are spread evenly.
        """
        last = len(self.held_out) - 1
        available = -(-last // context)
        count = min(available, max(most // context, 1))
        size = min(size, count)
        starts = np.full(-(-count // size) * size, last)
        starts[:count] = np.arange(count) * available // count * context
        places = starts.reshape(-1, size, 1) + np.arange(context)
        inputs, targets = (
            self._checked(self.held_out[np.minimum(places + shift, last)]) for shift in (0, 1)
        )
        return inputs, np.where(places < last, targets, IGNORED)
