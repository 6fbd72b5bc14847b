"""Reading a checkpoint's pickle, through an allow-list unless the caller trusts the file."""

from __future__ import annotations

import io
import pickle
from typing import Any, ClassVar

import numpy as np

from minifw.core import dtypes
from minifw.core.storage import Storage
from minifw.ops.creation import from_numpy
from minifw.serialization import _layers, _rebuilding
from minifw.serialization._archive import Archive
from minifw.serialization._placing import MapLocation, placed
from minifw.serialization._rebuilding import OPEN_CLASSES, SAFE_NAMES, TORCH_NAMES, Stored
from minifw.serialization._source import Source, Unreadable

WIDEST_ELEMENT = 16  # bytes


class _Unpickler(pickle._Unpickler):  # the one written in Python, since BUILD can be checked
    stack: list[Any]

    def __init__(
        self, archive: Archive, map_location: MapLocation, allowed: dict[str, Any] | None
    ) -> None:
        super().__init__(io.BytesIO(archive.read("data.pkl").tobytes()))
        self._archive, self._map_location, self._allowed = archive, map_location, allowed
        self._storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        path, is_torch = f"{module}.{name}", module.partition(".")[0] == "torch"
        if path in TORCH_NAMES:
            return TORCH_NAMES[path]
        if self._allowed is None:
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
        return Stored(self._storages[key], element)

    def _load_build(self) -> None:
        """Setting the state of a class, a function or a tensor would get round the list."""
        target, state = self.stack[-2:]
        if self._allowed is not None:
            if isinstance(target, np.ndarray | np.dtype):
                return _rebuilding.set_numpy_state(target, self.stack.pop())
            if type(target) not in (*OPEN_CLASSES, *self._allowed.values()):
                raise Unreadable(f"it tries to change a {type(target).__name__}")
        if _layers.is_pytorchs(target, state):
            return _layers.restore(target, self.stack.pop())
        super().load_build()  # type: ignore[misc]

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _load_build}


def load(source: Source, map_location: MapLocation, allowed: dict[str, Any] | None) -> Any:
    """`allowed` holds the user's additions to the list. With None, there is no list."""
    try:
        return _Unpickler(Archive(source), map_location, allowed).load()
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # a pickle can fail in any way
        raise Unreadable(f"restoring its content failed with {error!r}") from error
