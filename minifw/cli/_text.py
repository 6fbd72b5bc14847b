"""Reading a text file, a piece at a time."""

from __future__ import annotations

import io
import itertools
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from minifw.cli._errors import UserError

PIECE = 2**20  # characters handled at a time, since each takes many bytes meanwhile


class Text:
    """Kept in UTF-8, because one emoji makes a `str` take four bytes for every character."""

    def __init__(self, pieces: Iterable[str] = ()) -> None:
        self._content = bytearray()  # one block, since many would leave gaps between them
        self._cuts = [0]
        self._length = 0
        for piece in pieces:
            self.append(piece)

    def append(self, piece: str) -> None:
        self._content += piece.encode()
        self._cuts.append(len(self._content))
        self._length += len(piece)

    def __len__(self) -> int:
        return self._length

    def pieces(self, end: int | None = None) -> Iterator[str]:
        """All of it, or the first `end` characters."""
        left = len(self) if end is None else end
        for start, stop in itertools.pairwise(self._cuts):
            if left <= 0:
                return
            piece = self._content[start:stop].decode()
            yield piece[:left]
            left -= len(piece)


def _normalized_pieces(file: TextIO) -> Iterator[str]:
    """With composed accents and no byte-order mark. `file` itself translates line ends."""
    held = file.read(1).removeprefix("\ufeff")
    while more := file.read(PIECE):
        piece = unicodedata.normalize("NFC", held + more)
        last = len(piece) - 1  # the last letter waits for any accents in the next piece
        while last and unicodedata.combining(piece[last]):
            last -= 1
        yield piece[:last]
        held = piece[last:]
    yield unicodedata.normalize("NFC", held)


def normalized(prompt: str) -> str:
    """As it would be read from a file."""
    return "".join(_normalized_pieces(io.StringIO(prompt, newline=None)))


def read_text(path: Path | None, encoding: str) -> Text:
    """The file, spelled one way whatever system it was typed on, or else Python's own help."""
    if path is None:
        from pydoc_data.topics import topics

        return Text(["\n".join(dict.fromkeys(topics.values()))])
    advice = "name its encoding, as in --encoding cp1252 or --encoding utf-16"
    text = Text()
    try:
        # Escaped, a wrong byte fails in `append`, where its line is known.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for piece in _normalized_pieces(file):
                if "\0" in piece:
                    raise UserError(
                        f"{path} has NUL characters when read as {encoding}; "
                        f"if it is text, {advice}."
                    )
                text.append(piece)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise UserError(f"--encoding {encoding} is not a text encoding that Python has.") from None
    except UnicodeEncodeError as error:
        line = 1 + error.object.count("\n", 0, error.start)
        line += sum(piece.count("\n") for piece in text.pieces())
        byte = ord(error.object[error.start]) % 256
        raise UserError(
            f"{path} is not {encoding} text (line {line} has the byte {byte:#x}); {advice}."
        ) from None
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise UserError(f"{path} is not {encoding} text ({cause}); {advice}.") from None
    if not text:
        raise UserError(f"{path} is empty.")
    return text
