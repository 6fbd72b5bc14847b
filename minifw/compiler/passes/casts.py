"""Casts and copies cost a trip through memory, so they are handed to their neighbours."""

from __future__ import annotations

from typing import Any

from minifw.compiler.graph import Graph, Node, Origin, Place
from minifw.compiler.passes.base import LatePass
from minifw.core import dtypes
from minifw.core.layout import Layout
from minifw.ops.elementwise import COPY
from minifw.ops.multi_tensor import COPY_ALL


def _cast_source(node: Node | None) -> Place | None:
    """What a node casts between float types, if it keeps each element in its position."""
    if node is None or node.op is not COPY or type(node.inputs[0]) is not Place:
        return None
    source: Place = node.inputs[0]
    before, after = source.layout, node.outputs[0].layout
    floats = before.dtype.is_floating_point and after.dtype.is_floating_point
    return source if floats and before[1:] == after[1:] and before.is_dense else None


class CastsIntoReaders(LatePass):
    """A kernel that widens as it loads can read the half-precision original."""

    name = "casts_into_readers"

    def run(self, graph: Graph) -> int:
        count = 0
        for node in graph:
            for index in map(node.op.inputs.index, node.op.reads_any_float):
                place = node.inputs[index]
                cast = graph.producer(place.slot) if place else None
                source = _cast_source(cast)
                if not (cast and source) or graph.is_written(source.slot, after=cast, until=node):
                    continue
                element = source.layout.dtype
                if element in dtypes.HALVES and place.layout.dtype is dtypes.float32:
                    inputs = list(node.inputs)
                    layout = place.layout._replace(dtype=element)
                    inputs[index] = Place(source.slot, layout, source.offset + place.offset)
                    graph.change(node, inputs=inputs)
                    count += 1
        return count


def _as_produced(made: Layout, source: Layout, target: Layout) -> Layout | None:
    """Where the elements go, in the producer's own shape. `source` is a view of all of `made`."""
    in_memory_order = target.permuted(source.order).reshaped(made.permuted(made.order).shape)
    if in_memory_order is None:
        return None
    placed = in_memory_order.permuted([made.order.index(dim) for dim in range(made.ndim)])
    # The stride of a dimension of size one means nothing, so keep the producer's.
    strides = zip(made.shape, made.strides, placed.strides, strict=True)
    return placed._replace(strides=tuple(old if size == 1 else new for size, old, new in strides))


def _are_apart(one: Place, other: Place) -> bool:
    if one.layout != other.layout:
        return False
    element, shape, strides = one.layout
    return not Layout(element, (2, *shape), (abs(one.offset - other.offset), *strides)).may_overlap


class CopiesIntoProducers(LatePass):
    """A value that is only copied is written straight to the copy's target, type and strides.

    This is how a weight's gradient leaves its product in float32, and how the gradients of q, k
    and v land in one packed tensor.
    """

    name = "copies_into_producers"

    def run(self, graph: Graph) -> int:
        return sum(self._forward(graph, node) for node in graph if node.op is COPY and node.reads)

    def _forward(self, graph: Graph, copy: Node) -> bool:
        (source,), (target,) = copy.reads, copy.writes
        producer = graph.producer(source.slot)
        if producer is None or not graph.is_private(source.slot) or not source.fills_slot:
            return False
        if graph.readers[source.slot] != {copy} or source.layout.shape != target.layout.shape:
            return False
        outputs = list(producer.outputs)
        index = next(i for i, x in enumerate(outputs) if x and x.slot is source.slot)
        made = outputs[index].layout
        layout = _as_produced(made, source.layout, target.layout)
        if layout is None or (layout.dtype is not made.dtype and index in producer.retyped):
            return False
        place = target._replace(layout=layout)
        if not self._is_free(graph, place, producer, copy):
            return False
        if not producer.op.can_store(producer.described_inputs, index, made, layout):
            return False
        outputs[index] = place
        graph.remove(copy)
        graph.change(producer, outputs=outputs)
        if layout.dtype is not made.dtype:
            producer.retyped.add(index)
        return True

    @staticmethod
    def _is_free(graph: Graph, target: Place, producer: Node, copy: Node) -> bool:
        """Whether the target may be written as early as the producer runs."""
        if target.slot.origin is not Origin.STEP or not target.is_aligned:
            return False
        users = graph.readers[target.slot] | (graph.writers[target.slot] - {producer})
        if any(producer.position <= user.position < copy.position for user in users):
            return False
        return all(_are_apart(x, target) for x in producer.writes if x.slot is target.slot)


class WeightCasts(LatePass):
    """Autocast's casts of all the weights become one kernel."""

    name = "weight_casts"
    kernel = "copy_all"

    def run(self, graph: Graph) -> int:
        groups: dict[Any, list[Node]] = {}
        for node in graph:
            source, target = _cast_source(node), node.outputs[0]
            if source is None or source.slot.origin is not Origin.OUTSIDE or not source.is_aligned:
                continue
            is_unchanged = all(node.position < x.position for x in graph.writers[source.slot])
            if is_unchanged and graph.producer(target.slot) is node:
                groups.setdefault((source.layout.dtype, target.layout.dtype), []).append(node)
        merged = [casts for casts in groups.values() if len(casts) > 1]
        for casts in merged:
            for cast in casts:
                graph.remove(cast)
            sources, targets = [x.inputs[0] for x in casts], [x.outputs[0] for x in casts]
            graph.add(Node(COPY_ALL, sources, targets, {}, casts[0].position, casts[0].line))
        return sum(map(len, merged))
