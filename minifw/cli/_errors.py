"""Failures that get a sentence instead of a traceback."""

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """Something that the user can mend. The message is one sentence that says how."""


SENTENCES = UserError, OSError, MemoryError


def sentence_for(error: Exception) -> str:
    return str(error) or "out of memory."


@contextlib.contextmanager
def reading_users_files() -> Iterator[None]:
    """Around library calls whose errors already name the file, or the missing extra."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise UserError(str(error).removeprefix("load: ")) from None
