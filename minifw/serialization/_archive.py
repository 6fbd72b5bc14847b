"""PyTorch's zip archive: one folder, with a pickle and a record for each storage."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from minifw.core.dtypes import Array
from minifw.serialization._source import Source, Unreadable

ALIGNMENT = 64  # of a record's data, so that it can be mapped
HEADER = struct.Struct("<26xHH")  # before each record; it ends in the lengths of two more fields
ZIP64_FIELD_BYTES = 20
PADDING_FIELD = struct.Struct("<2sH")
NEWEST_VERSION = 10  # that PyTorch 2.13 reads
UNPACKED_AT_A_TIME = 2**20


def write(file: BinaryIO, pickled: bytes, storages: Iterable[Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: Any) -> None:
            info = zipfile.ZipInfo(f"archive/{name}")
            is_large = len(data) > zipfile.ZIP64_LIMIT
            start = archive.start_dir + HEADER.size + len(info.filename) + PADDING_FIELD.size
            padding = -(start + is_large * ZIP64_FIELD_BYTES) % ALIGNMENT
            info.extra = PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=is_large) as record:
                record.write(data)

        add("data.pkl", pickled)
        add("byteorder", b"little")
        for key, storage in enumerate(storages):
            add(f"data/{key}", storage.data)
        add("version", b"3\n")


class Archive:
    def __init__(self, source: Source) -> None:
        self._source = source
        try:
            self._zip = zipfile.ZipFile(source.file)
        except zipfile.BadZipFile as error:
            raise Unreadable(f"it is cut off, or its zip directory is damaged ({error})") from None
        self._records = {x.filename.partition("/")[2]: x for x in self._zip.infolist()}
        for name in {"version", ".data/version"} & self._records.keys():
            stated = self.read(name).tobytes().strip()
            if stated.isdigit() and (version := int(stated)) > NEWEST_VERSION:
                raise Unreadable(
                    f"it has PyTorch's format version {version}, and this minifw reads up to "
                    f"{NEWEST_VERSION}, so upgrade minifw"
                )
        if "data.pkl" not in self._records:
            raise Unreadable("it is a zip archive, but not one that torch.save wrote")
        if "constants.pkl" in self._records:
            raise Unreadable("it holds TorchScript. In PyTorch, save the model's state_dict()")
        if "byteorder" in self._records and self.read("byteorder").tobytes() != b"little":
            raise Unreadable("it was written on a big-endian machine")

    def _unpack(self, info: zipfile.ZipInfo) -> Array:
        # zipfile would unpack all of a record of any other method at once, whatever size it claims.
        if info.compress_type != zipfile.ZIP_DEFLATED and not self._source.is_trusted:
            raise Unreadable(
                f"{info.filename} is compressed by another method than deflate. "
                "If you trust the file, pass weights_only=False"
            )
        self._source.spend(info.file_size)
        data = bytearray()
        with self._zip.open(info) as record:
            while piece := record.read(UNPACKED_AT_A_TIME):
                data += piece
        if len(data) != info.file_size:
            raise Unreadable(f"it is damaged ({info.filename} is shorter than it claims)")
        return np.frombuffer(data, np.uint8)

    def read(self, name: str, nbytes: int | None = None, alignment: int = 1) -> Array:
        """A record, which must have `nbytes` if that is given."""
        if (info := self._records.get(name)) is None:
            raise Unreadable(f"it is damaged (its record {name} is missing)")
        if nbytes not in (None, info.file_size):
            raise Unreadable(f"it is damaged ({name} has {info.file_size} bytes, not {nbytes})")
        if info.compress_type != zipfile.ZIP_STORED:  # another tool has packed it again
            return self._unpack(info)
        source = self._source
        offset = info.header_offset - source.start
        offset += HEADER.size + sum(HEADER.unpack(source.peek(offset, HEADER.size)))
        data = source.take(offset, info.file_size, alignment)
        is_lazy = source.is_mapped and name.startswith("data/")
        # PyTorch writes 0 when it is told to compute no checksums.
        if info.CRC and not is_lazy and zlib.crc32(data.data) != info.CRC:
            raise Unreadable(f"it is damaged ({name} does not match its checksum)")
        return data
