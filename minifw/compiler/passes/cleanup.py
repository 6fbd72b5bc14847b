"""Removing work that nobody needs, or that is done twice."""

from __future__ import annotations

from collections import Counter
from typing import Any

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.places import Place, Slot


class DeadCode(LatePass):
    name = "dead_code"

    def run(self, graph: Graph) -> int:
        count = 0
        for node in reversed(list(graph)):
            slots = [place.slot for place in node.writes]
            if all(graph.is_private(slot) and not graph.readers[slot] - {node} for slot in slots):
                graph.remove(node)
                count += 1
        return count


class CommonSubexpressions(LatePass):
    name = "common_subexpressions"

    def run(self, graph: Graph) -> int:
        return len(self.merge(graph))

    def merge(self, graph: Graph) -> dict[Node, Node]:
        """Return each node that went, with the one that serves for it."""
        originals = {}
        first: dict[Any, Node] = {}
        versions: Counter[Slot] = Counter()
        for node in graph:
            if graph.is_pure(node) and not node.op.heeds_bad_indices:
                key = (
                    node.op,
                    # repr tells 0.0 from -0.0, and 1 from 1.0.
                    *((x, versions[x.slot]) if type(x) is Place else repr(x) for x in node.inputs),
                    *(place and place.layout for place in node.outputs),
                    *node.settings.items(),
                )
                original = first.setdefault(key, node)
                if original is not node and all(graph.is_private(x.slot) for x in node.writes):
                    self._merge(graph, node, original)
                    originals[node] = original
            versions.update(place.slot for place in node.writes)
        return originals

    @staticmethod
    def _merge(graph: Graph, repeat: Node, original: Node) -> None:
        graph.remove(repeat)
        for old, new in zip(repeat.writes, original.writes, strict=True):
            graph.redirect(graph.readers[old.slot], old.slot, new.slot)
