"""Where a tensor lives."""

from __future__ import annotations

import functools
import re
from typing import Any, TypeAlias

from minifw.core.state import state

BUILT_IN = ("cpu", "cuda", "meta")
OF_PYTORCH = ("mps", "xpu")  # scripts name these, and then find that they are not available
ENTRY_POINTS = "minifw.devices"


@functools.cache
def installed_devices() -> dict[str, Any]:
    """The entry points of the packages that add a device, by its type."""
    import importlib.metadata  # slow, and few programs get here

    return {entry.name: entry for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)}


class device:
    """A device type with an optional index: `device("cpu")`, `device("cuda:1")`.

    In a `with` block, it is the device of new tensors.
    """

    __slots__ = ("index", "type")
    type: str
    index: int | None

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        text = f"cuda:{type}" if isinstance(type, int) else str(type)
        if index is not None:
            text = f"{text}:{index}"
        match = re.fullmatch(r"(\w+)(?::(\d+))?", text)
        if not (match and (match[1] in BUILT_IN + OF_PYTORCH or match[1] in installed_devices())):
            known = ", ".join([*BUILT_IN, *installed_devices()])
            raise RuntimeError(
                f"device: expected one of {known}, or an index as in cuda:1, but got {text!r}."
            )
        self.type = match[1]
        self.index = None if match[2] is None else int(match[2])

    def __enter__(self) -> device:
        state.default_devices += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        state.default_devices = state.default_devices[:-1]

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


def get_default_device() -> device:
    """Where new tensors go when no `device=` is given."""
    return device(state.default_devices[-1])


def set_default_device(where: DeviceLike | None) -> None:
    """Send this thread's new tensors to a device. None means the CPU."""
    state.default_devices = (device("cpu" if where is None else where), *state.default_devices[1:])
