"""The parameter scope: real values for passes to look at, with the guards that keep them true."""

from __future__ import annotations

import weakref

import numpy as np

from minifw.compiler.graph import Graph, Node
from minifw.compiler.guards import Guard
from minifw.compiler.places import Origin, Place, Slot
from minifw.core import host
from minifw.core.dtypes import Array
from minifw.core.state import Mode
from minifw.core.storage import Storage
from minifw.core.tensor_base import wrap

MOST_NODES = 32  # behind one constant

# What has changed once will change again, and each time would cost a trace.
_changeable: weakref.WeakSet[Storage] = weakref.WeakSet()


def _bytes_of(storage: Storage) -> bytes:
    array = np.empty(storage.nbytes, np.uint8)
    storage.backend.download(storage.pointer, array)
    return array.tobytes()


class Snapshot:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._writes, self._bytes = storage, storage.writes.total, _bytes_of(storage)

    def is_current(self, _: None) -> bool:
        """Where NumPy or another library could write unseen, the bytes are always compared."""
        storage = self._storage
        is_shared = storage.backend.runs_references or storage.writes.may_be_unseen
        if is_shared or storage.writes.total != self._writes:
            if _bytes_of(storage) != self._bytes:
                _changeable.add(storage)
                return False
            self._writes = storage.writes.total
        return True


class Constants:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._guards: dict[Slot, Guard] = {}

    @property
    def guards(self) -> list[Guard]:
        return list(self._guards.values())

    def value(self, place: Place, reader: Node) -> Array | None:
        """What `reader` finds at `place`, if no argument, draw or earlier write has a say in it."""
        nodes: set[Node] = set()
        memory: dict[Slot, Storage] = {}
        if not self._collect(place.slot, reader, nodes, memory):
            return None
        for slot in memory.keys() - self._guards.keys():
            if slot.storage is not None:
                path = f"a tensor that was taken for a constant at {reader.line}"
                snapshot = Snapshot(slot.storage)
                self._guards[slot] = Guard(Snapshot.is_current, snapshot, None, True, path)

        def tensors_at(values: list[object]) -> list[object]:
            return [
                wrap(memory[x.slot], x.layout, x.offset) if type(x) is Place else x for x in values
            ]

        with Mode(tracer=None, grad_enabled=False):
            for node in sorted(nodes, key=lambda node: node.position):
                inputs, outputs = tensors_at([*node.inputs]), tensors_at([*node.outputs])
                node.op.run(place.slot.backend, inputs, outputs, node.settings)
            return host.to_array(wrap(memory[place.slot], place.layout, place.offset)).copy()

    def _collect(
        self, slot: Slot, reader: Node, nodes: set[Node], memory: dict[Slot, Storage]
    ) -> bool:
        """Gather the nodes and the memory that a value takes. Return whether it is constant."""
        writers = [x for x in self._graph.writers[slot] if x.position < reader.position]
        if slot.origin is Origin.OUTSIDE and slot.storage is not None:
            memory[slot] = slot.storage
            return not writers and slot.storage not in _changeable
        if slot.origin is not Origin.STEP or not writers:
            return False
        for node in set(writers) - nodes:
            nodes.add(node)
            if len(nodes) > MOST_NODES or any(
                x.slot.origin is not Origin.STEP for x in node.writes
            ):
                return False
            if not all(self._collect(x.slot, node, nodes, memory) for x in node.reads):
                return False
            for made in {place.slot for place in node.writes} - memory.keys():
                memory[made] = Storage(
                    made.backend, made.nbytes, *made.backend.allocate(made.nbytes)
                )
        return True
