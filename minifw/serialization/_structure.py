"""Between a nested object, and JSON that refers to named arrays. See docs/saving.md."""

from __future__ import annotations

import json
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from minifw._tensor import Tensor
from minifw.core.dtypes import BY_NAME, Array
from minifw.nn.parameter import Parameter
from minifw.ops.creation import from_numpy
from minifw.serialization._container import DTYPES
from minifw.serialization._placing import MapLocation, placed
from minifw.serialization._source import MAX_DEPTH, Unreadable

Keys: TypeAlias = tuple[object, ...]  # the way from the root to a value

PLAIN = (type(None), bool, int, float, str)


class Unstorable(TypeError):
    """safetensors cannot hold this value, though a pickle might."""


def _place(keys: Keys) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in keys)


class _Flattener:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._first_names: dict[Hashable, str] = {}

    def node(self, value: object, keys: Keys) -> Any:
        if len(keys) > MAX_DEPTH:
            raise ValueError(f"save: the object contains itself, or nests over {MAX_DEPTH} deep.")
        if type(value) in PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, keys)
        if type(value) in (np.ndarray, np.memmap):
            return {"array": self._store(np.asarray(value), keys)}
        if isinstance(value, np.generic):
            return {"scalar": self._store(np.asarray(value), keys)}
        if isinstance(value, dict):
            pairs = value.items()
            return {"dict": [[self._key(k, keys), self.node(v, (*keys, k))] for k, v in pairs]}
        if isinstance(value, list | tuple):
            items = [self.node(item, (*keys, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        advice = (
            "Save its state_dict(), or name the file .pt."
            if hasattr(value, "state_dict")
            else "Name the file .pt to save any object."
        )
        raise Unstorable(f"save: cannot store {_place(keys)}, a {type(value).__name__}. {advice}")

    def _key(self, key: object, keys: Keys) -> object:
        if type(key) not in PLAIN:
            raise Unstorable(
                f"save: {_place(keys)} has a key of type {type(key).__name__}. "
                "Use strings or Python numbers."
            )
        return key

    def _store(self, array: Array, keys: Keys) -> str:
        if array.dtype not in DTYPES.values():
            raise Unstorable(f"save: cannot store {_place(keys)}, of NumPy's dtype {array.dtype}.")
        name = ".".join(map(str, keys)).encode(errors="replace").decode() if keys else "value"
        while name in self.arrays or name == "__metadata__":
            name += "'"
        self.arrays[name] = np.asarray(array, order="C")
        return name

    def _tensor(self, tensor: Tensor, keys: Keys) -> dict[str, Any]:
        # A tied tensor is stored under each of its names, for the sake of other tools.
        elements = tensor._storage, tensor._layout, tensor._offset
        tied = self._first_names.get(elements)
        name = self._store(tensor.numpy(force=True) if tied is None else self.arrays[tied], keys)
        self._first_names.setdefault(elements, name)
        if (first := self._first_names.setdefault(id(tensor), name)) != name:
            return {"same": first}
        return {
            "tensor": tied or name,
            "name": name,
            "device": str(tensor.device),
            "parameter": isinstance(tensor, Parameter),
            "requires_grad": tensor.requires_grad,
        }


def flatten(obj: object) -> tuple[str, dict[str, Array]]:
    flattener = _Flattener()
    return json.dumps(flattener.node(obj, ()), separators=(",", ":")), flattener.arrays


class _Builder:
    def __init__(self, arrays: dict[str, Array], map_location: MapLocation) -> None:
        self._arrays, self._map_location = arrays, map_location
        self._elements: dict[str, Tensor] = {}
        self._tensors: dict[str, Tensor] = {}

    def value(self, node: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise Unreadable(f"its structure nests over {MAX_DEPTH} deep")
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return [self.value(item, depth + 1) for item in node]
            case {"tuple": list(items)}:
                return tuple(self.value(items, depth))
            case {"dict": list(pairs)}:
                return {key: self.value(item, depth + 1) for key, item in pairs}
            case {"array": str(name)}:
                return self._arrays[name]
            case {"scalar": str(name)}:
                return self._arrays[name][()]
            case {"same": str(name)}:
                return self._tensors[name]
            case {"tensor": str(source), "name": str(name), "device": str(device)}:
                data = self.placed(source, device).detach()
                if node["requires_grad"] and not (data.is_floating_point() or data.is_complex()):
                    raise ValueError("integers require grad")
                tensor = Parameter(data, False) if node["parameter"] else data
                self._tensors[name] = tensor.requires_grad_(bool(node["requires_grad"]))
                return tensor
        raise ValueError("unknown node")

    def placed(self, name: str, saved: str) -> Tensor:
        if name not in self._elements:
            if (element := self._arrays[name].dtype).name not in BY_NAME:
                raise Unreadable(f"{name!r} has the dtype {element}, which minifw lacks")
            self._elements[name] = placed(from_numpy(self._arrays[name]), saved, self._map_location)
        return self._elements[name]


def rebuild(structure: str | None, arrays: dict[str, Array], map_location: MapLocation) -> Any:
    builder = _Builder(arrays, map_location)
    if structure is None:
        return {name: builder.placed(name, "cpu") for name in arrays}
    try:
        return builder.value(json.loads(structure))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Unreadable(f"its structure is damaged ({error!r})") from None
