"""A finished graph as a list of launches, with its memory."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from minifw._tensor import Tensor
from minifw.compiler.arena import Arena, Unshared, rounded
from minifw.compiler.graph import Graph, Node
from minifw.compiler.ordering import waits_of
from minifw.compiler.places import Origin, Place, Slot
from minifw.compiler.scratch import scratch_for
from minifw.core.backend import Backend, Launch, Plan
from minifw.core.dtypes import Array
from minifw.core.state import Observer, process
from minifw.core.storage import Storage
from minifw.core.tensor_base import wrap
from minifw.ops.elementwise import COPY

CACHED_CAPTURES = 4  # a capture has its addresses baked in, and a few sets of them may take turns


class Buffer:
    """Memory outside the arena. The next run reuses it, unless a tensor or array still holds it."""

    def __init__(self, backend: Backend, nbytes: int) -> None:
        self.backend, self.nbytes = backend, nbytes
        self.owner, self.pointer = backend.allocate(nbytes)
        self._references_when_free = sys.getrefcount(self.owner)

    def reclaim(self) -> int:
        if sys.getrefcount(self.owner) > self._references_when_free:
            self.owner, self.pointer = self.backend.allocate(self.nbytes)
        return self.pointer


class Program:
    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        arguments: Iterable[Slot],
        feeds: Mapping[Slot, Callable[[], Array]],
    ) -> None:
        self.backend = backend
        self._steps: list[tuple[Node, Plan]] = [(node, _plan_of(node)) for node in graph]
        touched = dict.fromkeys(x.slot for node, _ in self._steps for x in node.reads + node.writes)
        self.outside = [slot for slot in touched if slot.origin is Origin.OUTSIDE]
        self.written = {slot for slot in touched if graph.writers[slot]}

        # Each slot outside the arena is a buffer, except the feeds, which share one upload.
        self._feeds, self._homes, feed_bytes = dict(feeds), {}, 0
        self._feed_buffer = Buffer(backend, sum(rounded(slot.nbytes) for slot in feeds))
        self._staging = np.zeros(self._feed_buffer.nbytes, np.uint8)
        for slot in feeds:
            self._homes[slot] = self._feed_buffer, feed_bytes
            feed_bytes += rounded(slot.nbytes)
        own = [slot for slot in graph.results if slot.origin is Origin.STEP]
        for slot in (*arguments, *own):
            self._homes[slot] = Buffer(slot.backend, slot.nbytes), 0
        self._buffers = list(dict.fromkeys(buffer for buffer, _ in self._homes.values()))

        self._offsets: dict[Slot | Node, int] = {}  # in the arena; a node's is its workspace's
        self._arena = Unshared(backend) if process.unshared_memory else Arena(backend.arena_slack)
        self._plan_arena(graph, self._arena)
        self.arena_bytes = self._arena.size
        self._waits = waits_of(self._steps, self._offsets)
        self._scratch = scratch_for(self, backend, self.arena_bytes)
        self._captures: dict[tuple[int, ...], Callable[[], None]] = {}

    def _plan_arena(self, graph: Graph, arena: Arena) -> None:
        last_use = {x.slot: node for node, _ in self._steps for x in node.reads + node.writes}
        for node, plan in self._steps:
            slots = dict.fromkeys(x.slot for x in node.reads + node.writes)
            private = [slot for slot in slots if graph.is_private(slot)]
            new = [slot for slot in private if slot not in self._offsets]
            spent = [slot for slot in private if last_use[slot] is node and slot not in new]
            for heir, slot in _heirs(node, spent, new).items():
                self._offsets[heir] = self._offsets[slot]
                private.remove(slot)
            for slot in private:
                if slot not in self._offsets:
                    self._offsets[slot] = arena.take(slot.nbytes)
            if plan.workspace:
                self._offsets[node] = arena.take(plan.workspace)
                arena.free(self._offsets[node], plan.workspace)
            for slot in private:
                if last_use[slot] is node:
                    arena.free(self._offsets[slot], slot.nbytes)

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    @functools.cached_property
    def kernels(self) -> Counter[str]:
        """How many kernels a run starts, by op."""
        counts: Counter[str] = Counter()
        for node, plan in self._steps:
            counts[node.op.name] += plan.kernels
        return counts

    @property
    def nodes(self) -> list[Node]:
        return [node for node, _ in self._steps]

    def address(self, slot: Slot) -> int:
        buffer, start = self._homes[slot]
        return buffer.pointer + start

    def storage(self, slot: Slot) -> Storage:
        """The latest run's memory for a slot. While it is held, later runs use other memory."""
        (buffer, start), before = self._homes[slot], slot.first_byte
        pointer = buffer.pointer + start - before
        return Storage(slot.backend, before + slot.nbytes, buffer.owner, pointer)

    def promise(self, place: Place) -> Callable[[], Tensor]:
        """Makes a tensor of a result, until the next run. It keeps only that buffer alive."""
        (buffer, _), (_, layout, offset) = self._homes[place.slot], place

        def tensor() -> Tensor:
            storage = Storage(buffer.backend, buffer.nbytes, buffer.owner, buffer.pointer)
            return wrap(storage, layout, offset)

        return tensor

    def run(self, arguments: Mapping[Slot, Tensor], outside: list[int]) -> None:
        """Run on these arguments, with `self.outside` at these addresses."""
        with self._scratch.lent(self.arena_bytes) as arena:
            replay = self._replay_at(arena, outside)
            for slot, tensor in arguments.items():
                _copy(self._stand_in(slot, tensor), tensor)
            if self._feeds:
                for slot, read in self._feeds.items():
                    start = self._homes[slot][1]
                    self._staging[start : start + slot.nbytes] = read().reshape(-1).view(np.uint8)
                self.backend.upload(self._feed_buffer.pointer, self._staging)
            replay()

    def _replay_at(self, arena: int, outside: list[int]) -> Callable[[], None]:
        addresses = (arena, *map(Buffer.reclaim, self._buffers), *outside)
        if process.observer is not None:
            launches = self._launches(arena, outside)
            return functools.partial(self._launch_observed, process.observer, launches)
        if (replay := self._captures.get(addresses)) is None:
            if len(self._captures) == CACHED_CAPTURES:
                del self._captures[next(iter(self._captures))]
            replay = self.backend.capture(self._launches(arena, outside))
            self._captures[addresses] = replay
        return replay

    def _launch_observed(self, observer: Observer, launches: list[Launch]) -> None:
        """One launch at a time: a graph would show as one."""
        for node, (plan, arguments, _) in zip(self.nodes, launches, strict=True):
            node.op.launch_observed(observer, self.backend, plan, node.described_inputs, arguments)

    def copy_back(self, slot: Slot, argument: Tensor) -> None:
        _copy(argument, self._stand_in(slot, argument))

    def _stand_in(self, slot: Slot, argument: Tensor) -> Tensor:
        layout = argument._layout
        return wrap(self.storage(slot), layout, slot.first_byte // layout.dtype.itemsize)

    def _launches(self, arena: int, outside: list[int]) -> list[Launch]:
        base = 0 if isinstance(self._arena, Unshared) else arena
        starts: dict[Any, int] = {key: base + offset for key, offset in self._offsets.items()}
        starts.update({slot: self.address(slot) for slot in self._homes})
        starts.update(zip(self.outside, outside, strict=True))

        def argument(value: Any) -> Any:
            if type(value) is Place:
                return starts[value.slot] + value.byte
            return 0 if value is None else value

        return [
            Launch(
                plan, [*map(argument, (*node.inputs, *node.outputs)), starts.get(node, 0)], after
            )
            for (node, plan), after in zip(self._steps, self._waits, strict=True)
        ]


def _heirs(node: Node, spent: Collection[Slot], new: Collection[Slot]) -> dict[Slot, Slot]:
    """Those `new` outputs that can take the memory of a `spent` input, each with that input."""
    read = [place.slot for place in node.reads]
    outputs = [x for x in node.writes if x.slot in new and x.fills_slot]
    heirs: dict[Slot, Slot] = {}
    for index in node.op.overwritable(len(node.inputs)):
        x = node.inputs[index]
        if type(x) is Place and x.slot in spent and x.fills_slot and read.count(x.slot) == 1:
            heir = next((y for y in outputs if y.layout == x.layout and y.slot not in heirs), None)
            heirs |= {heir.slot: x.slot} if heir else {}
    return heirs


def _copy(target: Tensor, source: Tensor) -> None:
    """Between equal layouts. A few columns of a large tensor must not cost its whole span."""
    backend, layout = source._storage.backend, source._layout
    if layout.nbytes > 2 * layout.numel * layout.dtype.itemsize:
        COPY.run(backend, [source], [target], {})
    else:
        backend.copy(target._pointer, source._pointer, layout.nbytes)


def _plan_of(node: Node) -> Plan:
    plan = node.plan()
    assert plan is not None, "the late passes expand every op that no kernel takes"
    return plan
