"""Reductions join the elementwise ops around them, so that an unforeseen norm is one kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.passes.formulas import Work, joined, work_of
from minifw.compiler.places import Origin, Place, steps_of
from minifw.core import dtypes
from minifw.core.formula import Along, Fold, Formula, Operand, Step
from minifw.core.layout import Layout, Shape
from minifw.ops.generated import ROW_GROUP
from minifw.ops.reductions import SUM, Reduction

WIDEST_ROW = 8192  # it has to fit in a block's registers
MOST_STEPS, MOST_OPERANDS = 96, 40
MOST_DELAYED = 16  # ops that have to wait for a group
ACCUMULATORS = (dtypes.float32, dtypes.float64, dtypes.int64)


def fold_direction(node: Node) -> Along | None:
    if not isinstance(node.op, Reduction):
        return None
    x, dims = node.reads[0].layout, node.settings["dims"]
    accumulator = dtypes.widened(node.settings["dtype"])
    if not (x.numel and x.ndim and 1 < x.shape[-1] <= WIDEST_ROW and accumulator in ACCUMULATORS):
        return None
    if x.strides[-1] > 1 or x.dtype.is_complex:
        return None
    if dims == (x.ndim - 1,):
        return Along.ROW
    covers_rows = all(dim in dims for dim in range(x.ndim - 1) if x.shape[dim] > 1)
    if node.op is not SUM or not (covers_rows and accumulator.is_floating_point):
        return None
    if not node.outputs[0].layout.is_contiguous:
        return None
    return Along.ALL if x.ndim - 1 in dims else Along.COLUMNS


def _as_column(place: Place, shape: Shape) -> Place:
    """A value per row, with the last dimension of one that `keepdim` would have left."""
    layout = place.layout.broadcast(shape[:-1])
    return place._replace(layout=Layout(layout.dtype, (*layout.shape, 1), (*layout.strides, 0)))


class Group:
    """Nodes that work on rows of one shape. It runs where its last member did."""

    def __init__(self, graph: Graph, seed: Node) -> None:
        self.graph, self.shape, self.phase = graph, seed.reads[0].layout.shape, seed.phase
        self.members: dict[Node, Work] = {}
        self._try(seed)
        while any([self._try(node) for node in self._neighbours()]):  # noqa: C419
            pass

    def _neighbours(self) -> list[Node]:
        graph, found = self.graph, set()
        for node in self.members:
            for place in node.reads:
                found |= graph.writers[place.slot]
                if place.layout.shape == self.shape:
                    found |= graph.readers[place.slot]
            found.update(x for place in node.writes for x in graph.readers[place.slot])
        return sorted(found - self.members.keys(), key=lambda node: node.position)

    def _work_of(self, node: Node) -> Work | None:
        if along := fold_direction(node):
            assert isinstance(node.op, Reduction)
            x, accumulator = node.reads[0].layout, dtypes.widened(node.settings["dtype"])
            fold = Fold(along, node.op.identity)
            step = Step(node.op.expression, (Operand("x", 0, x.dtype),), accumulator, fold)
            fits = x.shape == self.shape
            return Work(Formula((step,), (1,)), node.inputs, node.outputs) if fits else None
        work = work_of(node)
        if work is None or any(x.layout.dtype.is_complex for x in node.reads + node.writes):
            return None
        own = work.outputs[0].layout.shape
        if own != self.shape[:-1]:
            return work if own in (self.shape, (*self.shape[:-1], 1)) else None
        inputs = [_as_column(x, self.shape) if type(x) is Place else x for x in work.inputs]
        return Work(work.formula, inputs, [_as_column(x, self.shape) for x in work.outputs])

    def _identity(self, place: Place) -> Hashable:
        layout = place.layout
        return place.slot, place.offset, layout.dtype, steps_of(layout.broadcast(self.shape))

    def _makes_new_values(self, node: Node) -> bool:
        """They may be changed later, as clipping changes a gradient."""
        return all(
            x.slot.origin is Origin.STEP
            and x.fills_slot
            and all(node.position <= other.position for other in self.graph.writers[x.slot])
            for x in node.writes
        )

    def _try(self, node: Node) -> bool:
        work = self._work_of(node) if node.phase == self.phase else None
        if work is None or not self._makes_new_values(node):
            return False
        self.members[node] = work
        if next(self._flaws(), None) is None:
            return True
        del self.members[node]
        return False

    def _flaws(self) -> Iterator[str]:
        works = self.members.values()
        if sum(len(x.formula.steps) for x in works) > MOST_STEPS:
            yield "too long"
        made = {x.slot for work in works for x in work.outputs}
        at_hand = {
            self._identity(x)
            for node, work in self.members.items()
            if fold_direction(node) in (None, Along.ROW)
            for x in work.outputs
        }
        reads = [x for work in works for x in work.inputs if type(x) is Place]
        if any(x.slot in made and self._identity(x) not in at_hand for x in reads):
            yield "a member needs other rows' results"
        delayed = self.delayed()
        if len(delayed) > MOST_DELAYED or any(
            x.slot in {y.slot for y in reads} for node in delayed for x in node.writes
        ):
            yield "something else must run between its members"
        if not self.graph.can_wait([*self.members, *delayed], until=self.last):
            yield "an input is overwritten"
        work = self.work()
        if len(work.inputs) + len(work.outputs) > MOST_OPERANDS:
            yield "too wide"

    @property
    def last(self) -> Node:
        return max(self.members, key=lambda node: node.position)

    def delayed(self) -> list[Node]:
        return self.graph.dependents(self.members, before=self.last)

    def work(self) -> Work:
        parts = sorted(self.members.items(), key=lambda part: part[0].position)
        return joined(self.graph, parts, self._identity)


class RowGroups(LatePass):
    name = "row_group"
    _kernel = "row_group"

    def __init__(self, *seeds: Along) -> None:
        self._seeds = seeds

    def run(self, graph: Graph) -> int:
        count = 0
        for seed in graph:
            if (
                fold_direction(seed) in self._seeds
                and len((group := Group(graph, seed)).members) > 1
            ):
                last, work = group.last, group.work()
                graph.delay(group.delayed(), after=last)
                for node in group.members.keys() - {last}:
                    graph.remove(node)
                settings = {"formula": work.formula, "shape": group.shape}
                graph.change(
                    last, op=ROW_GROUP, inputs=work.inputs, outputs=work.outputs, settings=settings
                )
                count += 1
        return count
