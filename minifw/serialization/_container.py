"""The file: named arrays, and metadata with a version, the structure and a checksum."""

from __future__ import annotations

import json
import math
import operator
import os
import re
import zlib
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from minifw.core.dtypes import Array
from minifw.serialization._atomic import is_replaceable, replacing
from minifw.serialization._source import MAX_DIMENSIONS, Source, Unreadable

File: TypeAlias = str | os.PathLike[str] | BinaryIO

VERSION = 2  # a file without complex arrays is written as version 1, which every release opens
LENGTH_BYTES = 8  # the file opens with the length of its JSON header
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "C128": np.dtype(np.complex128),  # not in safetensors, so `write` stores pairs of floats
}


def _checksum(structure: str, arrays: dict[str, Array]) -> str:
    crc = zlib.crc32(structure.encode(errors="replace"))
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def write(f: File, structure: str, arrays: dict[str, Array]) -> None:
    """`arrays` must be contiguous: safetensors ignores strides."""
    pairs = {
        name: array[..., None].view(array.real.dtype)
        for name, array in arrays.items()
        if array.dtype.kind == "c"
    }
    metadata = {
        "format": "pt",  # tells other tools that names and layouts are PyTorch's
        "minifw.version": str(VERSION if pairs else 1),
        "minifw.structure": structure,
        "minifw.crc32": _checksum(structure, arrays),
    }
    if pairs:
        metadata["minifw.complex"], arrays = json.dumps(list(pairs)), arrays | pairs
    if not isinstance(f, str | os.PathLike):
        f.write(safetensors.numpy.save(arrays, metadata))
    elif not is_replaceable(f):
        Path(f).write_bytes(safetensors.numpy.save(arrays, metadata))
    else:
        with replacing(f) as draft:
            try:
                safetensors.numpy.save_file(arrays, draft, metadata)
            except safetensors.SafetensorError as error:
                if code := re.search(r"os error (\d+)", str(error)):  # as Rust spells errno
                    raise OSError(int(code[1]), os.strerror(int(code[1])), os.fspath(f)) from None
                raise OSError(f"save: cannot write {f}: {error}") from None


def is_zip(source: Source) -> bool:
    return source.peek(0, 4) == b"PK\x03\x04"


def _header(source: Source) -> tuple[dict[str, str], dict[str, Any], int]:
    """The metadata, the arrays' entries, and where their data starts."""
    opening = source.peek(0, 64)
    if opening[LENGTH_BYTES : LENGTH_BYTES + 1] not in (b"{", b""):
        if opening.startswith(b"\x80"):
            raise Unreadable(
                "it is a plain pickle, or in the legacy format that torch.save wrote before "
                "PyTorch 1.6. Load it in PyTorch and save it again"
            )
        if opening.startswith(b"version https://git-lfs"):
            raise Unreadable("it is only a Git LFS pointer. Fetch the file with `git lfs pull`")
        raise Unreadable("it is not a safetensors file or a PyTorch checkpoint")
    start = LENGTH_BYTES + int.from_bytes(opening[:LENGTH_BYTES], "little")
    if source.size < start:
        raise Unreadable(f"it is cut off within its header, after {source.size:,} bytes")
    try:
        entries = json.loads(source.peek(LENGTH_BYTES, start - LENGTH_BYTES))
        metadata = dict(entries.pop("__metadata__", None) or {})
        version = int(metadata.get("minifw.version", VERSION))
        if not all(type(value) is str for key, value in metadata.items() if "minifw." in key):
            raise TypeError
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise Unreadable("its header is damaged") from None
    if version > VERSION:
        raise Unreadable(
            f"it has format version {version}, and this minifw reads up to {VERSION}, "
            "so upgrade minifw"
        )
    return metadata, entries, start


def _arrays(source: Source, entries: dict[str, Any], start: int) -> dict[str, Array]:
    """The library's own reader would hold the file and a copy of it."""
    arrays, position = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in DTYPES:
            raise Unreadable(f"{name!r} has the dtype {entry['dtype']}, which minifw lacks")
        element, shape = DTYPES[entry["dtype"]], entry["shape"]
        if len(shape) > MAX_DIMENSIONS:
            raise Unreadable(f"{name!r} has over {MAX_DIMENSIONS} dimensions")
        nbytes = math.prod(map(operator.index, shape)) * element.itemsize
        if min(shape, default=0) < 0 or entry["data_offsets"] != [position, position + nbytes]:
            raise Unreadable(f"it is damaged (the shape and offsets of {name!r} disagree)")
        data = source.take(start + position, nbytes, element.itemsize)
        arrays[name], position = data.view(element).reshape(shape), position + nbytes
    if start + position != source.size:
        raise Unreadable("it is damaged (there are bytes after its last array)")
    return dict(sorted(arrays.items()))


def read(source: Source) -> tuple[str | None, dict[str, Array]]:
    """The structure, which files from other tools lack, and the arrays."""
    metadata, entries, start = _header(source)
    try:
        arrays = _arrays(source, entries, start)
    except (ValueError, TypeError, LookupError):
        raise Unreadable("its header is damaged") from None
    if not any(key.startswith("minifw.") for key in metadata):
        return None, arrays
    try:
        for name in json.loads(metadata.get("minifw.complex", "[]")):
            arrays[name] = arrays[name].view(np.result_type(arrays[name], np.complex64))[..., 0]
    except (ValueError, TypeError, LookupError, RecursionError):
        raise Unreadable("its list of complex arrays is damaged") from None
    structure = metadata.get("minifw.structure", "")
    if not source.is_mapped and metadata.get("minifw.crc32") != _checksum(structure, arrays):
        raise Unreadable("it is damaged (its content does not match its checksum)")
    return structure, arrays
