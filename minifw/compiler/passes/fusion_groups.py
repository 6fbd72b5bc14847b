"""Chains of elementwise ops that no pattern took become one generated kernel each."""

from __future__ import annotations

from typing import Any

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.places import Place
from minifw.core.formula import Formula, Operand, Step
from minifw.ops.elementwise import FUSION_GROUP, Elementwise

MOST_STEPS, MOST_OPERANDS = 48, 16  # beyond these, registers and compile time grow for little
FURTHEST_HURRY = 16  # ops; a result that is made sooner takes memory for longer


def formula_of(node: Node) -> Formula | None:
    if isinstance(node.op, Elementwise):
        count = len(node.inputs)
        return Formula((node.op.step(node.described_inputs, range(count)),), (count,))
    return node.settings["formula"] if node.op is FUSION_GROUP else None


def renumbered(formula: Formula, sources: list[int], first_step: int) -> Formula:
    """The formula with its inputs at `sources`, and its steps from `first_step` on."""
    numbers = [*sources, *range(first_step, first_step + len(formula.steps))]
    steps = tuple(
        step._replace(operands=tuple(x._replace(source=numbers[x.source]) for x in step.operands))
        for step in formula.steps
    )
    return Formula(steps, tuple(numbers[output] for output in formula.outputs))


def _fit_together(earlier: Node, node: Node) -> bool:
    """Whether one kernel could run both, element by element."""
    first, second = formula_of(earlier), formula_of(node)
    if not (first and second) or earlier.outputs[0].layout.shape != node.outputs[0].layout.shape:
        return False
    operands = sum(len(x.inputs) + len(x.outputs) for x in (earlier, node))
    if len(first.steps) + len(second.steps) > MOST_STEPS or operands > MOST_OPERANDS:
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
        if formula_of(node) is None:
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
        first, second = formula_of(earlier), formula_of(node)
        assert first is not None and second is not None
        inputs: list[Any] = []

        def source_of(value: Any) -> int:
            if type(value) is Place and value in inputs:
                return inputs.index(value)
            inputs.append(value)
            return len(inputs) - 1

        first_sources = list(map(source_of, earlier.inputs))
        outer = [None if x in earlier.outputs else source_of(x) for x in node.inputs]
        first = renumbered(first, first_sources, len(inputs))

        # A value that no longer passes through memory is still rounded to its stored type.
        stored = [place.layout.dtype for place in earlier.outputs]
        rounding = [
            Step("x", (Operand("x", source, element),), element)
            for source, element in zip(first.outputs, stored, strict=True)
        ]
        first_rounded = len(inputs) + len(first.steps)
        sources = [
            first_rounded + earlier.outputs.index(value) if source is None else source
            for value, source in zip(node.inputs, outer, strict=True)
        ]
        second = renumbered(second, sources, first_rounded + len(rounding))

        outputs, results = list(node.outputs), list(second.outputs)
        for place, result in zip(earlier.outputs, first.outputs, strict=True):
            if not graph.is_private(place.slot) or graph.readers[place.slot] - {node}:
                outputs.append(place)
                results.append(result)
        formula = Formula((*first.steps, *rounding, *second.steps), tuple(results))
        graph.remove(earlier)
        graph.change(
            node, op=FUSION_GROUP, inputs=inputs, outputs=outputs, settings={"formula": formula}
        )
