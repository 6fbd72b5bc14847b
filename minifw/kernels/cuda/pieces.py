"""Launches pieces.cu: joining many tensors into one, and splitting one into many.

The setting `places` gives each part's layout within the whole, and its offset there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout, merge_dims
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, index_type, strides_fields, vector_width
from minifw.kernels.shaping import ceil_div, tensors_of

ARGUMENT_WORDS = 512  # 4 KB
FEW_PIECES = 8  # a short list gets a kernel of its own, whose arguments are quicker to pack
TILE = 1024  # packs
SMALLEST_AREA = 2048  # elements of a tile that transposes
USUAL_COLUMN_SHIFT = 6


class Dimension(NamedTuple):
    size: int
    source_step: int
    target_step: int


class Piece(NamedTuple):
    ends: tuple[tuple[int, int], ...]  # source and target: which argument, and the offset from it
    dims: list[Dimension]  # at least two, in the order that the target is stored in

    @property
    def numel(self) -> int:
        return math.prod(dim.size for dim in self.dims)

    @property
    def dense_dim(self) -> int | None:
        """The dimension along which the source is dense, unless that is the last."""
        steps = [dim.source_step for dim in self.dims]
        return steps.index(1) if 1 in steps and steps[-1] > 1 else None


def _dimensions(source: Layout, target: Layout) -> list[Dimension]:
    source, target = source.permuted(target.order), target.permuted(target.order)
    sizes, steps = merge_dims(target.shape, [source.strides, target.strides])
    return _padded(list(map(Dimension, sizes, *steps)), 2)


def _padded(dims: Sequence[Dimension], rank: int) -> list[Dimension]:
    return [Dimension(1, 0, 0)] * (rank - len(dims)) + list(dims)


def _as_run(piece: Piece, vector: int) -> tuple[list[Dimension], int, int]:
    """The kernel's dimensions, the number of tiles, and the column shift."""
    *outer, (size, source_step, target_step) = piece.dims
    packs = Dimension(size // vector, source_step * vector, target_step * vector)
    return [*outer, packs], ceil_div(piece.numel // vector, TILE), 0


def _area_shift(vector: int) -> int:
    return max(TILE * vector, SMALLEST_AREA).bit_length() - 1


def _rows_and_columns_last(piece: Piece) -> Piece:
    *outer, columns = piece.dims
    rows = outer.pop(-1 if piece.dense_dim is None else piece.dense_dim)
    return piece._replace(dims=[*outer, rows, columns])


def _as_rectangles(piece: Piece, vector: int) -> tuple[list[Dimension], int, int]:
    """Like `_as_run`. A tile is long and thin if the piece is."""
    *outer, rows, columns = piece.dims
    row_bits, column_bits = ((dim.size - 1).bit_length() for dim in (rows, columns))
    area_shift = _area_shift(vector)
    shift = min(column_bits, max(USUAL_COLUMN_SHIFT, area_shift - row_bits))
    tiles = ceil_div(rows.size, 1 << area_shift - shift) * ceil_div(columns.size, 1 << shift)
    return piece.dims, tiles * math.prod(dim.size for dim in outer), shift


def _vector(pieces: Sequence[Piece], aligned: bool, itemsize: int, transposes: bool) -> int:
    multiples = [offset for piece in pieces for _, offset in piece.ends]
    for piece in pieces:
        sizes, *sides = map(list, zip(*piece.dims, strict=True))
        for steps, packed_dim in zip(sides, (-2 if transposes else -1, -1), strict=True):
            aligned &= steps.pop(packed_dim) == 1
            multiples += [sizes[packed_dim], *steps]
    return vector_width(aligned, itemsize, multiples)


def _plan(backend: CudaBackend, signature: Signature, pieces: Sequence[Piece]) -> Plan | None:
    tensors = tensors_of(signature)
    element = tensors[0].dtype
    if any(x.dtype is not element for x in tensors):
        return None
    rank = max(len(piece.dims) for piece in pieces)
    piece_words = 3 + 3 * rank
    capacity = FEW_PIECES if len(pieces) <= FEW_PIECES else ARGUMENT_WORDS
    capacity = min(capacity, ARGUMENT_WORDS // (2 + piece_words))
    transposes = max(pieces, key=lambda piece: piece.numel).dense_dim is not None
    if transposes:
        pieces = list(map(_rows_and_columns_last, pieces))
    vector = _vector(pieces, signature.aligned, element.itemsize, transposes)
    kernel = Kernel(
        backend,
        "pieces",
        THREADS,
        T=element,
        Index=index_type(*tensors),
        RANK=rank,
        CAPACITY=capacity,
        TRANSPOSES=transposes,
        VECTOR=vector,
        TILE=(1 << _area_shift(vector)) // vector if transposes else TILE,
        AREA_SHIFT=_area_shift(vector),
    )

    batches = []
    for start in range(0, len(pieces), capacity):
        members, blocks, fields = pieces[start : start + capacity], 0, list[int]()
        for piece in members:
            dims, tiles, shift = (_as_rectangles if transposes else _as_run)(piece, vector)
            sizes, *steps = zip(*_padded(dims, rank), strict=True)
            fields += [blocks, piece.numel // vector, shift, *strides_fields(sizes, steps)]
            blocks += tiles
        unused = capacity - len(members)
        ends = [(i, offset * element.itemsize) for piece in members for i, offset in piece.ends]
        batches.append((blocks, ends, [0, 0] * unused + fields + [blocks] * piece_words * unused))

    def launch(arguments: Sequence[Any]) -> None:
        for blocks, ends, rest in batches:
            kernel(blocks, *[arguments[index] + shift for index, shift in ends], *rest)

    return Plan(launch, kernels=len(batches))


def plan_join(backend: CudaBackend, signature: Signature) -> Plan | None:
    parts = enumerate(zip(signature.inputs, signature.settings["places"], strict=True))
    pieces = [
        Piece(((index, 0), (len(signature.inputs), offset)), _dimensions(part, place))
        for index, (part, (place, offset)) in parts
        if part.numel
    ]
    return _plan(backend, signature, pieces)


def plan_split(backend: CudaBackend, signature: Signature) -> Plan | None:
    parts = enumerate(zip(signature.outputs, signature.settings["places"], strict=True), 1)
    pieces = [
        Piece(((0, offset), (index, 0)), _dimensions(place, part))
        for index, (part, (place, offset)) in parts
        if part.numel
    ]
    return _plan(backend, signature, pieces)


PLANNERS = {"join_pieces": plan_join, "split_pieces": plan_split}
