"""Attention's backward undoes rotary positions while the gradients are still in its registers."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.places import Place, counterpart, rearranged
from minifw.ops.attention import ATTENTION_BACKWARD
from minifw.ops.generated import ROTARY_ATTENTION_BACKWARD
from minifw.ops.rotary import ROTARY


class Turn(NamedTuple):
    """A rotation, as attention sees it."""

    node: Node
    target: Place
    tables: list[Place | None]  # each (batch, positions, pairs)


def _by_position(table: Place, source: Place, gradient: Place) -> Place | None:
    """A table of the rotation of `source`, a view of `gradient`, if all heads share it."""
    *rows, features = source.layout.shape
    wide = table.layout.broadcast((*rows, features // 2))._replace(shape=source.layout.shape)
    seen = rearranged(wide, source.layout, gradient.layout)
    if seen is None or seen.shape[3] != features or (seen.shape[1] > 1 and seen.strides[1]):
        return None
    layout = seen.permuted((0, 2, 3))
    return table._replace(layout=layout._replace(shape=(*layout.shape[:2], features // 2)))


def _turn_of(graph: Graph, attention: Node, index: int) -> Turn | None:
    """The rotation that is the only user of one of attention's gradients."""
    gradient = attention.outputs[index]
    if graph.producer(gradient.slot) is not attention or not graph.is_private(gradient.slot):
        return None
    if [x.op for x in graph.readers[gradient.slot]] != [ROTARY]:
        return None
    (node,) = graph.readers[gradient.slot]
    (source, *given), (out,) = node.inputs, node.outputs
    if source.slot is not gradient.slot or not source.fills_slot or source.layout.strides[-1] != 1:
        return None
    if any(x.slot is source.slot or graph.is_written(x.slot, attention, node) for x in given if x):
        return None
    target = counterpart(gradient, source, out)
    tables = [x and _by_position(x, source, gradient) for x in given]
    if target is None or tables.count(None) > given.count(None):
        return None
    fits = attention.op.can_store(attention.described_inputs, index, gradient.layout, target.layout)
    return Turn(node, target, tables) if fits and graph.is_free(target, attention, node) else None


class RotaryIntoAttention(LatePass):
    name = "rotary_into_attention"
    _kernel = ROTARY_ATTENTION_BACKWARD.kernel

    def run(self, graph: Graph) -> int:
        return sum(self._fuse(graph, node) for node in graph if node.op is ATTENTION_BACKWARD)

    @staticmethod
    def _fuse(graph: Graph, attention: Node) -> bool:
        q, k = (_turn_of(graph, attention, index) for index in range(2))
        if not (q and k) or q.tables != k.tables or q.node.settings != k.node.settings:
            return False
        fused = dataclasses.replace(
            attention,
            op=ROTARY_ATTENTION_BACKWARD,
            inputs=[*attention.inputs, *q.tables],
            outputs=[q.target, k.target, *attention.outputs[2:]],
            settings={**attention.settings, **q.node.settings},
        )
        return graph.replace_if_planned([attention, q.node, k.node], fused)
