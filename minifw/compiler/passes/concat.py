"""Tensors that are each permuted and flattened, and then joined."""

from __future__ import annotations

import math

from minifw._tensor import Tensor
from minifw.compiler.graph import Node
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.compiler.places import Place
from minifw.core.layout import Shape
from minifw.ops.concat import transpose_flatten_concat
from minifw.ops.elementwise import COPY
from minifw.ops.joining import CAT


def _cut(shape: Shape, rows: int) -> int | None:
    """How many leading dimensions have `rows` elements between them."""
    return next((cut for cut in range(len(shape) + 1) if math.prod(shape[:cut]) == rows), None)


def _flattening_copy(match: Match, cat: Node, index: int, rows: int) -> Node | None:
    """The copy that a permuted tensor needed to be reshaped into this part."""
    part = cat.inputs[index].layout

    def fits(node: Node) -> bool:
        if node.op is not COPY or type(node.inputs[0]) is not Place:
            return False
        source, copied = node.inputs[0].layout, node.outputs[0].layout
        reorders = not source.is_contiguous and copied.is_contiguous and part.is_contiguous
        is_whole = source.dtype is copied.dtype and source.shape == copied.shape
        return reorders and is_whole and _cut(source.shape, rows) is not None

    return match._viewed_producer(cat, index, fits)


def _joined(parts: list[Tensor], rows: int) -> Tensor:
    """Side by side as matrices of `rows` rows. Sizes of one give them the same axes."""
    halves = [(x.shape[: _cut(x.shape, rows)], x.shape[_cut(x.shape, rows) :]) for x in parts]
    before, after = (max(map(len, side)) for side in zip(*halves, strict=True))
    padded = [
        x.view(*[1] * (before - len(head)), *head, *tail, *[1] * (after - len(tail)))
        for x, (head, tail) in zip(parts, halves, strict=True)
    ]
    return transpose_flatten_concat(padded, range(before + after), before, 1)


class TransposeFlattenConcat(Pass):
    """Two or more of (permute, flatten), then cat. Its other parts are read as they are."""

    name = "transpose_flatten_concat"
    _kernel = "join_pieces"

    def rewrite(self, node: Node, match: Match) -> bool:
        whole = node.outputs[0].layout
        if node.op is not CAT or not whole.numel:
            return False
        if any(x.layout.dtype is not whole.dtype for x in node.inputs):
            return False
        rows = math.prod(whole.shape[: node.settings["dim"]])
        copies = [_flattening_copy(match, node, index, rows) for index in range(len(node.inputs))]
        found = [copy for copy in copies if copy is not None]

        def fused() -> Tensor:
            pairs = zip(match.inputs(node), copies, strict=True)
            parts = [part if copy is None else match.inputs(copy)[0] for part, copy in pairs]
            return _joined(parts, rows).view(whole.shape)

        return len(found) > 1 and match.replace([node, *found], fused)
