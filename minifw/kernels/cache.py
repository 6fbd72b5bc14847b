"""The cache on disk, for compiled kernels and the results of timing."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MINIFW_CACHE_DIR") or Path(home, "minifw"))


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """`build()`, remembered under `key`, which must cover all that the result depends on.

    An entry starts with its own digest, so a damaged one is rebuilt. Entries appear whole, by
    rename, so processes can share the cache. If it cannot be written, nothing is remembered.
    """
    path = cache_directory() / kind / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[DIGEST_BYTES:]).digest() == entry[:DIGEST_BYTES]:
            return entry[DIGEST_BYTES:]
    content = build()
    with contextlib.suppress(OSError):
        for directory in (path.parent.parent, path.parent):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(content).digest() + content)
        os.replace(draft.name, path)
    return content
