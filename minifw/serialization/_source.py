"""The bytes of a file that is being loaded."""

from __future__ import annotations

import io
import math
import os
from typing import Any

import numpy as np

from minifw.core.dtypes import Array

# docs/durability.md states these limits.
MAX_DEPTH = MAX_DIMENSIONS = 64
ALLOWANCE, ALLOWANCE_PER_BYTE = 2**26, 100  # the bytes that an untrusted file may unfold into


class Unreadable(Exception):
    """Why a file cannot be loaded: a clause that starts in lower case."""


class Source:
    """Reads each part straight into the memory that its tensor keeps, or maps it."""

    def __init__(self, file: Any, is_mapped: bool, is_trusted: bool) -> None:
        self.file = file if file.seekable() else io.BytesIO(file.read())
        self.start = self.file.tell()
        self.size = self.file.seek(0, os.SEEK_END) - self.start
        if not self.size:
            raise Unreadable("it is empty")
        self.is_mapped, self.is_trusted = is_mapped, is_trusted
        self._left = math.inf if is_trusted else ALLOWANCE + ALLOWANCE_PER_BYTE * self.size
        # Copy on write: changing a tensor never changes the file.
        self._map = np.asarray(np.memmap(file, np.uint8, "c")) if is_mapped else None

    def spend(self, nbytes: int) -> None:
        """Call it before taking memory on the file's word."""
        if nbytes > self._left:
            raise Unreadable(
                f"it would unfold into over {ALLOWANCE_PER_BYTE} times its size. "
                "If you trust the file, pass weights_only=False"
            )
        self._left -= nbytes

    def peek(self, offset: int, nbytes: int) -> bytes:
        """Fewer bytes, if the file ends first."""
        self.file.seek(self.start + offset)
        return bytes(self.file.read(nbytes))

    def take(self, offset: int, nbytes: int, alignment: int) -> Array:
        if offset + nbytes > self.size:
            raise Unreadable(
                f"it is cut off, with {self.size:,} bytes of at least {offset + nbytes:,}"
            )
        if self._map is not None and offset % alignment == 0:
            return self._map[offset : offset + nbytes]
        self.spend(nbytes)  # the records of an archive may overlap
        array, filled = np.empty(nbytes, np.uint8), 0
        self.file.seek(self.start + offset)
        while filled < nbytes:
            if not (count := self.file.readinto(array.data[filled:])):
                raise Unreadable("it was cut off while it was being read")
            filled += count
        return array
