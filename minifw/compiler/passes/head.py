"""A language model's head: a linear layer, cross-entropy, and their gradients.

The logits are by far a step's largest tensor, but each row of them matters only to its own loss.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.places import Place, Slot, new_place
from minifw.core import dtypes
from minifw.core.layout import Layout
from minifw.ops.arithmetic import ADD
from minifw.ops.elementwise import COPY, Elementwise
from minifw.ops.generated import CROSS_ENTROPY_WITH_GRADIENT
from minifw.ops.losses import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD
from minifw.ops.matmul import MATMUL
from minifw.ops.reductions import SUM

CHUNK_BYTES = 400 << 20  # of logits; fewer rows would leave the products short of tiles
LOSSES = (CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD, CROSS_ENTROPY_WITH_GRADIENT)


def _gather(graph: Graph, nodes: list[Node]) -> list[Node] | None:
    """If `nodes` can all run where the last does, the others that must then wait for them."""
    delayed = graph.dependents(nodes, before=nodes[-1])
    read = {place.slot for node in nodes for place in node.reads}
    is_circular = any(place.slot in read for node in delayed for place in node.writes)
    is_overwritten = any(
        node.position < writer.position <= nodes[-1].position and writer not in nodes
        for node in nodes
        for place in node.reads + node.writes
        for writer in graph.writers[place.slot]
    )
    can_wait = graph.can_wait(delayed, until=nodes[-1])
    return delayed if can_wait and not (is_circular or is_overwritten) else None


class LossWithGradient(LatePass):
    name = "loss_with_gradient"
    _kernel = "cross_entropy_with_gradient"

    def run(self, graph: Graph) -> int:
        backwards = [node for node in graph if node.op is CROSS_ENTROPY_BACKWARD]
        return sum(self._fuse(graph, node) for node in backwards)

    @staticmethod
    def _fuse(graph: Graph, backward: Node) -> bool:
        grad, logits, target, statistics = backward.inputs
        forward = graph.producer(statistics.slot)
        if forward is None or list(forward.inputs) != [logits, target]:
            return False
        if graph.readers[statistics.slot] != {backward} or not graph.is_private(statistics.slot):
            return False
        delayed = _gather(graph, [forward, backward])
        if delayed is None or grad.slot is forward.outputs[0].slot:
            return False
        graph.delay(delayed, after=backward)
        graph.remove(forward)
        inputs, outputs = [grad, logits, target], [backward.outputs[0], forward.outputs[0]]
        graph.change(backward, op=CROSS_ENTROPY_WITH_GRADIENT, inputs=inputs, outputs=outputs)
        return True


class Unsplittable(Exception):
    def __init__(self, reason: str = "its logits are not used row by row, all of them") -> None:
        super().__init__(reason)


class Head:
    """All that touches a tensor as wide as the logits, restated for some of the rows."""

    def __init__(self, graph: Graph, logits: Place) -> None:
        self.graph, self.rows = graph, logits.layout.numel // logits.layout.shape[-1]
        self.wide: set[Slot] = set()
        found: set[Node] = set()
        unvisited = [logits.slot]
        while unvisited:
            slot = unvisited.pop()
            self.wide.add(slot)
            for node in (graph.readers[slot] | graph.writers[slot]) - found:
                found.add(node)
                if node.op in LOSSES or isinstance(node.op, Elementwise):
                    places = node.reads + node.writes
                    unvisited += (x.slot for x in places if x.slot.nbytes > logits.slot.nbytes / 4)
        self.nodes = sorted(found, key=lambda node: node.position)
        self._totals: dict[Node, Place] = {}
        self._chunks: dict[Slot, Slot] = {}
        self._start = self._count = 0

    def in_chunks(self, size: int) -> Iterator[Node]:
        if not all(map(self.graph.is_private, self.wide)):
            raise Unsplittable("its logits outlive the step, or come from outside it")
        if any(slot.nbytes % self.rows for slot in self.wide):
            raise Unsplittable
        for node in self.nodes:  # only the losses' statistics may pass by in a narrow tensor
            made = {x.slot for other in self.nodes if other is not node for x in other.writes}
            reads = node.reads[:3] if node.op is CROSS_ENTROPY_BACKWARD else node.reads
            if any(x.slot in made - self.wide for x in reads):
                raise Unsplittable
        for start in range(0, self.rows, size):
            self._start, self._count = start, min(size, self.rows - start)
            self._chunks = {
                x: dataclasses.replace(x, nbytes=x.nbytes // self.rows * self._count)
                for x in self.wide
            }
            for node in self.nodes:
                yield from self._restated(node)
        for node, total in self._totals.items():
            if total != node.outputs[0]:
                yield _like(node, [total], node.outputs, op=COPY, settings={})

    def _part(self, place: Any, *, is_vector: bool = False) -> Any:
        """This chunk's rows of a matrix, or its elements of a vector."""
        if type(place) is not Place:
            return place
        row = () if is_vector else place.layout.shape[-1:]
        shape = (self.rows, *row)
        is_sized = Layout.dense(dtypes.bool, shape).numel == place.layout.numel
        layout = place.layout.reshaped(shape) if is_sized else None
        if layout is None:
            raise Unsplittable
        part = layout._replace(shape=(self._count, *row))
        if place.slot not in self.wide:
            return Place(place.slot, part, place.offset + self._start * layout.strides[0])
        is_whole = layout.strides[0] * layout.dtype.itemsize * self.rows == place.slot.nbytes
        if not is_whole or place.offset >= layout.strides[0]:
            raise Unsplittable
        return Place(self._chunks[place.slot], part, place.offset)

    def _restated(self, node: Node) -> Iterator[Node]:
        out = node.outputs[0]
        if node.op in LOSSES:
            logits = node.inputs[node.op.inputs.index("logits")].layout
            inputs, outputs = (
                [self._part(x, is_vector=x.layout.ndim < logits.ndim) for x in places]
                for places in (node.inputs, node.outputs)
            )
            yield _like(node, inputs, outputs)
        elif isinstance(node.op, Elementwise):
            spread = [
                x._replace(layout=x.layout.broadcast(out.layout.shape)) if type(x) is Place else x
                for x in node.inputs
            ]
            if any(
                x.layout.ndim == 0 and x.layout.dtype is not out.layout.dtype for x in node.reads
            ):
                raise Unsplittable  # with dimensions, it would take part in promotion
            yield _like(node, list(map(self._part, spread)), [self._part(out)])
        elif node.op is MATMUL and node.inputs[1].layout.ndim == 2:
            yield self._product(node)
        elif node.op is SUM and out.layout.numel * self.rows == node.reads[0].layout.numel:
            yield from self._column_sums(node)
        else:
            raise Unsplittable

    def _product(self, node: Node) -> Node:
        (a, b, addend), (out,) = node.inputs, node.outputs
        is_by_rows = out.slot in self.wide or (a.slot in self.wide and a.layout.strides[-1] == 1)
        is_full = addend is not None and addend.layout.ndim > 1
        if is_by_rows and b.slot not in self.wide:
            inputs = [self._part(a), b, self._part(addend) if is_full else addend]
            return _like(node, inputs, [self._part(out)])
        # A weight's gradient: the rows are what it sums over.
        if is_by_rows or a.layout.shape[1:] != (self.rows,) or b.layout.shape[0] != self.rows:
            raise Unsplittable
        total = self._total_of(node)
        if addend is not None and not (is_full and total == out):
            raise Unsplittable
        inputs = [_turned(self._part(_turned(a))), self._part(b), total if self._start else addend]
        return _like(node, inputs, [total])

    def _column_sums(self, node: Node) -> Iterator[Node]:
        (x,), total = node.reads, self._total_of(node)
        if x.layout.ndim - 1 in node.settings["dims"]:
            raise Unsplittable
        total = total._replace(layout=Layout.dense(total.layout.dtype, (1, total.layout.numel)))
        own = new_place(total.slot.backend, total.layout) if self._start else total
        yield _like(node, [self._part(x)], [own], settings={**node.settings, "dims": (0,)})
        if self._start:
            yield _like(node, [total, own], [total], op=ADD, settings={})

    def _total_of(self, node: Node) -> Place:
        """Where a sum over all the chunks is kept. It is not rounded to a half type on the way."""
        if node not in self._totals:
            out = node.outputs[0]
            layout = Layout.dense(dtypes.widened(out.layout.dtype), out.layout.shape)
            self._totals[node] = (
                out if out.layout == layout else new_place(out.slot.backend, layout)
            )
        return self._totals[node]


def _like(node: Node, inputs: Any, outputs: Any, **changes: Any) -> Node:
    return dataclasses.replace(node, inputs=inputs, outputs=outputs, **changes)


def _turned(matrix: Place) -> Place:
    return matrix._replace(layout=matrix.layout.permuted((1, 0)))


class ChunkedHead(LatePass):
    name = "chunked_head"

    def run(self, graph: Graph) -> int:
        count = 0
        for loss in [x for x in graph if x.op in (CROSS_ENTROPY, CROSS_ENTROPY_WITH_GRADIENT)]:
            logits = loss.inputs[loss.op.inputs.index("logits")]
            if logits.slot.nbytes > CHUNK_BYTES and loss in graph.readers[logits.slot]:
                try:
                    self._split(graph, logits)
                    count += 1
                except Unsplittable as reason:
                    miss = f"{self.name}: cross_entropy at {loss.line} is left alone: {reason}"
                    graph.near_misses.append(miss)
        return count

    @staticmethod
    def _split(graph: Graph, logits: Place) -> None:
        head = Head(graph, logits)
        fitting = CHUNK_BYTES * head.rows // logits.slot.nbytes
        chunked = list(head.in_chunks(1 << max(fitting.bit_length() - 1, 0)))
        delayed = _gather(graph, head.nodes)
        if delayed is None:
            raise Unsplittable("its gradient has to wait for all rows' losses, or for other work")
        graph.delay([*chunked, *delayed], after=head.nodes[-1])
        for node in head.nodes:
            graph.remove(node)
        for node in chunked:
            graph.add(node)
