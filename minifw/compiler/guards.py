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
TENSOR_FIELDS = ("_storage", "_layout", "_offset", "_edge")
LEAF_FIELDS = ("hooks", "listener")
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


def first_keys(mapping: Any, count: int) -> tuple[Any, ...]:
    return tuple(itertools.islice(mapping, count))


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
    if guard.read is entry_of and guard.expected is not MISSING:
        if type(guard.holder) is dict:
            return guard._replace(read=operator.getitem)
        if type(guard.holder).get is dict.get and guard.expected is not None:
            return guard._replace(read=dict.get)  # indexing would add to a defaultdict
    return guard


def _of_tensors(guards: Sequence[Guard]) -> list[list[Guard]]:
    """For each tensor: the guards on its fields, and on its leaf's, in that order."""
    fields = [*TENSOR_FIELDS, *LEAF_FIELDS]
    runs = (guards[i : i + len(fields)] for i, x in enumerate(guards) if x.key is fields[0])
    return [
        list(run)
        for run in runs
        if [(x.read, x.key) for x in run] == [(getattr, field) for field in fields]
        and [x.holder is run[0].holder for x in run] == [x in TENSOR_FIELDS for x in fields]
        and run[-1].holder is run[-2].holder
    ]


class Guards:
    """Each kind of guard is screened in the way that is quickest for it."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = list(guards)
        self._sizes = [guard for guard in guards if guard.read is size_of]
        self._empty = [guard.holder for guard in self._sizes if not guard.expected]
        self._containers = [guard.holder for guard in self._sizes if guard.expected]
        self._lengths = [guard.expected for guard in self._sizes if guard.expected]
        self._orders = [guard for guard in guards if guard.read is first_keys]
        self._mappings = [guard.holder for guard in self._orders]
        self._keys = [key for guard in self._orders for key in guard.expected]
        runs = _of_tensors(guards)
        self._tensors: list[Any] = [
            (run, run[0].holder, run[-1].holder, *(x.expected for x in run)) for run in runs
        ]
        screened = set(map(id, itertools.chain(self._sizes, self._orders, *runs)))
        by_reader: dict[Any, list[Any]] = {}
        for guard in guards:
            if id(guard) not in screened:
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
        if any(self._empty) or list(map(len, self._containers)) != self._lengths:
            suspects += self._sizes
        if any(map(operator.is_not, itertools.chain(*self._mappings), self._keys)):
            suspects += self._orders
        for run, x, leaf, storage, layout, offset, edge, hooks, listener in self._tensors:
            is_in_place = x._storage is storage and x._layout is layout and x._offset is offset
            has_same_history = x._edge is edge and leaf.hooks is hooks and leaf.listener is listener
            if not (is_in_place and has_same_history):
                suspects += run
        return next((guard.path for guard in suspects if not guard.holds()), None)
