"""The file: named arrays, and metadata with a version, the structure and a checksum."""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from minifw.core.dtypes import Array
from minifw.serialization._atomic import replacing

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


class Unreadable(Exception):
    """Why a file cannot be loaded: a clause that starts in lower case."""


def _checksum(structure: str, arrays: dict[str, Array]) -> str:
    crc = zlib.crc32(structure.encode())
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
    elif os.path.exists(f) and not os.path.isfile(f):  # a rename would remove a pipe or a device
        Path(f).write_bytes(safetensors.numpy.save(arrays, metadata))
    else:
        with replacing(f) as draft:
            try:
                safetensors.numpy.save_file(arrays, draft, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(f"save: cannot write {f}: {error}") from None


def _metadata(content: bytes) -> dict[str, str]:
    """Read the header, and name the causes that safetensors would only call invalid."""
    if not content:
        raise Unreadable("it is empty")
    if content[LENGTH_BYTES : LENGTH_BYTES + 1] not in (b"{", b""):
        if content.startswith((b"PK", b"\x80")):
            raise Unreadable("it is a zip archive or a pickle, such as torch.save writes")
        raise Unreadable("it is not a safetensors file")
    start = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    if len(content) < start:
        raise Unreadable(f"it is cut off within its header, after {len(content):,} bytes")
    try:
        header = json.loads(content[LENGTH_BYTES:start])
        metadata = dict(header.pop("__metadata__", None) or {})
        version = int(metadata.get("minifw.version", VERSION))
        size = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    except (ValueError, TypeError, LookupError, RecursionError):
        raise Unreadable("its header is damaged") from None
    if version > VERSION:
        raise Unreadable(
            f"it has format version {version}, and this minifw reads up to {VERSION}, "
            "so upgrade minifw"
        )
    if len(content) < size:
        raise Unreadable(f"it is cut off, with {len(content):,} of its {size:,} bytes")
    return metadata


def read(f: File) -> tuple[str | None, dict[str, Array]]:
    """The structure, which files from other tools lack, and the arrays."""
    content = Path(f).read_bytes() if isinstance(f, str | os.PathLike) else f.read()
    metadata = _metadata(content)
    try:
        entries = dict(safetensors.deserialize(content))
    except safetensors.SafetensorError as error:
        raise Unreadable(f"it is damaged ({error})") from None
    arrays = {}
    for name, entry in sorted(entries.items()):
        if entry["dtype"] not in DTYPES:
            raise Unreadable(f"{name!r} has the dtype {entry['dtype']}, which minifw lacks")
        arrays[name] = np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
    if not any(key.startswith("minifw.") for key in metadata):
        return None, arrays
    try:
        for name in json.loads(metadata.get("minifw.complex", "[]")):
            arrays[name] = arrays[name].view(np.result_type(arrays[name], np.complex64))[..., 0]
    except (ValueError, TypeError, LookupError, RecursionError):
        raise Unreadable("its list of complex arrays is damaged") from None
    structure = metadata.get("minifw.structure", "")
    if metadata.get("minifw.crc32") != _checksum(structure, arrays):
        raise Unreadable("it is damaged (its content does not match its checksum)")
    return structure, arrays
