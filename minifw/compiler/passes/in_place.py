"""An op between a slice and a tensor of its own works in place on the slice instead.

So rotary positions leave q and k in the packed tensor that is kept for v anyway.
"""

from __future__ import annotations

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.places import Place, are_apart, counterpart


def _replaced(values: list[Place], own: Place, part: Place) -> dict[int, Place] | None:
    """By position, what takes the place of each of `values` that lies in `own`."""
    inside = {i: x for i, x in enumerate(values) if type(x) is Place and x.slot is own.slot}
    moved = {i: counterpart(x, own, part) for i, x in inside.items()}
    usable = {i: x for i, x in moved.items() if x is not None and x.is_aligned}
    return usable if len(usable) == len(inside) else None


def _merged(values: list[Place], changes: dict[int, Place]) -> list[Place]:
    return [changes.get(index, value) for index, value in enumerate(values)]


class SlicesInPlace(LatePass):
    name = "slices_in_place"
    _kernel = "rotary"

    def run(self, graph: Graph) -> int:
        count = 0
        for node in graph:
            if node.op.may_overwrite is None or node.op.inputs.index(node.op.may_overwrite):
                continue
            source, target = node.inputs[0], node.outputs[0]
            is_read_once = [x.slot for x in node.reads].count(source.slot) == 1
            if source.layout[:2] != target.layout[:2] or not is_read_once:
                continue
            if target.fills_slot and not (source.fills_slot or source.layout.overlaps_itself):
                count += self._over_source(graph, node, source, target)
            elif source.fills_slot and not target.fills_slot:
                count += self._over_target(graph, node, source, target)
        return count

    @staticmethod
    def _over_source(graph: Graph, node: Node, source: Place, target: Place) -> bool:
        if not (graph.is_private(source.slot) and graph.is_private(target.slot)):
            return False
        users = graph.readers[source.slot] | graph.writers[source.slot]
        later = (
            x for user in users if user.position > node.position for x in user.reads + user.writes
        )
        if not graph.is_pure(node) or any(
            x.slot is source.slot and not are_apart(x, source) for x in later
        ):
            return False
        changes = {}
        for reader in graph.readers[target.slot]:
            moved = _replaced(list(reader.inputs), target, source)
            if moved is None or not all(reader.op.can_load(i, x.layout) for i, x in moved.items()):
                return False
            changes[reader] = _merged(list(reader.inputs), moved)
        for reader, inputs in changes.items():
            graph.change(reader, inputs=inputs)
        graph.change(node, outputs=[source])
        return True

    @staticmethod
    def _over_target(graph: Graph, node: Node, source: Place, target: Place) -> bool:
        producer = graph.producer(source.slot)
        if producer is None or graph.readers[source.slot] != {node}:
            return False
        if not (graph.is_private(source.slot) and graph.is_free(target, producer, node)):
            return False
        outputs = list(producer.outputs)
        moved = _replaced(outputs, source, target)
        if moved is None or not all(
            producer.op.can_store(producer.described_inputs, i, outputs[i].layout, x.layout)
            for i, x in moved.items()
        ):
            return False
        graph.change(producer, outputs=_merged(outputs, moved))
        graph.change(node, inputs=[target, *node.inputs[1:]])
        return True
