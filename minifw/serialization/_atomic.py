"""Replacing a file all at once."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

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
    try:
        drafts = tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    with drafts as folder:
        draft = Path(folder, target.name)
        draft.touch()
        permissions = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        draft.chmod(permissions)
        _flush(draft)
        draft.replace(target)
    with contextlib.suppress(OSError):  # some file systems cannot flush a folder
        _flush(target.parent)
