"""A value that is only copied is written straight to the copy's target, in its type and strides.

This is how a weight's gradient leaves its product in float32, and how the gradients of q, k and v
land in one packed tensor.
"""

from __future__ import annotations

import operator

from minifw.compiler.graph import Graph, Node, Place
from minifw.compiler.passes.base import LatePass
from minifw.core.layout import Layout
from minifw.ops.elementwise import COPY, Elementwise


def _whole_moved(made: Layout, source: Layout, target: Place) -> Place | None:
    """Where the elements go, in the producer's own shape. `source` is a view of all of `made`."""
    in_memory_order = target.layout.permuted(source.order).reshaped(made.permuted(made.order).shape)
    if in_memory_order is None:
        return None
    placed = in_memory_order.permuted([made.order.index(dim) for dim in range(made.ndim)])
    # The stride of a dimension of size one means nothing, so keep the producer's.
    triples = zip(made.shape, made.strides, placed.strides, strict=True)
    strides = tuple(old if size == 1 else new for size, old, new in triples)
    return target._replace(layout=placed._replace(strides=strides))


def _slice_moved(part: Place, source: Layout, target: Place) -> Place | None:
    """The same slice of the target, if `part` is a slice of `source`."""
    if part.layout.strides != source.strides:
        return None
    corner, rest = [0] * source.ndim, part.offset
    for dim in source.order:
        if source.shape[dim] > 1:
            corner[dim], rest = divmod(rest, source.strides[dim])
    if not all(map(operator.le, map(operator.add, corner, part.layout.shape), source.shape)):
        return None
    offset = target.offset + sum(map(operator.mul, corner, target.layout.strides))
    return Place(target.slot, target.layout._replace(shape=part.layout.shape), offset)


def _widens_for_elementwise(graph: Graph, source: Place, target: Place) -> bool:
    """Such a cast is better left to the readers' fusion group: half the bytes then travel."""
    readers = graph.readers[target.slot]
    widens = target.layout.dtype.itemsize > source.layout.dtype.itemsize
    only_maps = all(isinstance(x.op, Elementwise) and x.op is not COPY for x in readers)
    return widens and only_maps and graph.is_private(target.slot)


class CopiesIntoProducers(LatePass):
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
            if made.fills_slot:
                place = _whole_moved(made.layout, source.layout, target)
            else:
                place = _slice_moved(made, source.layout, target)
            if place is None or not place.is_aligned:
                return None
            if place.layout.dtype is not made.layout.dtype and index in writer.retyped:
                return None  # the first cast may have rounded it
            if not writer.op.can_store(writer.described_inputs, index, made.layout, place.layout):
                return None
            moved[index] = place
        return moved
