"""Looking behind an operand: past the copies, casts and scalings that only prepared it."""

from __future__ import annotations

import math
from typing import NamedTuple

from minifw._tensor import Tensor
from minifw.compiler.graph import Node
from minifw.compiler.passes.matching import Match, rearrange
from minifw.compiler.places import Place, rearranged
from minifw.core.dtypes import promote_types
from minifw.core.layout import Layout
from minifw.ops.arithmetic import DIV, MUL
from minifw.ops.elementwise import COPY


class Scaling(NamedTuple):
    position: int  # of the input that is scaled
    factor: float


def scaling_of(match: Match, node: Node) -> Scaling | None:
    """By a positive constant. A copy or a cast scales by one."""
    if node.op not in (COPY, MUL, DIV):
        return None
    after = node.outputs[0].layout
    for position in (0, 1) if node.op is MUL else (0,):
        x = node.inputs[position]
        if type(x) is not Place or x.layout.shape != after.shape:
            continue
        if x.layout.dtype.is_floating_point and after.dtype.is_floating_point:
            number = 1.0 if node.op is COPY else match._number(node, 1 - position)
            if number is not None and 0 < number < math.inf:
                return Scaling(position, 1 / number if node.op is DIV else number)
    return None


class Operand(NamedTuple):
    """An input, as `factor` times a view of an earlier tensor."""

    reader: Node  # of that tensor
    position: int
    skipped: list[Node]
    views: list[tuple[Layout, Layout]]  # arguments for `rearrange`, from the earliest
    factor: float = 1.0

    @property
    def place(self) -> Place:
        place: Place = self.reader.inputs[self.position]
        return place

    @property
    def layout(self) -> Layout | None:
        """That of `tensor`, if views can make it."""
        layout: Layout | None = self.place.layout
        for whole, view in self.views:
            layout = layout and rearranged(layout, whole, view)
        return layout

    def tensor(self, match: Match) -> Tensor:
        tensor: Tensor = match.inputs(self.reader)[self.position]
        for whole, view in self.views:
            tensor = rearrange(tensor, whole, view)
        return tensor


def behind(match: Match, node: Node, index: int, *, scaled: bool = False) -> Operand:
    """Skip copies and casts, and if `scaled`, scalings.

    A detour through a narrower type is the user's wish, and stays.
    """
    element = node.inputs[index].layout.dtype

    def prepares(found: Node) -> bool:
        own = found.outputs[0].layout.dtype
        is_asked = (scaled or found.op is COPY) and promote_types(own, element) is own
        return is_asked and scaling_of(match, found) is not None

    operand = Operand(node, index, [], [])
    while found := match._viewed_producer(operand.reader, operand.position, prepares):
        scaling = scaling_of(match, found)
        assert scaling is not None
        views = [(found.outputs[0].layout, operand.place.layout), *operand.views]
        skipped = [*operand.skipped, found]
        earlier = Operand(found, scaling.position, skipped, views, operand.factor * scaling.factor)
        if earlier.layout is None or earlier.layout.is_expanded:
            break
        operand = earlier
    return operand
