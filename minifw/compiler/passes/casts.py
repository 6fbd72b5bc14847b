"""A cast costs a trip through memory, so its readers take it over, or many become one."""

from __future__ import annotations

from typing import Any

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.places import Origin, Place, counterpart
from minifw.core import dtypes
from minifw.ops.elementwise import COPY
from minifw.ops.multi_tensor import COPY_ALL


def _cast_source(node: Node | None) -> Place | None:
    """What a node casts between float types."""
    if node is None or node.op is not COPY or type(node.inputs[0]) is not Place:
        return None
    source: Place = node.inputs[0]
    before, after = source.layout, node.outputs[0].layout
    floats = before.dtype.is_floating_point and after.dtype.is_floating_point
    return source if floats and before.shape == after.shape else None


def _keeps_positions(source: Place, target: Place) -> bool:
    return source.layout.strides == target.layout.strides and source.layout.is_dense


def _before_cast(reader: Node, index: int, source: Place, target: Place) -> Place | None:
    """Where an input lies in the source of a cast, if the reader can load it from there."""
    place = reader.inputs[index]
    if _keeps_positions(source, target):
        layout = place.layout._replace(dtype=source.layout.dtype)
        return Place(source.slot, layout, source.offset + place.offset)
    moved = None if source.layout.is_expanded else counterpart(place, target, source)
    return moved if moved and moved.is_aligned and reader.op.can_load(index, moved.layout) else None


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
                widens = (
                    source.layout.dtype in dtypes.HALVES and place.layout.dtype is dtypes.float32
                )
                if widens and (moved := _before_cast(node, index, source, cast.outputs[0])):
                    inputs = list(node.inputs)
                    inputs[index] = moved
                    graph.change(node, inputs=inputs)
                    count += 1
        return count


class WeightCasts(LatePass):
    """Autocast's casts of all the weights become one kernel."""

    name = "weight_casts"
    _kernel = "copy_all"

    def run(self, graph: Graph) -> int:
        groups: dict[Any, list[Node]] = {}
        for node in graph:
            source, target = _cast_source(node), node.outputs[0]
            if source is None or source.slot.origin is not Origin.OUTSIDE or not source.is_aligned:
                continue
            if not _keeps_positions(source, target):
                continue
            is_unchanged = all(node.position < x.position for x in graph.writers[source.slot])
            casts = groups.setdefault((source.layout.dtype, target.layout.dtype), [])
            if (
                is_unchanged
                and target.is_aligned
                and graph.is_free(target, (*casts, node)[0], node)
            ):
                casts.append(node)
        merged = [casts for casts in groups.values() if len(casts) > 1]
        for casts in merged:
            for cast in casts:
                graph.remove(cast)
            sources, targets = [x.inputs[0] for x in casts], [x.outputs[0] for x in casts]
            graph.add(Node(COPY_ALL, sources, targets, {}, casts[0].position, casts[0].line))
        return sum(map(len, merged))
