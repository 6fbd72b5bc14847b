"""Rotary positions, however they are spelled.

Each member of the result's pairs is expanded into a sum of terms, and the terms are compared with
those of a rotation.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from minifw._tensor import Tensor
from minifw.compiler.graph import Graph, Node, strong
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.compiler.places import Place, steps_of
from minifw.core.layout import Layout
from minifw.ops.arithmetic import ADD, MUL, SUB
from minifw.ops.joining import CAT
from minifw.ops.rotary import ROTARY, rotary_embedding
from minifw.ops.unary import NEG
from minifw.ops.views import AS_COMPLEX, AS_REAL

DEEPEST = 5


class Term(NamedTuple):
    """sign * member * table."""

    sign: int
    member: Place
    read: tuple[Node, int]  # where the member, or the whole that holds it, enters the pattern
    table: Place | None = None


class Expansion:
    def __init__(self, match: Match, pairs: tuple[int, ...], interleaved: bool) -> None:
        self.match, self.pairs, self.interleaved = match, pairs, interleaved
        self.nodes: set[Node] = set()

    def member_of(self, place: Place, member: int | None) -> Place:
        """One member of each pair. None says that the place holds no more than that."""
        (*shape, width), (*strides, step) = place.layout.shape or [1], place.layout.strides or [0]
        if member is None or width == 1:
            return place
        apart, step = (step, 2 * step) if self.interleaved else (step * width // 2, step)
        layout = Layout(place.layout.dtype, (*shape, width // 2), (*strides, step))
        return Place(place.slot, layout, place.offset + member * apart)

    def shape_for(self, member: int | None) -> tuple[int, ...]:
        return self.pairs if member is None else (*self.pairs[:-1], 2 * self.pairs[-1])

    def of_input(self, node: Node, index: int, member: int | None, depth: int) -> list[Term]:
        """`depth` runs out at the product with a table: behind that lies only a swap of members."""
        place = node.inputs[index]
        if node.op is CAT and self.interleaved:  # a part of a stack ends in a dimension of one
            place = place._replace(layout=place.layout.permuted(range(place.layout.ndim - 1)))
        if type(place) is not Place or place.layout.shape != self.shape_for(member):
            return []
        maker = self.match._maker(node, index)
        if maker is not None:
            made = maker.outputs[0].layout.reshaped(place.layout.shape)
            is_same = made is not None and steps_of(made) == steps_of(place.layout)
            if is_same and (terms := self.of_result(maker, member, depth - 1)):
                return terms
        return [Term(1, self.member_of(place, member), (node, index))]

    def of_result(self, node: Node, member: int | None, depth: int) -> list[Term]:
        """The terms of a member of its result, or none if that is not known."""
        known = set(self.nodes)
        terms = list(self._terms(node, member, depth)) if depth > -DEEPEST else []
        self.nodes = {*self.nodes, node} if terms else known
        return terms

    def _terms(self, node: Node, member: int | None, depth: int) -> Iterator[Term]:
        shape = node.outputs[0].layout.shape
        if node.op is CAT and member is not None and node.settings["dim"] == len(shape) - 1:
            part = (*self.pairs, 1) if self.interleaved else self.pairs
            if [x.layout.shape for x in node.inputs] == [part, part]:
                yield from self.of_input(node, member, None, depth)
        elif shape != self.shape_for(member):
            return
        elif node.op is NEG:
            yield from _negated(self.of_input(node, 0, member, depth))
        elif node.op in (ADD, SUB) and depth > 0:
            left, right = (self.of_input(node, index, member, depth) for index in (0, 1))
            if left and right:
                yield from left + (right if node.op is ADD else _negated(right))
        elif node.op is MUL and depth > 0 and (index := _turned_input(node)) is not None:
            table = self.member_of(node.inputs[1 - index], member)
            yield from (x._replace(table=table) for x in self.of_input(node, index, member, 0))


def _turned_input(product: Node) -> int | None:
    """Which factor is not the table. The table has no history, and is the smaller if both fit."""
    if len(product.reads) < 2:
        return None
    ranks = [
        (bool(strong(edge)), place.layout.numel)
        for edge, place in zip(product.input_edges, product.inputs, strict=True)
    ]
    return None if min(ranks)[0] else ranks.index(max(ranks))


def _negated(terms: list[Term]) -> list[Term]:
    return [term._replace(sign=-term.sign) for term in terms]


def _whole_of(a: Place, b: Place, interleaved: bool) -> Place | None:
    """The tensor whose pairs have these members."""
    (*shape, half), (*strides, step) = a.layout.shape, a.layout.strides
    apart = b.offset - a.offset
    if a[:2] != b[:2] or apart <= 0 or (step != 2 * apart if interleaved else step * half != apart):
        return None
    layout = Layout(a.layout.dtype, (*shape, 2 * half), (*strides, apart if interleaved else step))
    return a._replace(layout=layout)


class Rotary(Pass):
    name = "rotary"

    def _possible_ends(self, graph: Graph) -> set[Node]:
        return graph.following(
            lambda x: x.op is CAT or x.writes[0].layout.dtype.is_complex, DEEPEST
        )

    def rewrite(self, node: Node, match: Match) -> bool:
        if node.op is MUL and node.outputs[0].layout.dtype.is_complex:
            return self._fuse_complex(node, match)
        if node.op not in (ADD, SUB, CAT) or not node.outputs[0].layout.dtype.is_floating_point:
            return False
        *leading, width = node.outputs[0].layout.shape or [0]
        if width == 0 or width % 2:
            return False
        ways = [((*leading, width // 2), interleaved) for interleaved in (False, True)]
        if node.op is CAT and width == 2 and leading:
            ways = [(tuple(leading), True)]
        return any(self._fuse(node, Expansion(match, *way)) for way in ways)

    @staticmethod
    def _fuse_complex(node: Node, match: Match) -> bool:
        """A product of complex numbers. As a real op, it takes over the casts on either side."""
        result, index = node.outputs[0].layout, _turned_input(node)
        if index is None or any(x.layout.dtype is not result.dtype for x in node.reads):
            return False
        pairs = node.inputs[index].layout
        are_views = not match._maker(node, index) and pairs.strides[-1:] == (1,)  # of real numbers
        if (
            not are_views
            or pairs.shape != result.shape
            or node.inputs[1 - index].layout.numel == pairs.numel
        ):
            return False
        x, table = (match.inputs(node)[i] for i in (index, 1 - index))

        def fused() -> Tensor:
            turned = rotary_embedding(AS_REAL(x).flatten(-2), table.real, table.imag, True)
            return AS_COMPLEX(turned.unflatten(-1, (pairs.shape[-1], 2)))

        return match.replace([node], fused)

    @staticmethod
    def _fuse(node: Node, expansion: Expansion) -> bool:
        match, interleaved = expansion.match, expansion.interleaved
        members = [expansion.of_result(node, member, DEEPEST) for member in (0, 1)]
        terms = [x for each in members for x in sorted(each, key=lambda x: x.member.offset)]
        if list(map(len, members)) != [2, 2] or not all(term.table for term in terms):
            return False
        a_cos, b_sin, a_sin, b_cos = terms
        is_rotation = a_cos.sign == b_cos.sign == 1 and a_sin.sign == -b_sin.sign
        whole = _whole_of(a_cos.member, b_sin.member, interleaved)
        if not (
            is_rotation and whole and (a_cos.member, b_sin.member) == (a_sin.member, b_cos.member)
        ):
            return False
        tables: list[Any] = [term.table for term in (a_cos, b_sin, b_cos, a_sin)]
        if not all(x.layout.dtype.is_floating_point for x in (whole, *tables)):
            return False
        x = match._whole([term.read for term in terms], whole)
        if x is None:
            return False

        def fused() -> Tensor:
            result = node.outputs[0].layout
            given = tables if tables[:2] != tables[2:] else [*tables[:2], None, None]
            settings = {"interleaved": interleaved, "sign": a_sin.sign, "dtype": result.dtype}
            return ROTARY(x, *match._tracer.tensors_at(given), **settings).reshape(result.shape)

        return match.replace(expansion.nodes, fused)
