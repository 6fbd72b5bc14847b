"""A cheap value is worked out again in backward, where that saves storing it."""

from __future__ import annotations

import dataclasses

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.passes.row_groups import fold_direction
from minifw.compiler.places import Place, new_place
from minifw.ops.elementwise import Elementwise


def _large_reads(node: Node) -> set[Place]:
    size = node.outputs[0].layout.numel
    return {x for x in node.reads if x.layout.numel == size and not x.layout.is_expanded}


class Recomputation(LatePass):
    """For a value that only kernels of formulas read, and that one tensor of its size determines.

    Those kernels then read that tensor instead.
    """

    name = "recomputation"
    _kernel = "row_group"

    def run(self, graph: Graph) -> int:
        # From the last, since a copy makes its own input a value that backward reads.
        nodes = [x for x in graph if isinstance(x.op, Elementwise) and graph.is_pure(x)]
        return sum(self._repeat(graph, node) for node in reversed(nodes))

    @staticmethod
    def _repeat(graph: Graph, node: Node) -> bool:
        (made,), sources = node.writes, _large_reads(node)
        readers = graph.readers[made.slot]
        later = sorted((x for x in readers if x.phase > node.phase), key=lambda x: x.position)
        if not (later and graph.is_private(made.slot) and len(sources) == 1):
            return False
        if not all(isinstance(x.op, Elementwise) or fold_direction(x) for x in readers):
            return False
        if any(x.slot is made.slot and x != made for reader in later for x in reader.reads):
            return False
        (source,) = sources
        is_kept = any(x.phase > node.phase for x in graph.readers[source.slot])
        if not (is_kept or source.layout.nbytes <= made.layout.nbytes):
            return False
        if not graph.can_wait([node], until=later[0]):
            return False
        again = new_place(made.slot.backend, made.layout)
        copy = dataclasses.replace(node, outputs=[again], position=later[0].position)
        copy.phase = later[0].phase
        graph.delay(later[:1], after=copy)
        graph.add(copy)
        graph.redirect(later, made.slot, again.slot)
        return True
