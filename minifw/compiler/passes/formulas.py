"""Nodes as formulas, and several as one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from minifw.compiler.graph import Graph, Node
from minifw.compiler.places import Place
from minifw.core.formula import Formula, Operand, Step
from minifw.ops.elementwise import FUSION_GROUP, Elementwise


class Work(NamedTuple):
    formula: Formula
    inputs: Sequence[Any]
    outputs: Sequence[Place]


def work_of(node: Node) -> Work | None:
    """That of an elementwise op or a fusion group."""
    if isinstance(node.op, Elementwise):
        count = len(node.inputs)
        formula = Formula((node.op.step(node.described_inputs, range(count)),), (count,))
        return Work(formula, node.inputs, node.outputs)
    if node.op is FUSION_GROUP:
        return Work(node.settings["formula"], node.inputs, node.outputs)
    return None


def renumbered(formula: Formula, sources: list[int], first_step: int) -> Formula:
    """The formula with its inputs at `sources`, and its steps from `first_step` on."""
    numbers = [*sources, *range(first_step, first_step + len(formula.steps))]
    steps = tuple(
        step._replace(operands=tuple(x._replace(source=numbers[x.source]) for x in step.operands))
        for step in formula.steps
    )
    return Formula(steps, tuple(numbers[output] for output in formula.outputs))


def joined(
    graph: Graph,
    parts: Sequence[tuple[Node, Work]],
    identity: Callable[[Place], Hashable] = lambda place: place,
) -> Work:
    """The work of these nodes, in order. Places of one `identity` hold the same elements."""
    inputs: list[Any] = []
    numbers: dict[Hashable, int] = {}
    made: set[Hashable] = set()
    given = []  # per part and input, its number, or None for an earlier part's result
    for _, work in parts:
        sources: list[int | None] = []
        for value in work.inputs:
            key = identity(value) if type(value) is Place else object()
            if key not in made and key not in numbers:
                numbers[key] = len(inputs)
                inputs.append(value)
            sources.append(None if key in made else numbers[key])
        given.append(sources)
        made.update(map(identity, work.outputs))

    steps: list[Step] = []
    outputs: dict[Place, int] = {}
    nodes = {node for node, _ in parts}
    for (_, work), sources in zip(parts, given, strict=True):
        pairs = zip(work.inputs, sources, strict=True)
        found = [numbers[identity(value)] if source is None else source for value, source in pairs]
        formula = renumbered(work.formula, found, len(inputs) + len(steps))
        steps += formula.steps
        for place, source in zip(work.outputs, formula.outputs, strict=True):
            readers, stored = graph.readers[place.slot], place.layout.dtype
            is_inner = graph.is_private(place.slot) and readers and readers <= nodes
            if not (is_inner and graph.producer(place.slot)):
                outputs[place] = source
            if readers & nodes and work is not parts[-1][1]:
                # A value that no longer passes through memory is still rounded to its stored type.
                numbers[identity(place)] = len(inputs) + len(steps)
                steps.append(Step("x", (Operand("x", source, stored),), stored))
    return Work(Formula(tuple(steps), tuple(outputs.values())), inputs, list(outputs))
