"""A traced step: nodes that read and write places in slots of memory.

Views leave no node, only another layout over the same slot, and an in-place write is one more
writer of a slot. So both stay exact without any special case.
"""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from minifw.compiler.places import Origin, Place, Slot, are_apart
from minifw.core.backend import Plan
from minifw.core.op import Op, find_plan
from minifw.core.tape import Edge, Record

Position: TypeAlias = tuple[int, ...]  # a node's replacements extend its position, so sort there


class WeakEdge(NamedTuple):
    """The graph must not keep the tape alive, or it could not tell what outlives the step."""

    record: weakref.ref[Record]
    output: int


def strong(edge: WeakEdge | None) -> Edge | None:
    record = edge and edge.record()
    return (record, edge.output) if edge and record else None


@dataclass(eq=False)
class Node:
    """One recorded op. A user's pass may read `name`, `settings` and `line`."""

    op: Op
    inputs: Sequence[Any]  # each a Place, a number or None
    outputs: Sequence[Any]  # each a Place or None
    settings: Mapping[str, Any]
    position: Position
    line: str = ""  # the user's line that made it
    phase: int = 0  # how many backward passes had begun by then
    input_edges: Sequence[WeakEdge | None] = ()
    tape: weakref.ref[Record] | None = None
    grad_enabled: bool = False
    is_settled: bool = False  # pattern passes have had their turn
    is_replaced: bool = False  # a fused op does its work; it stays only for a user that comes later
    retyped: set[int] = field(default_factory=set)  # outputs that have absorbed a cast

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def reads(self) -> list[Place]:
        return [value for value in self.inputs if type(value) is Place]

    @property
    def writes(self) -> list[Place]:
        return [value for value in self.outputs if value is not None]

    @property
    def record(self) -> Record | None:
        return self.tape() if self.tape else None

    @property
    def described_inputs(self) -> tuple[Any, ...]:
        return tuple(map(_describe, self.inputs))

    def plan(self) -> Plan | None:
        aligned = all(place.is_aligned for place in self.reads + self.writes)
        described = self.described_inputs, tuple(map(_describe, self.outputs))
        backend = self.writes[0].slot.backend
        return find_plan(self.op, backend, *described, tuple(self.settings.items()), aligned)


def _describe(value: Any) -> Any:
    if type(value) is Place:
        return value.layout
    return None if value is None else type(value)


class Graph:
    """Nodes, and who reads and writes each slot. Change a node only between `remove` and `add`."""

    def __init__(self) -> None:
        self._nodes: set[Node] = set()
        self._insertions = 0
        self.readers: defaultdict[Slot, set[Node]] = defaultdict(set)
        self.writers: defaultdict[Slot, set[Node]] = defaultdict(set)
        self.results: set[Slot] = set()  # made by the step, and wanted after it
        self.near_misses: list[str] = []  # the late passes'

    def __iter__(self) -> Iterator[Node]:
        """In order, leaving out nodes that are removed on the way."""
        ordered = sorted(self._nodes, key=lambda node: node.position)
        return (node for node in ordered if node in self._nodes)

    def add(self, node: Node) -> None:
        self._nodes.add(node)
        for place in node.reads:
            self.readers[place.slot].add(node)
        for place in node.writes:
            self.writers[place.slot].add(node)

    def remove(self, node: Node) -> None:
        self._nodes.remove(node)
        for place in node.reads:
            self.readers[place.slot].discard(node)
        for place in node.writes:
            self.writers[place.slot].discard(node)

    def change(self, node: Node, **fields: Any) -> None:
        self.remove(node)
        vars(node).update(fields)
        self.add(node)

    def replace_if_planned(self, nodes: Iterable[Node], fused: Node) -> bool:
        """Put an op that has no definition in the place of `nodes`, if a kernel takes it."""
        try:
            fused.plan()
        except NotImplementedError:
            return False
        for node in nodes:
            self.remove(node)
        self.add(fused)
        return True

    def redirect(self, nodes: Iterable[Node], old: Slot, new: Slot) -> None:
        """Make these nodes use another slot."""

        def moved(values: Sequence[Any]) -> list[Any]:
            return [
                x._replace(slot=new) if type(x) is Place and x.slot is old else x for x in values
            ]

        for node in list(nodes):
            self.change(node, inputs=moved(node.inputs), outputs=moved(node.outputs))

    def is_private(self, slot: Slot) -> bool:
        """Whether only this graph's nodes can ever see the slot."""
        return slot.origin is Origin.STEP and slot not in self.results

    def producer(self, slot: Slot) -> Node | None:
        """The node that made a value of the step's own, if nothing else ever writes to it."""
        writers = self.writers[slot]
        if slot.origin is not Origin.STEP or len(writers) != 1:
            return None
        (node,) = writers
        places = [place for place in node.writes if place.slot is slot]
        return node if len(places) == 1 and places[0].fills_slot else None

    def is_pure(self, node: Node) -> bool:
        """Whether it only makes new values."""
        return all(self.producer(place.slot) is node for place in node.writes)

    def dependents(self, nodes: Collection[Node], before: Node) -> list[Node]:
        """In order, the nodes up to `before` that use these ones' results, however indirectly."""
        found: set[Node] = set()
        unvisited = list(nodes)
        while unvisited:
            node = unvisited.pop()
            for reader in (x for place in node.writes for x in self.readers[place.slot]):
                if node.position < reader.position < before.position and reader not in found:
                    found.add(reader)
                    unvisited.append(reader)
        return sorted(found.difference(nodes), key=lambda node: node.position)

    def following(self, is_start: Callable[[Node], bool], steps: int) -> set[Node]:
        """The starts, and the nodes that their results reach in so many steps."""
        found = latest = set(filter(is_start, self._nodes))
        for _ in range(steps):
            latest = {
                x for node in latest for y in node.writes for x in self.readers[y.slot]
            } - found
            found = found | latest
        return found

    def can_wait(self, nodes: Iterable[Node], until: Node) -> bool:
        """Whether they would compute the same after `until`. Their readers must move with them."""
        touched = ((node, place.slot) for node in nodes for place in node.reads + node.writes)
        return not any(self.is_written(slot, node, until) for node, slot in touched)

    def after(self, node: Node) -> Iterator[Position]:
        """New positions right after a node, and so ahead of any that were made there before."""
        self._insertions += 1
        start = (*node.position, -self._insertions)
        return ((*start, index) for index in itertools.count())

    def delay(self, nodes: Iterable[Node], after: Node) -> None:
        for node, position in zip(nodes, self.after(after), strict=False):
            node.position = position

    def is_free(self, target: Place, first: Node, writer: Node) -> bool:
        """Whether `writer`'s target may be written as early as `first` runs."""
        return target.slot.origin is Origin.STEP and all(
            are_apart(place, target)
            for user in self.readers[target.slot] | self.writers[target.slot]
            if first.position <= user.position < writer.position
            for place in user.reads + user.writes
            if place.slot is target.slot
        )

    def is_written(self, slot: Slot, after: Node, until: Node | None = None) -> bool:
        """Whether any node after one, up to and including another, writes to the slot."""
        return any(
            after.position < node.position and (until is None or node.position <= until.position)
            for node in self.writers[slot]
        )
