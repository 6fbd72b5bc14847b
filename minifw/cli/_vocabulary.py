"""The three ways from text to token ids and back: characters, subwords, and bare numbers."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from minifw.cli._errors import UserError
from minifw.cli._text import PIECE, Text
from minifw.core.dtypes import Array
from minifw.models._hub import HUB_EXTRA, Source

END_OF_TEXT = "<|endoftext|>"
SMALLEST_LEARNED = 257  # the bytes, and the end of a text
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "chat_template.jinja")


def _code_points(text: Text) -> Iterator[Array]:
    return (np.frombuffer(piece.encode("utf-32-le"), "<u4") for piece in text.pieces())


def spelled_out(characters: Iterable[str]) -> str:
    return ", ".join(f"{each!r} (U+{ord(each):04X})" for each in characters)


class Characters:
    unit = "characters"

    def __init__(self, characters: str) -> None:
        self.characters = characters

    @classmethod
    def of(cls, text: Text) -> Characters:
        present = np.zeros(sys.maxunicode + 1, bool)
        for points in _code_points(text):
            present[points] = True
        return cls("".join(map(chr, np.flatnonzero(present).tolist())))

    def __len__(self) -> int:
        return len(self.characters)

    def encode_corpus(self, text: Text) -> Array:
        numbers = np.zeros(sys.maxunicode + 1, np.min_scalar_type(len(self) - 1))
        numbers[list(map(ord, self.characters))] = np.arange(len(self))
        ids, filled = np.empty(len(text), numbers.dtype), 0
        for points in _code_points(text):
            ids[filled : filled + len(points)] = numbers[points]
            filled += len(points)
        return ids

    def encode_prompt(self, prompt: str) -> list[int]:
        """With no prompt, the model sees a line end."""
        if unknown := [each for each in dict.fromkeys(prompt) if each not in self.characters]:
            names = spelled_out(unknown)
            raise UserError(f"the prompt has {names}, which the training text did not contain.")
        return list(map(self.characters.index, prompt)) or [max(self.characters.find("\n"), 0)]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in ids)


def _tokenizers() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise UserError(f"subwords need the package `tokenizers`, so {HUB_EXTRA}.") from None
    return tokenizers


def _at_word_ends(pieces: Iterable[str]) -> Iterator[str]:
    """Cut anew before a line end or a space that follows a word, where tokenizers cut anyway."""
    gap, held, searched = re.compile(r"(?<=\w)\s"), "", PIECE
    for piece in pieces:
        held += piece
        while found := gap.search(held, searched):
            yield held[: found.start()]
            held, searched = held[found.start() :], PIECE
        searched = max(len(held), PIECE)
    yield held


class Subwords:
    unit = "tokens"

    def __init__(self, tokenizer: Any, companions: dict[str, bytes] | None = None) -> None:
        """`companions` are the other files that `transformers` reads it with."""
        tokenizer.no_truncation()  # a file may ask for these, to fit some model's inputs
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._size = int(max(tokenizer.get_vocab().values(), default=0)) + 1
        self.end_of_text: int | None = tokenizer.token_to_id(END_OF_TEXT)
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}
        if self.end_of_text is not None:
            config["eos_token"] = END_OF_TEXT
        self._companions = companions or {TOKENIZER_CONFIG: json.dumps(config).encode()}

    @classmethod
    def learned(cls, pieces: Iterable[str], size: int) -> Subwords:
        """Byte-level pair encoding, which can spell any text."""
        if not SMALLEST_LEARNED <= size <= 2**20:
            raise UserError(
                f"a learned --tokenizer has {SMALLEST_LEARNED} to {2**20} tokens, not {size}."
            )
        library = _tokenizers()
        bytewise = library.pre_tokenizers.ByteLevel
        tokenizer = library.Tokenizer(library.models.BPE())
        tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
        tokenizer.decoder = library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=bytewise.alphabet(),
            show_progress=False,
        )
        documents = (part for piece in _at_word_ends(pieces) for part in piece.split(END_OF_TEXT))
        tokenizer.train_from_iterator(documents, trainer)
        return cls(tokenizer)

    @classmethod
    def read(cls, name: str | Path, *, with_companions: bool = False) -> Subwords:
        """From a tokenizer.json, a folder or a repository."""
        library, path = _tokenizers(), Path(name).expanduser()
        wanted = TOKENIZER_FILES if with_companions else (TOKENIZER,)
        is_file = path.is_file() or (path.suffix == ".json" and not path.is_dir())
        found = {TOKENIZER: path} if is_file else Source(name).fetch(*wanted)
        if TOKENIZER not in found:
            raise UserError(f"{name} has no {TOKENIZER}; name one with --tokenizer.")
        path = found.pop(TOKENIZER)
        content = path.read_bytes()
        try:
            tokenizer = library.Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # the library has no class for its errors
            raise UserError(f"{path} is not a {TOKENIZER} in UTF-8 ({error}).") from None
        return cls(tokenizer, {file: place.read_bytes() for file, place in found.items()})

    def files(self) -> dict[str, bytes]:
        return {TOKENIZER: self._tokenizer.to_str().encode(), **self._companions}

    def __len__(self) -> int:
        return self._size

    def _encode(self, text: str) -> list[int]:
        try:
            (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        except Exception as error:
            raise UserError(f"the tokenizer cannot encode this text ({error}).") from None
        return list(encoding.ids)

    def encode_corpus(self, text: Text) -> Array:
        element, pieces = np.min_scalar_type(len(self) - 1), _at_word_ends(text.pieces())
        return np.concatenate([np.array(self._encode(piece), element) for piece in pieces])

    def _respelled(self, text: str) -> str:
        return str(self._tokenizer.decode(self._encode(text), skip_special_tokens=False)).strip()

    def encode_prompt(self, prompt: str) -> list[int]:
        """A tokenizer drops what it does not know, or puts in its token for the unknown."""
        stand_in = getattr(self._tokenizer.model, "unk_token", "<unk>") or ""
        kept = self._respelled(prompt).replace(stand_in, "")
        absent = [each for each in dict.fromkeys(prompt) if each not in kept and not each.isspace()]
        if unknown := [each for each in absent if self._respelled(each) in ("", stand_in)]:
            raise UserError(f"the prompt has {spelled_out(unknown)}, which the tokenizer lacks.")
        return self._encode(prompt or "\n") or [0]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids))


class Numbers:
    """For a token file that comes without its tokenizer: text is the ids, written out."""

    unit = "tokens"

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def encode_prompt(self, prompt: str) -> list[int]:
        if not all(word.isdecimal() and int(word) < len(self) for word in prompt.split()):
            raise UserError(
                f"this run has no tokenizer, so a prompt is ids from 0 to {len(self) - 1}, "
                "with spaces between them."
            )
        return list(map(int, prompt.split())) or [0]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))


Vocabulary: TypeAlias = Characters | Subwords | Numbers
