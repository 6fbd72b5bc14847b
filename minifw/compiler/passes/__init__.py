"""The passes, in the order that they run."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from minifw.compiler.passes.base import Report
from minifw.compiler.passes.casts import CastsIntoReaders, WeightCasts
from minifw.compiler.passes.cleanup import CommonSubexpressions, DeadCode
from minifw.compiler.passes.copies import CopiesIntoProducers
from minifw.compiler.passes.fusion_groups import FusionGroups
from minifw.compiler.passes.patterns import AddNorm, BiasActDropout, BiasDropoutAdd, Matcher
from minifw.compiler.passes.products import ProductEpilogues
from minifw.core.tape import Record

if TYPE_CHECKING:
    from minifw.compiler.tracer import Tracer

__all__ = ["Report", "run_late_passes", "run_pattern_passes"]

PATTERN_PASSES = (AddNorm(), BiasDropoutAdd(), BiasActDropout())  # larger patterns first
LATE_PASSES = (
    DeadCode(),
    CommonSubexpressions(),
    CastsIntoReaders(),
    DeadCode(),
    CopiesIntoProducers(),
    WeightCasts(),
    FusionGroups(),
    ProductEpilogues(),
)


def run_pattern_passes(
    tracer: Tracer, records: Collection[Record] | None = None, watched: Collection[Record] = ()
) -> None:
    """Rewrite the nodes of `records` before their backward is traced, or else all that remain."""
    anchors = [node for node in tracer.graph if records is None or node.record in records]
    for pattern in PATTERN_PASSES:
        tracer.report.counts.setdefault(pattern.name, 0)
        match = Matcher(tracer, pattern.name, watched)
        for node in reversed(anchors):  # so that a match is as long as it can be
            if match.can_end_at(node) and pattern.rewrite(node, match):
                tracer.report.counts[pattern.name] += 1
    for node in anchors:
        node.is_settled = True


def _expand_definitions(tracer: Tracer, *, ask_kernels: bool) -> bool:
    """Trace the definition of each op that has no kernel. Return whether there was any."""
    expanded = False
    for node in tracer.graph:
        op, backend = node.op, node.writes[0].slot.backend
        is_offered = op.kernel in backend.planners or (backend.runs_references and op.reference)
        if node.plan() is None if ask_kernels else not is_offered and op.definition:
            with tracer.replacing(node):
                tensors = tracer.tensors_at([*node.inputs, *node.outputs])
                count = len(node.inputs)
                op.write_definition(tensors[:count], tensors[count:], node.settings)
            expanded = True
    return expanded


def run_late_passes(tracer: Tracer) -> None:
    """Tidy the whole step, backward included, until a kernel takes every node."""
    graph, counts = tracer.graph, tracer.report.counts
    while True:
        # Planning compiles a kernel, so it waits until the passes have settled each node's types.
        while _expand_definitions(tracer, ask_kernels=False):
            pass
        for late in LATE_PASSES:
            applies = tracer.backend is not None and late.suits(tracer.backend)
            counts[late.name] = counts.get(late.name, 0) + (late.run(graph) if applies else 0)
        if not _expand_definitions(tracer, ask_kernels=True):
            return
