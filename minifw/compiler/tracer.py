"""The Tracer: while it is installed, ops are recorded in a graph instead of being launched."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minifw._tensor import Tensor
from minifw.compiler.constants import Constants
from minifw.compiler.graph import Graph, Node, Position, WeakEdge
from minifw.compiler.passes.history import exits_of, records_behind
from minifw.compiler.passes.pipeline import Pipeline
from minifw.compiler.places import Origin, Place, Slot
from minifw.core import dtypes, host
from minifw.core.backend import Backend, backend_for
from minifw.core.dtypes import Array
from minifw.core.frames import user_line
from minifw.core.generator import Generator
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.state import Mode, state, untraced
from minifw.core.storage import Storage, Writes
from minifw.core.tape import Edge, Leaf, Record, next_sequence
from minifw.core.tensor_base import wrap
from minifw.ops.elementwise import Elementwise


class GradAtEntry(NamedTuple):
    grad: Tensor | None
    is_read: bool  # False if the step assigns it before looking


class Tracer:
    """One that `owns_history` traces the backward of an earlier trace, whose records it may run."""

    def __init__(self, passes: Pipeline, *, fullgraph: bool, owns_history: bool = False) -> None:
        self.graph = Graph()
        self.passes = passes
        self.constants = Constants(self.graph)
        self.backend: Backend | None = None
        self.slots: weakref.WeakKeyDictionary[Storage, Slot] = weakref.WeakKeyDictionary()
        self.feeds: dict[Slot, Callable[[], Array]] = {}
        self.grads: dict[Leaf, GradAtEntry] = {}
        self.differentiated: set[Leaf] = set()  # those from outside that autograd.grad came to
        self.pinned: set[Slot] = set()
        self.interruption: str | None = None
        self.counted: set[Slot] = set()  # written other than through `.data`
        self.draws: Counter[Generator] = Counter()
        self.owns_history = owns_history
        self.first_sequence = next_sequence()  # older records are foreign
        self._fullgraph = fullgraph
        self._positions: Iterator[Position] = ((index,) for index in itertools.count())
        self._phase = 0
        self._insertion: tuple[Node, list[Node]] | None = None  # see `recording_at`
        self._keys: dict[Generator, Tensor] = {}
        self._token: Tensor | None = None
        self._samples: dict[Slot, Array] = {}  # what each feed held when the step asked for it
        self._expected: dict[Slot, bytes] = {}  # and what it should hold after the step
        self._has_seen_change = self._is_repeating = False
        self.driven: set[tuple[int, str]] = set()  # the entries that repeated actions may set

    # Between tensors and places

    def slot_of(self, storage: Storage) -> Slot:
        if storage not in self.slots:
            slot = Slot(Origin.OUTSIDE, storage.backend, storage.nbytes, storage.writes, storage)
            self.slots[storage] = slot
        return self.slots[storage]

    def place_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return Place(self.slot_of(value._storage), value._layout, value._offset)

    def tensors_at(self, values: Sequence[Any], edges: Sequence[Edge | None] = ()) -> list[Any]:
        """Tensors for the places among `values`, for passes to call ordinary ops on."""
        storages: dict[Slot, Storage] = {}
        for slot in {value.slot for value in values if type(value) is Place}:
            storages[slot] = slot.storage or Storage(slot.backend, slot.nbytes)
            self.adopt(storages[slot], slot)
        return [
            wrap(storages[x.slot], x.layout, x.offset, edge) if type(x) is Place else x
            for x, edge in itertools.zip_longest(values, edges)
        ]

    def adopt(self, storage: Storage, slot: Slot) -> None:
        self.slots[storage], storage.writes = slot, slot.writes

    @contextlib.contextmanager
    def recording_at(self, node: Node) -> Iterator[list[Node]]:
        """Record ops right after `node`, as if its line had called them, and list their nodes."""
        ordinary, self._positions = (self._positions, self._insertion), self.graph.after(node)
        self._insertion = node, []
        try:
            with Mode(tracer=self, grad_enabled=node.grad_enabled, autocast={}):
                yield self._insertion[1]
        finally:
            self._positions, self._insertion = ordinary

    # What core calls: see `core.state.Tracer`

    def new_storage(self, backend: Backend, nbytes: int, origin: Origin = Origin.STEP) -> Storage:
        storage = Storage(backend, nbytes)
        self.slots[storage] = Slot(origin, backend, nbytes, storage.writes)
        return storage

    def record(
        self,
        op: Op,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        settings: Mapping[str, Any],
        record: Record | None,
    ) -> None:
        if not self._stays_on(next(x for x in outputs if x is not None)._storage.backend):
            return
        reads = list(map(self.place_of, inputs))
        if isinstance(op, Elementwise) and not self._insertion:  # or later nodes name the slot
            self._renew_if_overwritten(outputs[0])
        beside, inserted = self._insertion or (None, [])
        line, phase = (beside.line, beside.phase) if beside else (user_line(), self._phase)
        writes = list(map(self.place_of, outputs))
        node = Node(op, reads, writes, settings, next(self._positions), line, phase)
        node.grad_enabled = state.grad_enabled
        node.input_edges = list(map(_weak_edge, inputs))
        node.tape = weakref.ref(record) if record else None
        self.graph.add(node)
        inserted.append(node)
        watched = (x for x in outputs if x is not None and x._is_watched)
        self.counted.update(self.slot_of(x._storage) for x in watched)

    def feed(self, backend: Backend, read: Callable[[], Array]) -> Tensor:
        if not self._stays_on(backend):
            return host.feed(backend, read)
        with untraced():
            sample = read()
        fed = self._fed(backend, Layout.dense(dtypes.from_numpy(sample.dtype), sample.shape), read)
        slot = self.slot_of(fed._storage)
        self._samples[slot], self._expected[slot] = sample, sample.tobytes()
        return fed

    def repeat(self, action: Callable[[], None], entries: Collection[tuple[Any, str]]) -> None:
        """The action becomes an empty feed, so a replay runs it in its turn among the others."""
        if self._is_repeating:  # part of another action
            return action()
        self._has_seen_change, self._is_repeating = self.has_changed_feeds(), True
        try:
            action()
        finally:
            self._is_repeating = False
        if self.interruption is not None:
            return
        self.driven.update((id(holder), key) for holder, key in entries)
        self._expected = {slot: self.feeds[slot]().tobytes() for slot in self._expected}
        slot, nothing = Slot(Origin.FEED, backend_for("cpu"), 0, Writes()), np.empty(0, np.uint8)

        def read() -> Array:
            action()
            return nothing

        self.feeds[slot], self._samples[slot] = read, nothing

    def draw(self, backend: Backend, generator: Generator) -> tuple[Tensor, int]:
        if not self._stays_on(backend):
            return generator._draw_anew(backend)
        draws = self.draws
        if generator not in self._keys:
            layout = Layout.dense(dtypes.int64, (2,))
            self._keys[generator] = self._fed(
                backend, layout, lambda: generator._reserve(draws[generator])
            )
        draws[generator] += 1
        return self._keys[generator], draws[generator] - 1

    def token(self, backend: Backend) -> Tensor:
        """It is fed, so that no pass takes a write to it for dead code."""
        if not self._stays_on(backend):
            return host.token(backend)
        if self._token is None:
            self._token = self.feed(backend, lambda: np.zeros((), np.uint8))
        return self._token

    def touch_grad(self, leaf: Leaf, *, reads: bool) -> None:
        if leaf.sequence < self.first_sequence and leaf not in self.grads:
            self.grads[leaf] = GradAtEntry(leaf.stored_grad, reads)

    def pin(self, storage: Storage, unless_aligned_to: int = 0) -> None:
        slot = self.slot_of(storage)
        if not unless_aligned_to or slot.first_byte % unless_aligned_to:
            self.pinned.add(slot)

    def before_backward(self, records: Collection[Record], watched: Collection[Record]) -> None:
        self._phase += 1
        if self.owns_history:
            return  # the earlier trace has had its pattern passes
        if any(record.edges and record.sequence < self.first_sequence for record in records):
            self.interrupt("backward reaches history that was recorded before the call")
        elif not self._writes_under_two_names():
            self.passes.run_patterns(self, records, watched)

    def before_grad(self, roots: Sequence[Edge], targets: Collection[Edge]) -> None:
        """In some later call, one tensor from outside might have been computed from another."""
        start = self.first_sequence
        older = {edge for edge in targets if edge[0].sequence < start}
        reached = (*roots, *exits_of(records_behind(roots, start), start))
        outside = {edge for edge in reached if edge[0].sequence < start}
        self.differentiated.update(x for x, _ in older | outside if isinstance(x, Leaf))
        if older and any(older != {x} or x[0].hooks for x in outside if x[0].edges):
            self.interrupt("autograd.grad reaches history that was recorded before the call")

    def interrupt(self, reason: str) -> None:
        self.interruption = f"{reason}, at {user_line()}"
        if self._fullgraph:
            raise RuntimeError(f"compile(fullgraph=True) cannot trace: {self.interruption}.")
        state.tracer = None
        self.run_eagerly()

    def _renew_if_overwritten(self, target: Tensor) -> None:
        """A write to all of an intermediate, such as `+=`, makes a new value in a new slot.

        Every alias shares the Storage, and so moves with it.
        """
        place = self.place_of(target)
        old = place.slot
        is_whole = old.origin is Origin.STEP and place.fills_slot
        if is_whole and self.graph.writers[old] and target._is_watched:
            self.slots[target._storage] = dataclasses.replace(old)
            old.writes = Writes()

    def _fed(self, backend: Backend, layout: Layout, read: Callable[[], Array]) -> Tensor:
        storage = self.new_storage(backend, layout.nbytes, Origin.FEED)
        self.feeds[self.slots[storage]] = read
        return wrap(storage, layout)

    def _stays_on(self, backend: Backend) -> bool:
        self.backend = self.backend or backend
        if backend is not self.backend:
            self.interrupt(f"it computes on both {self.backend.device} and {backend.device}")
        return backend is self.backend

    def _writes_under_two_names(self) -> bool:
        """An argument's slot may be the same memory as another, which passes cannot see."""
        slots = list(self.slots.values())
        names = Counter(id(slot.writes) for slot in set(slots))
        return any(names[id(slot.writes)] > 1 and self.graph.writers[slot] for slot in slots)

    # After the step

    def has_changed_feeds(self) -> bool:
        changes = (self.feeds[slot]().tobytes() != x for slot, x in self._expected.items())
        return self._has_seen_change or any(changes)

    def feeds_for_replay(self) -> dict[Slot, Callable[[], Array]]:
        """The first replay stands for the traced call, whose reads and actions have happened."""
        samples = dict(self._samples)

        def reader(slot: Slot, read: Callable[[], Array]) -> Callable[[], Array]:
            return lambda: samples.pop(slot) if slot in samples else read()

        return {slot: reader(slot, read) for slot, read in self.feeds.items()}

    def drop_own_tensors(self) -> None:
        self._keys.clear()
        self._token = None

    def run_eagerly(self) -> None:
        """Launch what was recorded, and give memory to every tensor that is still alive."""
        state.trace_dropped_at = next_sequence()
        graph, feeds, self.graph, self.feeds = self.graph, self.feeds, Graph(), {}
        nodes = list(graph)
        last_use = {place.slot: node for node in nodes for place in node.reads + node.writes}
        alive = [(storage, slot) for storage, slot in self.slots.items() if storage.owner is None]
        wanted = {slot for _, slot in alive}
        memory: dict[Slot, Storage] = {}

        def storage_of(slot: Slot) -> Storage:
            # A Storage of its own, because the trace has already counted these writes.
            if slot not in memory:
                real = slot.storage
                held = (real.owner, real.pointer) if real else slot.backend.allocate(slot.nbytes)
                memory[slot] = Storage(slot.backend, slot.nbytes, *held)
            return memory[slot]

        def tensor_at(value: Any) -> Any:
            if type(value) is not Place:
                return value
            return wrap(storage_of(value.slot), value.layout, value.offset)

        def launch(node: Node) -> None:
            inputs, outputs = list(map(tensor_at, node.inputs)), list(map(tensor_at, node.outputs))
            node.op.run(node.writes[0].slot.backend, inputs, outputs, node.settings)

        try:
            with untraced():
                for slot, read in feeds.items():
                    values = self._samples[slot] if slot in self._samples else read()
                    slot.backend.upload(storage_of(slot).pointer, np.ascontiguousarray(values))
                for node in nodes:
                    launch(node)
                    for slot in {place.slot for place in node.reads + node.writes} - wanted:
                        if last_use[slot] is node:
                            del memory[slot]
        finally:
            for storage, slot in alive:
                storage.owner, storage.pointer = storage_of(slot).owner, storage_of(slot).pointer


def _weak_edge(value: Any) -> WeakEdge | None:
    edge = value._current_edge() if isinstance(value, Tensor) else None
    return edge and WeakEdge(weakref.ref(edge[0]), edge[1])
