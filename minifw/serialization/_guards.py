"""What an untrusted pickle must pass before an instruction runs.

Its allowed names can run no code. But a few bytes could still have them fill the memory, as
`set(range(10**12))` does, or overflow the stack, as hashing a deep tuple does.
"""

from __future__ import annotations

import collections
import pathlib
import pickle
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from minifw._tensor import Tensor
from minifw.serialization._rebuilding import OPEN_CLASSES, rebuild_parameter, span
from minifw.serialization._source import MAX_DEPTH, Source, Unreadable

ITEM_BYTES = 64  # about what a small object takes, with its place in a container
DICTS = (dict, collections.OrderedDict, collections.Counter)
NEVER_NEEDED = (pickle.INST, pickle.OBJ, pickle.PERSID, pickle.EXT1, pickle.EXT2, pickle.EXT4)
# These only push or move a value, and are most of a pickle, so they are spared the call.
HARMLESS = frozenset(
    pickle.MARK
    + pickle.BINPUT
    + pickle.LONG_BINPUT
    + pickle.BINGET
    + pickle.LONG_BINGET
    + pickle.BININT
    + pickle.BININT1
    + pickle.BININT2
    + pickle.BINFLOAT
    + pickle.BINUNICODE
)


class Guard:
    """`listed` holds the user's additions to the allowed names, which are trusted."""

    def __init__(self, source: Source, listed: Collection[Any]) -> None:
        self._source, self._listed = source, {id(x) for x in listed}

    def _weigh(self, value: Any, depth: int = 0) -> None:
        """Spend what copying `value` would take, with its shared and lazy parts written out."""
        if depth > MAX_DEPTH:
            raise Unreadable(f"it nests a key or an argument over {MAX_DEPTH} deep")
        parts: Collection[Any] = ()
        if isinstance(value, (tuple, list, set, frozenset)):
            parts = value
        elif isinstance(value, (str, bytes, bytearray)):
            self._source.spend(len(value))
        elif isinstance(value, int):
            self._source.spend(value.bit_length() // 8)
        elif isinstance(value, dict):
            parts = (*value, *dict.values(value))
        elif isinstance(value, (np.ndarray, np.generic)):
            self._source.spend(value.nbytes + ITEM_BYTES * span(value.shape))
        elif isinstance(value, Tensor):
            self._source.spend(ITEM_BYTES * span(value.shape))
        elif isinstance(value, range):
            self._source.spend(ITEM_BYTES * max((value.stop - value.start) // value.step, 0))
        elif isinstance(value, pathlib.PurePath):
            parts = value.parts
        elif isinstance(value, slice):
            parts = value.start, value.stop, value.step
        elif type(value) in OPEN_CLASSES:
            parts = (vars(value),)
        if parts:
            self._source.spend(ITEM_BYTES * len(parts))
        for part in parts:
            self._weigh(part, depth + 1)

    def _check_keys(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if isinstance(key, tuple | slice):  # whose hashes are worked out anew, from their parts
                self._weigh(key)

    def _check_target(self, target: Any, kinds: Collection[type]) -> None:
        if type(target) not in kinds and id(type(target)) not in self._listed:
            raise Unreadable(f"it tries to change a {type(target).__name__}")

    def _check_call(self, function: Any, arguments: Any, keywords: Any = None) -> None:
        if not isinstance(arguments, tuple):
            raise Unreadable("it is damaged (a call's arguments are not a tuple)")
        if id(function) not in self._listed:
            # A parameter shares its data.
            self._weigh((arguments[1:] if function is rebuild_parameter else arguments, keywords))

    def _check_new(self, kind: Any, *arguments: Any) -> None:
        if not isinstance(kind, type):
            raise Unreadable("it is damaged (it makes an object of something that is no class)")
        self._check_call(kind, *arguments)

    def _check_build(self, target: Any, state: Any) -> None:
        """Setting the state of a class, a function or a tensor would get round the list."""
        if isinstance(target, np.ndarray | np.dtype):
            return self._weigh(state)
        self._check_target(target, OPEN_CLASSES)
        if id(type(target)) not in self._listed:
            if type(state) is not dict or "__setstate__" in state:
                raise Unreadable(f"it is damaged (the state of a {type(target).__name__} is wrong)")
            self._source.spend(ITEM_BYTES * len(state))
            self._check_keys(state)

    def check(self, opcode: bytes, stack: list[Any], below: list[list[Any]]) -> None:
        """`stack` holds what came since the last mark, and `below` the stacks before each mark."""
        match opcode:
            case pickle.REDUCE:
                self._check_call(*stack[-2:])
            case pickle.NEWOBJ:
                self._check_new(*stack[-2:])
            case pickle.NEWOBJ_EX:
                self._check_new(*stack[-3:])
            case pickle.BINPERSID:
                self._weigh(stack[-1])
            case pickle.BUILD:
                self._check_build(*stack[-2:])
            case pickle.APPEND:
                self._check_target(stack[-2], [list])
            case pickle.APPENDS:
                self._check_target(below[-1][-1], [list])
            case pickle.SETITEM:
                self._check_target(stack[-3], DICTS)
                self._check_keys([stack[-2]])
            case pickle.SETITEMS:
                self._check_target(below[-1][-1], DICTS)
                self._check_keys(stack[::2])
            case pickle.DICT:
                self._check_keys(stack[::2])
            case pickle.ADDITEMS:
                self._check_target(below[-1][-1], [set])
                self._check_keys(stack)
            case pickle.FROZENSET:
                self._check_keys(stack)
            case _ if opcode in NEVER_NEEDED:
                raise Unreadable(
                    f"it has the pickle instruction {opcode!r}, which no checkpoint needs"
                )
