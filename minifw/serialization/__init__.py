"""`save` and `load`: nested tensors and plain values in one safetensors file, never a pickle."""

from __future__ import annotations

import os
from typing import Any, BinaryIO

from minifw.core.missing import module_getattr
from minifw.serialization import _container, _structure
from minifw.serialization._structure import MapLocation

__all__ = ["load", "save"]
__getattr__ = module_getattr(__name__)


def save(obj: object, f: str | os.PathLike[str] | BinaryIO) -> None:
    """Write tensors, NumPy arrays, numbers, strings and None, nested in dicts, lists and tuples.

    A path holds either its old content or all of the new, whatever happens meanwhile.
    """
    _container.write(f, *_structure.flatten(obj))


def load(
    f: str | os.PathLike[str] | BinaryIO,
    map_location: MapLocation = None,
    *,
    weights_only: bool = True,
) -> Any:
    """Read what `save` wrote, or any safetensors file as a dict of tensors.

    Tensors return to the devices they were saved from, unless `map_location` names another: a
    device, a dict from saved names to devices, or a function of a CPU tensor and the saved name.
    No code in a file is ever run, whatever `weights_only` says.
    """
    try:
        return _structure.rebuild(*_container.read(f), map_location)
    except _container.Unreadable as error:
        name = f if isinstance(f, str | os.PathLike) else getattr(f, "name", "the given file")
        raise RuntimeError(f"load: cannot read {name}: {error}.") from None
