"""Where a tensor lives."""

from __future__ import annotations

import re
from typing import TypeAlias


class device:
    """A device type with an optional index: `device("cpu")`, `device("cuda:1")`."""

    __slots__ = ("index", "type")
    type: str
    index: int | None

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        text = f"cuda:{type}" if isinstance(type, int) else str(type)
        if index is not None:
            text = f"{text}:{index}"
        match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", text)
        if match is None:
            raise RuntimeError(f"device: expected 'cpu', 'cuda' or 'cuda:N', but got {text!r}.")
        self.type = match[1]
        self.index = None if match[2] is None else int(match[2])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


DeviceLike: TypeAlias = device | str | int
