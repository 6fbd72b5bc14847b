"""Guards: the Python state that a trace relied on, as a flat list that is quick to check."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from minifw.core.device import device
from minifw.core.dtypes import dtype
from minifw.core.layout import Layout, Size

MISSING = object()
ATOMS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range),
    *(np.generic, np.dtype, enum.Enum, PurePath, dtype, device, Size),
)


def identity_of(value: Any) -> Any:
    """Hashable, and equal for two values only if a step cannot tell them apart."""
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)  # tells 0.0 from -0.0, and makes NaN equal itself
    if isinstance(value, ATOMS) or type(value) is Layout:
        return type(value), value
    if type(value) is slice:
        value = value.start, value.stop, value.step
    return tuple(map(identity_of, value)) if type(value) is tuple else id(value)


def entry_of(mapping: Any, key: Any) -> Any:
    return mapping.get(key, MISSING)


def attribute_of(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # an empty cell raises ValueError
        return MISSING


def size_of(container: Any, _: None) -> int:
    return len(container)


class Guard(NamedTuple):
    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    expected: Any
    path: str  # how the step reaches it, for messages

    def holds(self) -> bool:
        try:
            found = self.read(self.holder, self.key)
        except LookupError:
            return False
        return found is self.expected or identity_of(found) == identity_of(self.expected)


def _quickened(guard: Guard) -> Guard:
    """The same guard, read by a builtin where one will do: a Python call costs five times more."""
    if guard.read is size_of:
        return guard._replace(read=operator.length_hint, key=0)
    if guard.read is entry_of and type(guard.holder) is dict and guard.expected is not MISSING:
        return guard._replace(read=operator.getitem)
    return guard


class Guards:
    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = list(guards)
        by_reader: dict[Any, list[Any]] = {}
        for guard in guards:
            read, holder, key, expected, _ = _quickened(guard)
            by_reader.setdefault(read, []).append((holder, key, expected, guard))
        self._columns: list[Any] = [
            (read, *zip(*rows, strict=True)) for read, rows in by_reader.items()
        ]

    def __len__(self) -> int:
        return len(self._guards)

    def first_failure(self) -> str | None:
        """The path of something that changed. Comparing by identity keeps the loops in C."""
        suspects: list[Guard] = []
        for read, holders, keys, expected, guards in self._columns:
            differs = map(operator.is_not, map(read, holders, keys), expected)
            try:
                suspects += itertools.compress(guards, differs)
            except LookupError:
                suspects += guards
        return next((guard.path for guard in suspects if not guard.holds()), None)
