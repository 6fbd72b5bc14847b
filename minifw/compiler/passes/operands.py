"""Looking behind an operand: past the copies, casts and scalings that only prepared it."""

from __future__ import annotations

from typing import NamedTuple

from minifw._tensor import Tensor
from minifw.compiler.graph import Node
from minifw.compiler.passes.matching import Match, rearrange
from minifw.compiler.places import Place, rearranged
from minifw.core.layout import Layout
from minifw.ops.arithmetic import DIV, MUL
from minifw.ops.elementwise import COPY


class Scaling(NamedTuple):
    position: int  # of the input that is scaled
    factor: float


def scaling_of(node: Node) -> Scaling | None:
    """A copy or a cast scales by one."""
    if node.op not in (COPY, MUL, DIV) or len(node.reads) != 1:
        return None
    before, after = node.reads[0].layout, node.outputs[0].layout
    floats = before.dtype.is_floating_point and after.dtype.is_floating_point
    if not floats or before.shape != after.shape:
        return None
    if node.op is COPY:
        return Scaling(0, 1.0)
    position = int(type(node.inputs[1]) is Place)
    number = float(node.inputs[1 - position])
    if not 0 < abs(number) < float("inf") or (node.op is DIV and position == 1):
        return None
    return Scaling(position, number if node.op is MUL else 1 / number)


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

    def tensor(self, match: Match) -> Tensor:
        tensor: Tensor = match.inputs(self.reader)[self.position]
        for whole, view in self.views:
            tensor = rearrange(tensor, whole, view)
        return tensor


def behind(match: Match, node: Node, index: int, *, scaled: bool = False) -> Operand:
    """Skip copies and casts, and if `scaled`, products with a positive number."""

    def prepares(found: Node) -> bool:
        scaling = scaling_of(found)
        return scaling is not None and (found.op is COPY or (scaled and scaling.factor > 0))

    operand = Operand(node, index, [], [])
    while found := match._viewed_producer(operand.reader, operand.position, prepares):
        scaling = scaling_of(found)
        assert scaling is not None
        views = [(found.outputs[0].layout, operand.place.layout), *operand.views]
        layout: Layout | None = found.inputs[scaling.position].layout
        for whole, view in views:
            layout = layout and rearranged(layout, whole, view)
        if layout is None or layout.is_expanded:
            break
        skipped = [*operand.skipped, found]
        operand = Operand(found, scaling.position, skipped, views, operand.factor * scaling.factor)
    return operand
