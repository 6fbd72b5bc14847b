"""The cache on disk, for compiled kernels and the results of timing."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.path.expanduser(os.environ.get("MINIFW_CACHE_DIR") or Path(home, "minifw"))
    if folder.startswith("~"):  # a container's user may have no home
        return Path(tempfile.gettempdir(), f"minifw-{os.geteuid()}")
    return Path(folder)


def snapshot(files: Iterable[Path]) -> dict[str, bytes]:
    """Sources by name. Builds use this copy, as an upgrade may replace the files under a run."""
    return {file.name: file.read_bytes() for file in sorted(files)}


def includes_others(source: str, own: Iterable[str]) -> bool:
    """Whether a source names a header beyond `own`, as a user's kernel may."""
    names = {f'"{name}"' for name in own}
    return not names.issuperset(re.findall(r"#\s*include\s*(\S+)", source))


def _check_private(status: os.stat_result) -> None:
    """Entries are run as code, so nobody else may have written them."""
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError


def _read(path: Path) -> bytes:
    _check_private(path.parent.stat())
    with path.open("rb") as file:
        _check_private(os.fstat(file.fileno()))
        return file.read()


def _write(path: Path, entry: bytes) -> None:
    for directory in (path.parent.parent, path.parent):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    _check_private(path.parent.stat())
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """`build()`, remembered under `key`, which must cover all that the result depends on.

    An entry starts with its own digest, so a damaged one is rebuilt. Entries appear whole, by
    rename, so processes can share the cache. If it cannot be written, or if other users can write
    it, nothing is remembered.
    """
    path = cache_directory() / kind / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = _read(path)
        if hashlib.sha256(entry[DIGEST_BYTES:]).digest() == entry[:DIGEST_BYTES]:
            return entry[DIGEST_BYTES:]
    content = build()
    with contextlib.suppress(OSError):
        _write(path, hashlib.sha256(content).digest() + content)
    return content
