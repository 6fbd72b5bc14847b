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
RUN_SHIFT, RECTANGLE_SHIFT = 10, 11  # log2 of a tile's packs, or of its elements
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
    return [*outer, packs], ceil_div(piece.numel // vector, 1 << RUN_SHIFT), 0


def _as_rectangles(piece: Piece, vector: int) -> tuple[list[Dimension], int, int]:
    """Like `_as_run`. A tile is long and thin if the piece is."""
    *outer, columns = piece.dims
    rows = outer.pop(-1 if piece.dense_dim is None else piece.dense_dim)
    row_bits, column_bits = ((dim.size - 1).bit_length() for dim in (rows, columns))
    shift = min(column_bits, max(USUAL_COLUMN_SHIFT, RECTANGLE_SHIFT - row_bits))
    tiles = ceil_div(rows.size, 1 << RECTANGLE_SHIFT - shift) * ceil_div(columns.size, 1 << shift)
    return [*outer, rows, columns], tiles * math.prod(dim.size for dim in outer), shift


def _vector(pieces: Sequence[Piece], aligned: bool, itemsize: int) -> int:
    multiples = [offset for piece in pieces for _, offset in piece.ends]
    for *outer, last in (piece.dims for piece in pieces):
        aligned &= last.source_step == last.target_step == 1
        multiples += [last.size, *(step for _, *steps in outer for step in steps)]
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
    vector = 1 if transposes else _vector(pieces, signature.aligned, element.itemsize)
    tile_shift = RECTANGLE_SHIFT if transposes else RUN_SHIFT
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
        TILE=1 << tile_shift,
        TILE_SHIFT=tile_shift,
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
