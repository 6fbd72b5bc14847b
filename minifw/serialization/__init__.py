"""`save` and `load`, in safetensors or in PyTorch's format. See docs/saving.md."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from minifw.core.missing import module_getattr
from minifw.serialization import _container, _structure
from minifw.serialization._atomic import writing
from minifw.serialization._placing import MapLocation
from minifw.serialization._source import Source, Unreadable

__all__ = ["add_safe_globals", "load", "safe_globals", "save"]
__getattr__ = module_getattr(__name__)

_PYTORCH_SUFFIXES = frozenset({".pt", ".pth", ".ckpt", ".bin", ".tar", ".th", ".pkl"})
_allowed: list[tuple[str, Any]] = []


def _name_of(f: object) -> str:
    name = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "the given file"


def save(obj: object, f: str | os.PathLike[str] | BinaryIO) -> None:
    """Write tensors, or anything that holds them, to a path or a binary file.

    A name such as `ckpt.pt` gets PyTorch's format. Any other gets safetensors, if that can hold
    `obj`. A path holds either its old content or all of the new, whatever happens meanwhile.
    """
    _save(obj, f, prefers_safetensors=True)


def _save(obj: object, f: str | os.PathLike[str] | BinaryIO, *, prefers_safetensors: bool) -> None:
    suffixes = Path(_name_of(f).lower()).suffixes
    needs_safetensors = suffixes[-1:] == [".safetensors"]
    if needs_safetensors or (prefers_safetensors and _PYTORCH_SUFFIXES.isdisjoint(suffixes)):
        try:
            return _container.write(f, *_structure.flatten(obj))
        except _structure.Unstorable:
            if needs_safetensors:
                raise
    from minifw.serialization import _archive, _pickling

    content = _pickling.dumps(obj)
    with writing(f) as file:
        _archive.write(file, *content)


def load(
    f: str | os.PathLike[str] | BinaryIO,
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = True,
    mmap: bool | None = False,
) -> Any:
    """Read what `save` or `torch.save` wrote, or any safetensors file as a dict of tensors.

    Tensors return to the devices they were saved from, unless `map_location` names another: a
    device, a dict from saved names to devices, or a function of a CPU tensor and the saved name.
    With `mmap`, a tensor's bytes are read when they are used. A file can run code only if
    `weights_only` is False, which arbitrary classes need.
    """
    is_path = isinstance(f, str | os.PathLike)
    if mmap and not is_path:
        raise ValueError("load: mmap=True needs a path, not an open file.")
    try:
        with (
            open(f, "rb") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file
        ):
            source = Source(file, bool(mmap), weights_only is not None and not weights_only)
            if not _container.is_zip(source):
                return _structure.rebuild(*_container.read(source), map_location)
            from minifw.serialization import _unpickling

            return _unpickling.load(source, map_location, dict(_allowed))
    except Unreadable as error:
        raise RuntimeError(f"load: cannot read {_name_of(f)}: {error}.") from error.__cause__


def _entries(given: Iterable[Any]) -> list[tuple[str, Any]]:
    return [
        (x[1], x[0]) if isinstance(x, tuple) else (f"{x.__module__}.{x.__qualname__}", x)
        for x in given
    ]


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` use these classes and functions. `(cls, "module.Name")` gives a file's name."""
    _allowed.extend(_entries(safe_globals))


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """As `add_safe_globals`, within a `with` block."""
    entries = _entries(safe_globals)
    _allowed.extend(entries)
    try:
        yield
    finally:
        for entry in entries:
            _allowed.remove(entry)
