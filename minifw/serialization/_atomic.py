"""Replacing a file all at once."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT_PREFIX = ".minifw-draft-"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write. If the block ends well, it reaches the disk and then becomes `path`."""
    target = Path(path).resolve()  # a link keeps pointing at the file
    # A folder, because safetensors makes a temporary file of its own beside the draft.
    drafts = str(target.with_name(DRAFT_PREFIX))
    try:
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=target.parent) as folder:
            draft = Path(folder, target.name)
            draft.touch()
            permissions = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
            yield draft
            draft.chmod(permissions)
            _flush(draft)
            draft.replace(target)
    except OSError as error:
        if error.errno is None or not str(error.filename or drafts).startswith(drafts):
            raise
        raise OSError(
            error.errno, error.strerror, os.fspath(path)
        ) from None  # not the draft's name
    with contextlib.suppress(OSError):  # some file systems cannot flush a folder
        _flush(target.parent)


@contextlib.contextmanager
def writing(f: str | os.PathLike[str] | BinaryIO) -> Iterator[BinaryIO]:
    """An open file. If `f` is the path of an ordinary one, that is replaced all at once."""
    with contextlib.ExitStack() as stack:
        if isinstance(f, str | os.PathLike):
            path = stack.enter_context(replacing(f)) if is_replaceable(f) else f
            f = stack.enter_context(open(path, "wb"))
        yield f


def is_replaceable(path: str | os.PathLike[str]) -> bool:
    """A rename would remove a pipe or a device."""
    return os.path.isfile(path) or not os.path.exists(path)
