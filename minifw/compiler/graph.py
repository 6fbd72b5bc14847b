"""A traced step: nodes that read and write places in slots of memory.

Views leave no node, only another layout over the same slot, and an in-place write is one more
writer of a slot. So both stay exact without any special case.
"""

from __future__ import annotations

import enum
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from minifw.core.backend import ALIGNMENT, Backend, Plan
from minifw.core.layout import Layout
from minifw.core.op import Op, find_plan
from minifw.core.storage import Storage, Writes
from minifw.core.tape import Edge, Record

Position: TypeAlias = tuple[int, ...]  # a node's replacements extend its position, so sort there


class Origin(enum.Enum):
    STEP = enum.auto()  # made by the step itself
    OUTSIDE = enum.auto()  # there before the step, and used where it is: a weight
    ARGUMENT = enum.auto()  # copied in before each replay
    FEED = enum.auto()  # uploaded before each replay: a learning rate, a random key


@dataclass(eq=False)
class Slot:
    """A storage, as the compiler sees it."""

    origin: Origin
    backend: Backend
    nbytes: int
    writes: Writes  # the counts that its Storages share
    storage: Storage | None = None  # the real one, for OUTSIDE and ARGUMENT
    first_byte: int = 0  # of an argument within its storage: only its own span is copied


class Place(NamedTuple):
    """A tensor without its history."""

    slot: Slot
    layout: Layout
    offset: int

    @property
    def byte(self) -> int:
        return self.offset * self.layout.dtype.itemsize - self.slot.first_byte

    @property
    def is_aligned(self) -> bool:
        storage = self.slot.storage
        start = storage.pointer if storage and self.slot.origin is Origin.OUTSIDE else 0
        return (start + self.byte) % ALIGNMENT == 0

    @property
    def fills_slot(self) -> bool:
        return self.byte == 0 and self.layout.is_dense and self.layout.nbytes == self.slot.nbytes


def _band(place: Place, period: int) -> range:
    """The offsets that a place can touch, modulo `period`."""
    pairs = zip(place.layout.shape, place.layout.strides, strict=True)
    width = 1 + sum((size - 1) * stride for size, stride in pairs if stride % period)
    start = place.offset % period
    return range(start, start + width) if start + width <= period else range(period)


def _are_apart(one: Place, other: Place) -> bool:
    """Whether two places of a slot surely share no element, as column slices of a matrix do not."""
    for period in filter(None, (*one.layout.strides, one.slot.nbytes)):
        first, second = _band(one, period), _band(other, period)
        if first.stop <= second.start or second.stop <= first.start:
            return True
    return False


class WeakEdge(NamedTuple):
    """The graph must not keep the tape alive, or it could not tell what outlives the step."""

    record: weakref.ref[Record]
    output: int


def strong(edge: WeakEdge | None) -> Edge | None:
    record = edge and edge.record()
    return (record, edge.output) if edge and record else None


@dataclass(eq=False)
class Node:
    op: Op
    inputs: Sequence[Any]  # each a Place, a number or None
    outputs: Sequence[Any]  # each a Place or None
    settings: Mapping[str, Any]
    position: Position
    line: str = ""  # the user's line that made it
    input_edges: Sequence[WeakEdge | None] = ()
    output_edge: WeakEdge | None = None  # of the first output
    grad_enabled: bool = False
    is_settled: bool = False  # pattern passes have had their turn, or used it up
    retyped: set[int] = field(default_factory=set)  # outputs that have absorbed a cast

    @property
    def reads(self) -> list[Place]:
        return [value for value in self.inputs if type(value) is Place]

    @property
    def writes(self) -> list[Place]:
        return [value for value in self.outputs if value is not None]

    @property
    def record(self) -> Record | None:
        return self.output_edge and self.output_edge.record()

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
        self.readers: defaultdict[Slot, set[Node]] = defaultdict(set)
        self.writers: defaultdict[Slot, set[Node]] = defaultdict(set)
        self.results: set[Slot] = set()  # made by the step, and wanted after it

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

    def is_free(self, target: Place, first: Node, writer: Node) -> bool:
        """Whether `writer`'s target may be written as early as `first` runs."""
        return target.slot.origin is Origin.STEP and all(
            _are_apart(place, target)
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
