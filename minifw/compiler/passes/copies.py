"""A copy is left to the kernel that makes its source, or to those that read its target."""

from __future__ import annotations

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.places import Place, counterpart
from minifw.ops.elementwise import COPY, Elementwise


def _widens_for_elementwise(graph: Graph, source: Place, target: Place) -> bool:
    """Such a cast is better left to the readers' fusion group: half the bytes then travel."""
    readers = graph.readers[target.slot]
    widens = target.layout.dtype.itemsize > source.layout.dtype.itemsize
    only_maps = all(isinstance(x.op, Elementwise) and x.op is not COPY for x in readers)
    return widens and only_maps and graph.is_private(target.slot)


class CopiesIntoProducers(LatePass):
    """A value that is only copied is written straight to the copy's target.

    This is how a weight's gradient leaves its product in float32, and how the gradients of q, k
    and v land in one packed tensor.
    """

    name = "copies_into_producers"

    def run(self, graph: Graph) -> int:
        # From the last, so that a chain of copies shortens from its far end.
        copies = [node for node in graph if node.op is COPY and node.reads]
        return sum(self._forward(graph, copy) for copy in reversed(copies))

    def _forward(self, graph: Graph, copy: Node) -> bool:
        (source,), (target,) = copy.reads, copy.writes
        writers = graph.writers[source.slot]
        if not (writers and graph.is_private(source.slot) and source.fills_slot):
            return False
        if graph.readers[source.slot] != {copy} or graph.is_written(source.slot, after=copy):
            return False
        if source.layout.shape != target.layout.shape or source.layout.numel == 0:
            return False
        if _widens_for_elementwise(graph, source, target):
            return False
        if not graph.is_free(target, min(writers, key=lambda node: node.position), copy):
            return False
        moves = {writer: self._moved_outputs(writer, source, target) for writer in writers}
        if None in moves.values():
            return False
        graph.remove(copy)
        for writer, moved in moves.items():
            assert moved is not None
            outputs = [moved.get(index, place) for index, place in enumerate(writer.outputs)]
            graph.change(writer, outputs=outputs)
            if source.layout.dtype is not target.layout.dtype:
                writer.retyped.update(moved)
        return True

    @staticmethod
    def _moved_outputs(writer: Node, source: Place, target: Place) -> dict[int, Place] | None:
        """New places for those outputs that lie in the source, if the writer can store to them."""
        moved = {}
        for index, made in enumerate(writer.outputs):
            if made is None or made.slot is not source.slot:
                continue
            place = counterpart(made, source, target)
            if place is None or not place.is_aligned:
                return None
            if place.layout.dtype is not made.layout.dtype and index in writer.retyped:
                return None  # the first cast may have rounded it
            if not writer.op.can_store(writer.described_inputs, index, made.layout, place.layout):
                return None
            moved[index] = place
        return moved


class CopiesIntoReaders(LatePass):
    """A copy that only rearranges is skipped, if all its readers can read the original."""

    name = "copies_into_readers"

    def run(self, graph: Graph) -> int:
        return sum(self._skip(graph, node) for node in graph if node.op is COPY and node.reads)

    @staticmethod
    def _skip(graph: Graph, copy: Node) -> bool:
        (source,), (target,) = copy.reads, copy.writes
        if source.layout[:2] != target.layout[:2] or source.layout.is_expanded:
            return False
        if not (graph.is_private(target.slot) and graph.is_pure(copy) and target.layout.numel):
            return False
        changes = {}
        for reader in graph.readers[target.slot]:
            if graph.is_written(source.slot, after=copy, until=reader):
                return False
            inputs = changes[reader] = list(reader.inputs)
            for index, place in enumerate(reader.inputs):
                if type(place) is Place and place.slot is target.slot:
                    moved = inputs[index] = counterpart(place, target, source)
                    if moved is None or moved.is_aligned != place.is_aligned:
                        return False
                    if moved.layout != place.layout and not reader.op.can_load(index, moved.layout):
                        return False
        graph.remove(copy)
        for reader, inputs in changes.items():
            graph.change(reader, inputs=inputs)
        return True
