"""Chains of elementwise ops that no pattern took become one generated kernel each."""

from __future__ import annotations

from typing import Any

from minifw.compiler.graph import Graph, Node, Place
from minifw.compiler.passes.base import LatePass
from minifw.core.formula import Formula, Operand, Step
from minifw.ops.elementwise import FUSION_GROUP, Elementwise

MOST_STEPS, MOST_OPERANDS = 48, 16  # beyond these, registers and compile time grow for little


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


class FusionGroups(LatePass):
    name = "fusion_group"
    kernel = "map"

    def run(self, graph: Graph) -> int:
        existing = {node for node in graph if node.op is FUSION_GROUP}
        for node in graph:
            while formula_of(node) and (earlier := self._joinable_producer(graph, node)):
                self._join(graph, earlier, node)
        return sum(node.op is FUSION_GROUP and node not in existing for node in graph)

    def _joinable_producer(self, graph: Graph, node: Node) -> Node | None:
        producers = filter(None, (graph.producer(place.slot) for place in node.reads))
        return next(
            (x for x in producers if x is not node and self._can_join(graph, x, node)), None
        )

    @staticmethod
    def _can_join(graph: Graph, earlier: Node, node: Node) -> bool:
        """Whether `earlier` can wait, and run element by element together with `node`."""
        first, second = formula_of(earlier), formula_of(node)
        if (
            not (first and second)
            or earlier.outputs[0].layout.shape != node.outputs[0].layout.shape
        ):
            return False
        operands = sum(len(x.inputs) + len(x.outputs) for x in (earlier, node))
        if len(first.steps) + len(second.steps) > MOST_STEPS or operands > MOST_OPERANDS:
            return False
        tensors = [place.layout for x in (earlier, node) for place in x.reads + x.writes]
        if not node.writes[0].slot.backend.can_fuse(tensors):  # a group has no other way to run
            return False
        for made in earlier.writes:
            readers = graph.readers[made.slot]
            if graph.producer(made.slot) is not earlier:
                return False
            if any(reader.position < node.position for reader in readers):
                return False
            if any(x.slot is made.slot and x != made for x in node.reads):
                return False
        return not any(graph.is_written(x.slot, after=earlier, until=node) for x in earlier.reads)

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
