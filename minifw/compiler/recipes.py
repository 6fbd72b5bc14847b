"""Saved values that a later backward works out again, so that forward need not store them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.recomputation import cheap_source
from minifw.compiler.places import Origin, Place, Slot
from minifw.compiler.tracer import Tracer
from minifw.core.state import Mode
from minifw.core.storage import Storage
from minifw.core.tape import Saved
from minifw.core.tensor_base import allocate, wrap


def _is_worth_repeating(graph: Graph, node: Node, needed: Collection[Slot]) -> bool:
    source = cheap_source(graph, node)
    if source is None or not (
        source.slot in needed or source.layout.nbytes <= node.writes[0].layout.nbytes
    ):
        return False
    return all(
        not graph.is_written(x.slot, after=node)
        and (x.slot in needed or x.slot.origin in (Origin.STEP, Origin.ARGUMENT))
        for x in node.reads
    )


class Recipes:
    def __init__(self, tracer: Tracer, saved: Sequence[Saved]) -> None:
        graph = tracer.graph
        slots = [tracer.slot_of(each.storage) for each in saved]
        needed = set(slots)
        self._nodes: list[Node] = []
        for node in reversed(list(graph)) if tracer.passes.recomputes(tracer) else ():
            if node.writes[0].slot in needed and _is_worth_repeating(graph, node, needed):
                needed = needed - {node.writes[0].slot} | {place.slot for place in node.reads}
                self._nodes.insert(0, dataclasses.replace(node))  # late passes change the original
        tracer.passes.count_recomputed(len(self._nodes))
        self._dropped = [pair for pair in zip(saved, slots, strict=True) if pair[1] not in needed]
        # What forward must still keep, by the Storages that stand for it in backward.
        self.kept: dict[Storage, Slot] = {
            each.storage: slot for each, slot in zip(saved, slots, strict=True) if slot in needed
        }
        self._ingredients = {slot: storage for storage, slot in self.kept.items()}
        for slot in needed - self._ingredients.keys():
            self._ingredients[slot] = Storage(slot.backend, slot.first_byte + slot.nbytes)
            self.kept[self._ingredients[slot]] = slot

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Within this block, the dropped values are there again."""
        storages: dict[Slot, Any] = dict(self._ingredients)
        with Mode(grad_enabled=False):
            for node in self._nodes:
                inputs = [
                    wrap(storages[x.slot], x.layout, x.offset) if type(x) is Place else x
                    for x in node.inputs
                ]
                (made,) = node.writes
                result = allocate(made.slot.backend, made.layout)
                storages[made.slot] = node.op.apply(inputs, node.settings, [result])[0]._storage
        originals = [saved.storage for saved, _ in self._dropped]
        for saved, slot in self._dropped:
            saved.storage, saved.version = storages[slot], storages[slot].writes.watched
        try:
            yield
        finally:
            for (saved, _), original in zip(self._dropped, originals, strict=True):
                saved.storage = original
