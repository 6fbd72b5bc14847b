"""Reading a text file."""

from __future__ import annotations

import unicodedata
from pathlib import Path

from minifw.cli._errors import UserError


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
