"""Attention written out by hand: a product, scales and masks, softmax, [dropout], a product."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minifw._tensor import Tensor
from minifw.compiler.graph import Node
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.compiler.passes.operands import behind, scaling_of
from minifw.compiler.places import Place, steps_of
from minifw.core import dtypes
from minifw.ops.arithmetic import ADD, SUB
from minifw.ops.attention import attend
from minifw.ops.comparison import MASKED_FILL, WHERE, where
from minifw.ops.dropout import DROPOUT
from minifw.ops.elementwise import COPY
from minifw.ops.matmul import MATMUL
from minifw.ops.softmax import SOFTMAX

HIDES = -9984.0  # -1e4 in bfloat16: a score this low has no weight beside any ordinary one


class Mask(NamedTuple):
    node: Node
    position: int
    fill: float | None  # what replaces a hidden score, or None if the mask is added
    hides_where: bool = True
    factor: float = 1.0  # its sign, times the scalings between it and the softmax

    def is_causal(self, match: Match, *, is_alone: bool) -> bool:
        """A finite value hides a score only while no other mask hides the rest of its row."""
        layout, (rows, columns) = self.node.inputs[self.position].layout, self.shape[-2:]
        is_one_matrix = not any(stride for _, stride in steps_of(layout)[:-2])
        if layout.shape[-2:] != (rows, columns) or not is_one_matrix:
            return False
        values = match.constant(self.node, self.position)
        if values is None:
            return False
        values = values[(0,) * (layout.ndim - 2)]
        added = values.astype(np.float64)
        if self.fill is not None:
            added = np.where(values == self.hides_where, self.fill, 0)
        is_hidden = added * self.factor <= (HIDES if is_alone else -math.inf)
        return bool(np.where(np.tri(rows, columns, dtype=bool), added == 0, is_hidden).all())

    @property
    def shape(self) -> tuple[int, ...]:
        """The scores'."""
        shape: tuple[int, ...] = self.node.outputs[0].layout.shape
        return shape

    @property
    def finite_fill(self) -> float | None:
        """As the softmax sees it."""
        return None if self.fill is None or self.fill == -math.inf else self.fill * self.factor


class Scores(NamedTuple):
    nodes: list[Node]  # the product first
    scale: float
    masks: list[Mask]


def _previous(match: Match, node: Node, index: int) -> Node | None:
    """The node behind an input, if both take it for the same contiguous stack of matrices."""
    found = match._maker(node, index)
    if found is None:
        return None
    made, read = found.outputs[0].layout, node.inputs[index].layout
    is_same = made.is_contiguous and read.is_contiguous and made.shape[-2:] == read.shape[-2:]
    return found if is_same and read.ndim >= 2 else None


def _readings(match: Match, node: Node) -> Iterator[tuple[int, float, Mask | None]]:
    """The ways to read a node as work on the scores: their input, a factor and a mask."""
    if scaling := scaling_of(match, node):
        yield *scaling, None
    elif node.op is MASKED_FILL and (fill := match._number(node, 2)) is not None:
        yield 0, 1.0, Mask(node, 1, fill)
    elif node.op is WHERE:
        for index in (1, 2):
            if (fill := match._number(node, index)) is not None:
                yield 3 - index, 1.0, Mask(node, 0, fill, index == 1)
    elif node.op is ADD and len(node.reads) == 2:
        yield from ((index, 1.0, Mask(node, 1 - index, None)) for index in (0, 1))
    elif node.op is SUB and len(node.reads) == 2:
        yield 0, 1.0, Mask(node, 1, None, factor=-1.0)


def _scores(match: Match, node: Node | None, factor: float = 1.0, depth: int = 8) -> Scores | None:
    if node is None or depth == 0 or not node.outputs[0].layout.dtype.is_floating_point:
        return None
    if node.op is MATMUL:
        return None if node.inputs[2] else Scores([node], factor, [])
    for index, own, mask in _readings(match, node):
        place = node.inputs[index]
        if type(place) is Place and place.layout.shape == node.outputs[0].layout.shape:
            inner = _scores(match, _previous(match, node, index), factor * own, depth - 1)
            if inner is not None:
                masks = [mask._replace(factor=mask.factor * factor)] if mask else []
                return Scores([*inner.nodes, node], inner.scale, inner.masks + masks)
    return None


def _objection(masks: Sequence[Mask], every: Sequence[Mask]) -> tuple[Mask, str] | None:
    """What keeps these masks, none of them causal, from becoming one."""
    for mask in masks:
        if mask.finite_fill and any(x.finite_fill != mask.finite_fill for x in every):
            return mask, "it fills with a finite value beside another kind of mask; fill with -inf"
        if mask.fill is not None and not mask.fill * mask.factor <= HIDES:
            return mask, "its fill is too high to hide a score; fill with -inf"
        if mask.shape != masks[0].shape:
            return mask, "two masks see the scores in different shapes"
    return None


def _combined(match: Match, masks: Sequence[Mask]) -> Any:
    """One mask: bool if none is added."""
    attends = added = None
    for mask in masks:
        tensor = match.inputs(mask.node)[mask.position]
        if mask.fill is None:
            if len(masks) > 1 or mask.factor != 1 or not tensor.dtype.is_floating_point:
                tensor = tensor.to(dtypes.widened(mask.node.outputs[0].layout.dtype))
            tensor = tensor if mask.factor == 1 else tensor * mask.factor
            added = tensor if added is None else added + tensor
        else:
            tensor = tensor.logical_not() if mask.hides_where else tensor
            attends = tensor if attends is None else attends & tensor
    if attends is None or added is None:
        return attends if added is None else added
    return where(attends, added, -math.inf)


class Attention(Pass):
    name = "attention"

    def rewrite(self, node: Node, match: Match) -> bool:
        if node.op is not MATMUL or node.inputs[2]:
            return False
        weights, found = [], match._maker(node, 0)
        while found is not None and found.op in (COPY, DROPOUT) and found.reads:
            weights.append(found)
            found = match._maker(found, 0)
        dropouts = [x for x in weights if x.op is DROPOUT]
        if found is None or found.op is not SOFTMAX or found.settings["log"] or len(dropouts) > 1:
            return False
        if not all(_previous(match, x, 0) for x in (*weights, node)):
            match.miss(found, "the product does not read its result as the same matrices")
            return False
        scores = _scores(match, _previous(match, found, 0))
        if scores is None:
            match.miss(found, "its input is not a product, scaled by constants and masked")
            return False
        product, nodes = scores.nodes[0], [*scores.nodes, found, *weights, node]
        if any(x.inputs[0].layout.ndim != x.inputs[1].layout.ndim for x in (product, node)):
            return False  # one matrix for a whole batch is a layer's weight
        if len({x.outputs[0].layout.numel for x in nodes[:-1]}) > 1:
            return False  # a copy broadcasts
        return match._is_clear(nodes, [node]) and self._fuse(match, nodes, scores, dropouts)

    @staticmethod
    def _fuse(match: Match, nodes: list[Node], scores: Scores, dropouts: list[Node]) -> bool:
        product, last, count = nodes[0], nodes[-1], len(scores.masks)
        masks = [x for x in scores.masks if not x.is_causal(match, is_alone=count == 1)]
        if objection := _objection(masks, scores.masks):
            match.miss(objection[0].node, objection[1])
            return False
        operands = [behind(match, product, index, scaled=True) for index in (0, 1)]
        operands.append(behind(match, last, 1))
        element = dtypes.promote_types(*(x.outputs[0].layout.dtype for x in (product, last)))
        leading = (masks[0].shape if masks else last.outputs[0].layout.shape)[:-2]

        def fused() -> Tensor:
            q, k, v = (x.tensor(match).to(element) for x in operands)
            q, k, v = (x.reshape(*leading, *x.shape[-2:]) for x in (q, k.mT, v))
            mask = _combined(match, masks)
            if masks and masks[0].finite_fill:
                # A row that is all filled attends to every key alike, as a query of zeros does.
                blind = mask.any(-1, True).logical_not()
                q, mask = MASKED_FILL(q, blind, 0), mask | blind
            key, call = match.inputs(dropouts[0])[3:] if dropouts else (None, None)
            out = attend(
                *(q, k, v, mask, key, call),
                p=dropouts[0].settings["p"] if dropouts else 0.0,
                causal=len(masks) < count,
                scale=scores.scale * operands[0].factor * operands[1].factor,
                blind_is_nan=bool(masks),
            )
            return out.reshape(last.outputs[0].layout.shape)

        return match.replace([*nodes, *(x for each in operands for x in each.skipped)], fused)
