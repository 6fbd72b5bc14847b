"""A kernel whose result is only added to another gradient adds that itself."""

from __future__ import annotations

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.places import Place, counterpart, steps_of
from minifw.core import dtypes
from minifw.ops.arithmetic import ADD
from minifw.ops.elementwise import COPY
from minifw.ops.matmul import MATMUL
from minifw.ops.norms import NORM_BACKWARD


def _before_widening(graph: Graph, place: Place, reader: Node) -> tuple[Place, Node]:
    """A value and its reader, from before a cast to float32 that serves `reader` alone."""
    cast = graph.producer(place.slot)
    if (
        cast is None
        or cast.op is not COPY
        or not cast.reads
        or not _is_only_for(graph, place, reader)
    ):
        return place, reader
    (source,), (target,) = cast.reads, cast.writes
    if graph.is_written(source.slot, after=cast, until=reader):
        return place, reader
    widens = source.layout.dtype in dtypes.HALVES and target.layout.dtype is dtypes.float32
    same = (
        widens and source.layout.shape == target.layout.shape and counterpart(place, target, source)
    )
    return (same, cast) if same else (place, reader)


def _is_only_for(graph: Graph, place: Place, reader: Node) -> bool:
    is_read_once = [x.slot for x in reader.reads].count(place.slot) == 1
    return graph.is_private(place.slot) and graph.readers[place.slot] == {reader} and is_read_once


class SumsIntoProducts(LatePass):
    """For gradients that meet at a value with several users, or are added to a `.grad`."""

    name = "sums_into_products"
    devices = ("cuda",)

    def run(self, graph: Graph) -> int:
        adds = [x for x in graph if x.op is ADD and x.phase and len(x.reads) == 2]
        return sum(self._fuse(graph, add, 1) or self._fuse(graph, add, 0) for add in adds)

    @staticmethod
    def _fuse(graph: Graph, add: Node, index: int) -> bool:
        (total,), other = add.writes, add.inputs[1 - index]
        if any(x.layout[:2] != total.layout[:2] for x in add.reads):
            return False
        made, reader = _before_widening(graph, add.inputs[index], add)
        product = graph.producer(made.slot)
        if product is None or product.op is not MATMUL or product.inputs[2] or product.retyped:
            return False
        if not (made.fills_slot and _is_only_for(graph, made, reader)):
            return False
        if not made.layout.dtype.is_floating_point or product.reads[0].layout.numel == 0:
            return False

        # Two half-precision gradients are still rounded twice in all, and half the bytes travel.
        narrow, _ = _before_widening(graph, other, add)
        stays_narrow = reader is not add and narrow.layout.dtype is made.layout.dtype
        other = narrow if stays_narrow else other
        own = product.outputs[0]
        addend = counterpart(own, made, other)
        target = own if stays_narrow else counterpart(own, made, total)
        if not (addend and target and addend.is_aligned and target.is_aligned):
            return False
        if len({steps_of(x.layout) for x in (own, addend, target)}) > 1:
            return False
        sooner = [
            x for x in graph.writers[other.slot] if product.position <= x.position < add.position
        ]
        if sooner or not (stays_narrow or _can_write_sooner(graph, total, product, add)):
            return False
        graph.change(product, inputs=[*product.inputs[:2], addend], outputs=[target])
        if reader is not add:
            graph.remove(reader)
        if stays_narrow:
            graph.change(add, op=COPY, inputs=[made])
        else:
            graph.remove(add)
        return True


def _can_write_sooner(graph: Graph, total: Place, product: Node, add: Node) -> bool:
    users = graph.readers[total.slot] | graph.writers[total.slot]
    is_partly_in_place = any(x.slot is total.slot and x != total for x in add.reads)
    return not is_partly_in_place and not any(
        product.position <= x.position < add.position for x in users
    )


class SumsIntoNorms(LatePass):
    """The gradient that goes around a norm, where no add before it has made the two one op."""

    name = "sums_into_norms"

    def run(self, graph: Graph) -> int:
        adds = [x for x in graph if x.op is ADD and len(x.reads) == 2]
        return sum(self._fuse(graph, add, 1) or self._fuse(graph, add, 0) for add in adds)

    @staticmethod
    def _fuse(graph: Graph, add: Node, index: int) -> bool:
        made, other, total = add.inputs[index], add.inputs[1 - index], add.outputs[0]
        norm = graph.producer(made.slot)
        if norm is None or norm.op is not NORM_BACKWARD or norm.outputs[0] != made:
            return False
        if norm.inputs[1] or any(norm.outputs[3:]) or norm.settings.get("alpha", 1) != 1:
            return False  # its other results would see the addend
        if not (made.layout == other.layout == total.layout and _is_only_for(graph, made, add)):
            return False
        is_ready = (
            not graph.is_written(other.slot, norm, add) and norm not in graph.writers[other.slot]
        )
        if not (is_ready and graph.is_free(total, norm, add)):
            return False
        graph.remove(add)
        inputs = [norm.inputs[0], other, *norm.inputs[2:]]
        graph.change(norm, inputs=inputs, outputs=[total, *norm.outputs[1:]])
        return True
