"""Chains of elementwise ops that no pattern took become one generated kernel each."""

from __future__ import annotations

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.passes.formulas import joined, work_of
from minifw.ops.elementwise import FUSION_GROUP

MOST_STEPS, MOST_OPERANDS = 48, 16  # beyond these, registers and compile time grow for little
FURTHEST_HURRY = 16  # ops; a result that is made sooner takes memory for longer


def _fit_together(earlier: Node, node: Node) -> bool:
    """Whether one kernel could run both, element by element."""
    first, second = work_of(earlier), work_of(node)
    if not (first and second) or earlier.outputs[0].layout.shape != node.outputs[0].layout.shape:
        return False
    operands = sum(len(x.inputs) + len(x.outputs) for x in (earlier, node))
    if len(first.formula.steps + second.formula.steps) > MOST_STEPS or operands > MOST_OPERANDS:
        return False
    written = {place.slot for place in earlier.writes}
    if any(x.slot in written and x not in earlier.writes for x in node.reads):
        return False
    tensors = [place.layout for x in (earlier, node) for place in x.reads + x.writes]
    return node.writes[0].slot.backend.can_fuse(tensors)  # a group has no other way to run


def can_wait(graph: Graph, earlier: Node, node: Node) -> bool:
    """Whether `earlier` may run as late as `node`."""
    readers = (x for made in earlier.writes for x in graph.readers[made.slot])
    return all(x.position >= node.position for x in readers) and graph.can_wait([earlier], node)


def _can_hurry(graph: Graph, earlier: Node, node: Node) -> bool:
    """Whether `node` may run as soon as `earlier`."""
    if any(graph.is_written(x.slot, after=earlier, until=node) for x in node.reads):
        return False
    if any(made.slot is x.slot for made in earlier.writes for x in earlier.reads):
        return False  # it works in place
    return all(graph.is_free(place, earlier, node) for place in node.writes)


class FusionGroups(LatePass):
    name = "fusion_group"
    _kernel = "map"

    def run(self, graph: Graph) -> int:
        existing = {node for node in graph if node.op is FUSION_GROUP}
        for node in graph:
            while earlier := self._producer_that_can_wait(graph, node):
                self._join(graph, earlier, node)
        for node in graph:
            if earlier := self._sibling_to_hurry_to(graph, node):
                self._join(graph, earlier, node)
                node.position = earlier.position
        return sum(node.op is FUSION_GROUP and node not in existing for node in graph)

    @staticmethod
    def _producer_that_can_wait(graph: Graph, node: Node) -> Node | None:
        producers = filter(None, (graph.producer(place.slot) for place in node.reads))
        fitting = (x for x in producers if x is not node and _fit_together(x, node))
        return next((x for x in fitting if can_wait(graph, x, node)), None)

    @staticmethod
    def _sibling_to_hurry_to(graph: Graph, node: Node) -> Node | None:
        """A nearby earlier node that touches one of the same full-size inputs."""
        if work_of(node) is None:
            return None
        siblings = (
            user
            for place in node.reads
            if place.layout.shape == node.outputs[0].layout.shape
            for user in graph.readers[place.slot] | graph.writers[place.slot]
            if (node.position[0] - FURTHEST_HURRY,) <= user.position < node.position
            and place in user.reads + user.writes
        )
        nearest_first = sorted(siblings, key=lambda user: user.position, reverse=True)
        fitting = (x for x in nearest_first if _fit_together(x, node))
        return next((x for x in fitting if _can_hurry(graph, x, node)), None)

    @staticmethod
    def _join(graph: Graph, earlier: Node, node: Node) -> None:
        work = joined(graph, [(x, work) for x in (earlier, node) if (work := work_of(x))])
        graph.remove(earlier)
        settings = {"formula": work.formula}
        graph.change(
            node, op=FUSION_GROUP, inputs=work.inputs, outputs=work.outputs, settings=settings
        )
