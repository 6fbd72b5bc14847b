"""A text as numbers, one per character, and the windows of it that the model sees."""

from __future__ import annotations

import hashlib
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from minifw.cli._errors import UserError
from minifw.core.dtypes import Array

IGNORED = -100  # cross_entropy's ignore_index
VALIDATION_CHARACTERS = 200_000
PIECE = 2**20  # characters encoded at a time, since each takes several bytes meanwhile


def normalized(text: str) -> str:
    """One spelling for line ends and accents, whatever system the text was typed on."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def read_text(path: Path | None, encoding: str) -> str:
    """The file, normalized and without a byte-order mark, or else Python's own help."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics.values()))
    advice = "name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise UserError(f"--encoding {encoding} is not a text encoding that Python has.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text ({error}); {advice}.") from None
    if not text:
        raise UserError(f"{path} is empty.")
    if "\0" in text:
        raise UserError(
            f"{path} has NUL characters when read as {encoding}; if it is text, {advice}."
        )
    return normalized(text)


def _code_points(text: str) -> Iterator[Array]:
    for start in range(0, len(text), PIECE):
        piece = text[start : start + PIECE].encode("utf-32-le", "surrogatepass")
        yield np.frombuffer(piece, "<u4")


class Corpus:
    """The first nine tenths of a text are for training. The rest is held out."""

    def __init__(self, text: str, name: str) -> None:
        present = np.zeros(sys.maxunicode + 1, bool)
        for points in _code_points(text):
            present[points] = True
        self.name = name
        self.vocabulary = "".join(map(chr, np.flatnonzero(present).tolist()))
        numbers = (present.cumsum() - 1).astype(np.min_scalar_type(len(self.vocabulary) - 1))
        self.ids = np.concatenate([numbers[points] for points in _code_points(text)])
        self.training, self.held_out = np.split(self.ids, [len(self.ids) * 9 // 10])
        digest = hashlib.sha256(self.vocabulary.encode("utf-8", "surrogatepass"))
        digest.update(self.ids.data)
        self.digest = digest.hexdigest()

    def check_length(self, context: int) -> None:
        """Training needs one window and its next character, and validation two characters."""
        needed = max(-(-10 * (context + 1) // 9), 11)
        if len(self.ids) < needed:
            raise UserError(
                f"{self.name} is too short: it has {len(self.ids)} characters, "
                f"and --context {context} needs at least {needed}."
            )

    def training_batch(
        self, random: np.random.Generator, size: int, context: int
    ) -> tuple[Array, Array]:
        """Windows at random offsets, and the same windows one character on."""
        starts = random.integers(len(self.training) - context, size=(size, 1))
        windows = self.training[starts + np.arange(context + 1)]
        return windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64)

    def validation_batches(self, size: int, context: int) -> tuple[Array, Array]:
        """Inputs and targets, each (batches, size, context) and padded with ignored targets.

        The windows tile the held-out part or, if it is long, are spread evenly over it.
        """
        last = len(self.held_out) - 1
        available = -(-last // context)
        count = min(available, max(VALIDATION_CHARACTERS // context, 1))
        size = min(size, count)
        starts = np.full(-(-count // size) * size, last)
        starts[:count] = np.arange(count) * available // count * context
        places = starts.reshape(-1, size, 1) + np.arange(context)
        inputs, targets = (self.held_out.take(places + shift, mode="clip") for shift in (0, 1))
        return inputs.astype(np.int64), np.where(places < last, targets.astype(np.int64), IGNORED)
