"""A file of token ids, mapped into memory instead of read."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from minifw.cli._errors import UserError
from minifw.core.dtypes import Array

SUFFIXES = (".bin", ".npy")
SAMPLE_PLACES, SAMPLE_RUN = 64, 4096
LLMC_MAGIC, LLMC_HEADER_BYTES = (20240520).to_bytes(4, "little"), 1024


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def spread_sample(ids: Array) -> Array:
    """All the ids or, of many, evenly spaced runs from the first to the last."""
    if len(ids) <= SAMPLE_PLACES * SAMPLE_RUN:
        return np.array(ids)
    starts = np.arange(SAMPLE_PLACES) * (len(ids) - SAMPLE_RUN) // (SAMPLE_PLACES - 1)
    return np.concatenate([ids[start : start + SAMPLE_RUN] for start in starts])


def _map_npy(path: Path) -> Array:
    try:
        ids: Array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise UserError(f"{path} is not a whole .npy file of integers ({error}).") from None
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        raise UserError(
            f"{path} holds {ids.dtype} of shape {ids.shape}, but a token file is integers in "
            "one dimension."
        )
    return ids


def _map_bin(path: Path) -> Array:
    with path.open("rb") as file:
        start = file.read(2**16)
    advice = "a .bin file is 16-bit token ids, and other integers go in a .npy file"
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        raise UserError(f"{path} is in NumPy's format; rename it to end in .npy.")
    if start and start.isascii() and b"\0" not in start:
        raise UserError(f"{path} looks like text; {advice}.")
    offset = LLMC_HEADER_BYTES if start.startswith(LLMC_MAGIC) else 0
    size = path.stat().st_size - offset
    if size <= 0 or size % 2:
        raise UserError(f"{path} is empty or cut off; {advice}.")
    ids = np.memmap(path, "<u2", "r", offset)
    low, high = ids[0 : 2**15 : 2], ids[1 : 2**15 : 2]
    # Read as 16 bits, wider ids alternate with their upper halves, which are zero or nearly so.
    if high.size and high.max() < min(4, low.max()) and 2 * np.count_nonzero(high) < high.size:
        raise UserError(f"{path} looks like ids of 32 or 64 bits; {advice}.")
    return ids


def map_tokens(path: Path) -> Array:
    try:
        ids = _map_npy(path) if path.suffix.lower() == ".npy" else _map_bin(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    if not len(ids):
        raise UserError(f"{path} is empty.")
    return ids
