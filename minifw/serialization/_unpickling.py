"""Reading a checkpoint's pickle, through an allow-list unless the caller trusts the file."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from minifw.core import dtypes
from minifw.core.storage import Storage
from minifw.ops.creation import from_numpy
from minifw.serialization import _layers, _rebuilding
from minifw.serialization._archive import Archive
from minifw.serialization._guards import HARMLESS, Guard
from minifw.serialization._placing import MapLocation, placed
from minifw.serialization._rebuilding import SAFE_NAMES, TORCH_NAMES, Stored
from minifw.serialization._source import Source, Unreadable

WIDEST_ELEMENT = 16  # bytes


def _guarded(opcode: bytes, run: Callable[[Any], None]) -> Callable[[Any], None]:
    def instruction(unpickler: _Unpickler) -> None:
        if unpickler.guard is not None:
            unpickler.guard.check(opcode, unpickler.stack, unpickler.metastack)
        run(unpickler)

    return run if opcode[0] in HARMLESS else instruction


class _Unpickler(pickle._Unpickler):  # the one written in Python, whose instructions can be checked
    stack: list[Any]
    metastack: list[list[Any]]
    read: Callable[[int], bytes]

    def __init__(self, source: Source, map_location: MapLocation, allowed: dict[str, Any]) -> None:
        self._source, self._archive = source, Archive(source)
        super().__init__(io.BytesIO(self._archive.read("data.pkl").tobytes()))
        self._map_location, self._allowed = map_location, allowed
        self.guard = None if source.is_trusted else Guard(source, allowed.values())
        self._storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        path, is_torch = f"{module}.{name}", module.partition(".")[0] == "torch"
        if path in TORCH_NAMES:
            return TORCH_NAMES[path]
        if self._source.is_trusted:
            return (_layers.counterpart if is_torch else super().find_class)(module, name)
        if found := SAFE_NAMES.get(path) or self._allowed.get(path):
            return found
        if is_torch and (found := _layers.counterpart(module, name)) in self._allowed.values():
            return found
        raise Unreadable(
            f"it holds {path}, and restoring that could run any code. If you trust the file, "
            "pass weights_only=False, or list that name with minifw.serialization.safe_globals"
        )

    def persistent_load(self, pid: Any) -> Stored:
        _, element, key, location, count = pid
        if type(element) is not dtypes.dtype or not _rebuilding.is_count(count):
            raise Unreadable("it is damaged (a storage has no valid dtype and size)")
        if key not in self._storages:
            data = self._archive.read(f"data/{key}", count * element.itemsize, WIDEST_ELEMENT)
            moved = placed(from_numpy(data), location, self._map_location)
            if moved.dtype is not dtypes.uint8 or moved._storage.nbytes != data.size:
                raise TypeError("a map_location function may only change a tensor's device.")
            self._storages[key] = moved._storage
        return Stored(self._storages[key], element, self._source)

    def _load_build(self) -> None:
        target, state = self.stack[-2:]
        if not self._source.is_trusted and isinstance(target, np.ndarray | np.dtype):
            return _rebuilding.set_numpy_state(target, self.stack.pop())
        if _layers.is_pytorchs(target, state):
            return _layers.restore(target, self.stack.pop())
        super().load_build()  # type: ignore[misc]

    def _load_bytearray(self) -> None:
        """Python's own takes the memory before it looks for the bytes."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    _INSTRUCTIONS: ClassVar[Any] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: _load_build,
        pickle.BYTEARRAY8[0]: _load_bytearray,
    }
    dispatch: ClassVar[Any] = {
        code: _guarded(bytes([code]), run) for code, run in _INSTRUCTIONS.items()
    }


def load(source: Source, map_location: MapLocation, allowed: dict[str, Any]) -> Any:
    """`allowed` holds the user's additions to the list. A trusted source needs no list."""
    try:
        return _Unpickler(source, map_location, allowed).load()
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # a pickle can fail in any way
        raise Unreadable(f"restoring its content failed with {error!r}") from error
