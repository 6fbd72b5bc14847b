"""A model's first layer: lookups in several tables, their sum and a norm."""

from __future__ import annotations

from minifw._tensor import Tensor
from minifw.compiler.graph import Node
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.ops.arithmetic import ADD
from minifw.ops.embedding import EMBEDDING
from minifw.ops.embedding_norm import EMBEDDING_NORM
from minifw.ops.norms import NORM

MOST_TABLES = 8  # a thread holds a pointer into each; it also ends the search down a long sum

Lookup = tuple[Node, tuple[int, ...]]  # with the shape that its ids have in the sum


def _sum_of_lookups(match: Match, norm: Node) -> tuple[list[Node], list[Lookup]] | None:
    """The adds and the lookups behind a norm, if its input is made of nothing else."""
    total = norm.inputs[0].layout
    adds: list[Node] = []
    lookups: list[Lookup] = []
    unvisited = [(norm, 0)]
    while unvisited:
        reader, index = unvisited.pop()
        found = match._maker(reader, index)
        if found is None or len(adds) >= MOST_TABLES:
            return None
        made, read = found.outputs[0].layout, reader.inputs[index].layout
        has_whole_rows = made.shape[-1:] == read.shape[-1:] == total.shape[-1:]
        if not (has_whole_rows and made.is_contiguous and read.is_contiguous):
            return None
        if found.op is ADD and made.shape == read.shape:
            adds.append(found)
            unvisited += (found, 1), (found, 0)
        elif found.op is EMBEDDING and made.dtype is total.dtype:
            lookups.append((found, read.shape[:-1]))
        else:
            return None
    return (adds, lookups) if adds else None


class EmbeddingSumLayerNorm(Pass):
    """Two or more lookups, adds, then LayerNorm or RMSNorm."""

    name = "embedding_sum_layer_norm"
    _kernel = "embedding_norm"

    def rewrite(self, node: Node, match: Match) -> bool:
        found = _sum_of_lookups(match, node) if node.op is NORM else None
        if found is None:
            return False
        adds, lookups = found
        for lookup, _ in lookups:
            if lookup.settings["padding"] >= 0:
                match.miss(lookup, "it has a padding_idx")
                return False

        def fused() -> Tensor:
            tables = [match.inputs(lookup)[0] for lookup, _ in lookups]
            ids = [match.inputs(lookup)[1].view(shape) for lookup, shape in lookups]
            return EMBEDDING_NORM(*match.inputs(node)[1:], *tables, *ids, **node.settings)

        return match.replace([node, *adds, *(lookup for lookup, _ in lookups)], fused)
