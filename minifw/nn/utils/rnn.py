"""Batches of sequences that differ in length: padded, or packed without the padding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minifw._tensor import Tensor
from minifw.core.dtypes import Array
from minifw.core.missing import module_getattr
from minifw.ops.creation import tensor
from minifw.ops.joining import cat

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
]
__getattr__ = module_getattr(__name__)


class PackedSequence(NamedTuple):
    """`data` holds step 0 of all sequences, longest first, then step 1 of those that have one, and
    so on. `batch_sizes` counts each step's rows, and stays on the CPU.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        data = self.data.to(*args, **kwargs)
        orders = (None if order is None else order.to(data.device) for order in self[2:])
        return PackedSequence(data, self.batch_sizes, *orders)

    def cpu(self) -> PackedSequence:
        return self.to("cpu")

    def cuda(self) -> PackedSequence:
        return self.to("cuda")


def _occupied(batch_sizes: Array) -> Array:
    """Which places of a padded (time, batch) hold data, with the longest sequence first."""
    return np.arange(batch_sizes[0]) < batch_sizes[:, None]


def _spread(rows: Tensor, places: Array, padding_value: float) -> Tensor:
    """rows[places], where place -1 is padding."""
    extended = cat([rows, rows.new_full((1, *rows.shape[1:]), padding_value)])
    index = tensor(places.ravel() % len(extended), device=rows.device)
    return extended.index_select(0, index).view(*places.shape, *rows.shape[1:])


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Tensors of (length, ...) as one of (longest, batch, ...)."""
    parts = list(sequences)
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side is 'left' or 'right', not {padding_side!r}.")
    if len({x.shape[1:] for x in parts}) != 1 or not all(x.ndim for x in parts):
        raise RuntimeError(
            "pad_sequence: expected tensors that differ only in their first size, but got "
            f"{[tuple(x.shape) for x in parts]}."
        )
    lengths = np.array([[len(x)] for x in parts])
    occupied = np.arange(lengths.max()) < lengths
    occupied = occupied[:, ::-1] if padding_side == "left" else occupied
    places = np.where(occupied, occupied.cumsum().reshape(occupied.shape) - 1, -1)
    return _spread(cat(parts), places if batch_first else places.T, padding_value)


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Drop the padding of (time, batch, ...). With `enforce_sorted`, the longest come first."""
    op = "pack_padded_sequence"
    counts = np.array(lengths.tolist() if isinstance(lengths, Tensor) else [*map(int, lengths)])
    padded = input.transpose(0, 1) if batch_first else input
    if counts.shape != padded.shape[1:2] or not counts.size:
        raise RuntimeError(
            f"{op}: expected one length per sequence, but got lengths of shape {counts.shape} for "
            f"input {tuple(input.shape)} with batch_first={batch_first}."
        )
    if not 0 < counts.min() <= counts.max() <= len(padded) or (counts % 1).any():
        raise RuntimeError(
            f"{op}: lengths must be whole numbers from 1 to the input's {len(padded)} steps, "
            f"but run from {counts.min()} to {counts.max()}."
        )
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise RuntimeError(f"{op}: lengths must not increase. Sort, or pass enforce_sorted=False.")
    order = np.argsort(-counts, kind="stable")
    batch_sizes = (np.arange(counts.max())[:, None] < counts).sum(1)
    times, ranks = _occupied(batch_sizes).nonzero()
    index = tensor(times * len(counts) + order[ranks], device=input.device)
    orders = () if enforce_sorted else (order, np.argsort(order))
    return PackedSequence(
        padded.flatten(0, 1).index_select(0, index),
        tensor(batch_sizes),
        *(tensor(each, device=input.device) for each in orders),
    )


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = [len(x) for x in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch in its first order, and its lengths on the CPU."""
    occupied = _occupied(sequence.batch_sizes.numpy())
    if total_length is not None and total_length < len(occupied):
        raise ValueError(
            f"pad_packed_sequence: total_length is {total_length}, but the longest sequence has "
            f"{len(occupied)} steps."
        )
    places = np.full((total_length or len(occupied), occupied.shape[1]), -1)
    places[: len(occupied)][occupied] = np.arange(len(sequence.data))
    if sequence.sorted_indices is not None:
        places = places[:, np.argsort(sequence.sorted_indices.tolist())]
    padded = _spread(sequence.data, places.T if batch_first else places, padding_value)
    return padded, tensor((places >= 0).sum(0))
