"""The passes, in the order that they run."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from minifw.compiler.passes.attention import Attention
from minifw.compiler.passes.base import BasePass, LatePass, Pass, Report
from minifw.compiler.passes.casts import CastsIntoReaders, WeightCasts
from minifw.compiler.passes.cleanup import CommonSubexpressions, DeadCode
from minifw.compiler.passes.concat import TransposeFlattenConcat
from minifw.compiler.passes.convolution import (
    BatchNormAct,
    Conv2dBiasAct,
    FoldBatchNorm,
    GradientSums,
    MomentsIntoBatchNorm,
)
from minifw.compiler.passes.copies import CopiesIntoProducers, CopiesIntoReaders
from minifw.compiler.passes.embeddings import EmbeddingSumLayerNorm
from minifw.compiler.passes.fusion_groups import FusionGroups
from minifw.compiler.passes.gates import Swiglu
from minifw.compiler.passes.head import ChunkedHead, LossWithGradient
from minifw.compiler.passes.in_place import SlicesInPlace
from minifw.compiler.passes.matching import Match
from minifw.compiler.passes.products import ProductEpilogues
from minifw.compiler.passes.projections import (
    GatedMatmul,
    GroupedQueries,
    MultiheadMatmul,
    PackedSelfAttention,
)
from minifw.compiler.passes.recomputation import ActivationsAgain, Recomputation
from minifw.compiler.passes.residuals import AddNorm, BiasActDropout, BiasDropoutAdd
from minifw.compiler.passes.rotary import Rotary
from minifw.compiler.passes.rotary_gradients import RotaryIntoAttention
from minifw.compiler.passes.row_groups import RowGroups
from minifw.compiler.passes.spellings import ActivationByHand, NormByHand
from minifw.compiler.passes.sums import SumsIntoNorms, SumsIntoProducts
from minifw.compiler.sketches import sketch
from minifw.core.formula import Along
from minifw.core.tape import Record

if TYPE_CHECKING:
    from minifw.compiler.tracer import Tracer

# Those that make an op come before those that fuse it further, and larger patterns before smaller.
PATTERN_PASSES: tuple[Pass, ...] = (
    NormByHand(),
    ActivationByHand(),
    Swiglu(),
    GatedMatmul(),
    Rotary(),
    Attention(),
    GroupedQueries(),
    MultiheadMatmul(),
    PackedSelfAttention(),
    FoldBatchNorm(),
    BatchNormAct(),
    Conv2dBiasAct(),
    EmbeddingSumLayerNorm(),
    TransposeFlattenConcat(),
    AddNorm(),
    BiasDropoutAdd(),
    BiasActDropout(),
)
LATE_PASSES: tuple[LatePass, ...] = (
    DeadCode(),
    CommonSubexpressions(),
    SumsIntoProducts(),
    SumsIntoNorms(),
    CastsIntoReaders(),
    DeadCode(),
    CopiesIntoProducers(),
    CopiesIntoReaders(),
    RotaryIntoAttention(),
    SlicesInPlace(),
    GradientSums(),
    MomentsIntoBatchNorm(),
    LossWithGradient(),
    ChunkedHead(),
    WeightCasts(),
    Recomputation(),
    DeadCode(),
    RowGroups(Along.ROW),
    FusionGroups(),
    ProductEpilogues(),
    ActivationsAgain(),
    RowGroups(Along.COLUMNS, Along.ALL),  # of what no product has taken
)
_registered: list[Pass] = []


def list_passes() -> list[str]:
    """The names of all passes, in the order that they first run."""
    return list(dict.fromkeys(x.name for x in (*_registered, *PATTERN_PASSES, *LATE_PASSES)))


def register_pass(new: Pass) -> None:
    """Run a pass in every later trace, ahead of the built-in ones."""
    if not isinstance(new, Pass):
        raise TypeError(f"register_pass: expected an instance of a Pass, not {new!r}.")
    name = getattr(new, "name", None)
    if not (name and isinstance(name, str)):
        raise ValueError(f"register_pass: {type(new).__name__} has no name. Set `name` on it.")
    if name in list_passes():
        raise ValueError(f"register_pass: there already is a pass named {name!r}.")
    _registered.append(new)


def unregister_pass(name: str) -> None:
    found = [x for x in _registered if x.name == name]
    if not found:
        raise ValueError(
            f"unregister_pass: no pass was registered as {name!r}. To switch off a built-in one, "
            "use compile(..., without=[name])."
        )
    _registered.remove(found[0])


def checked_names(without: Collection[str]) -> tuple[str, ...]:
    names = (without,) if isinstance(without, str) else tuple(without)
    if unknown := [name for name in names if name not in list_passes()]:
        raise ValueError(f"compile: there is no pass {unknown[0]!r}. There are {list_passes()}.")
    return names


class Pipeline:
    """The passes of one trace, and what they have done."""

    def __init__(self, without: Collection[str]) -> None:
        self._patterns = [*_registered, *PATTERN_PASSES]
        self.report = Report({name: 0 for name in list_passes() if name not in without})

    def _is_on(self, candidate: BasePass, tracer: Tracer) -> bool:
        suits = tracer.backend is not None and candidate._suits(tracer.backend)
        return suits and candidate.name in self.report.counts

    def run_patterns(
        self,
        tracer: Tracer,
        records: Collection[Record] | None = None,
        watched: Collection[Record] = (),
    ) -> None:
        """Rewrite the nodes of `records` before their backward is traced, or else all the rest."""
        self.report.unfused = self.report.unfused or sketch(tracer.graph)
        ends = [node for node in tracer.graph if records is None or node.record in records]
        misses = []
        for pattern in (x for x in self._patterns if self._is_on(x, tracer)):
            match = Match(tracer, pattern.name, None if records is None else set(ends), watched)
            possible = set(ends).intersection(pattern._possible_ends(tracer.graph))
            for node in sorted(possible, key=lambda node: node.position, reverse=True):
                if not node.is_settled and node.outputs[0] and pattern.rewrite(node, match):
                    self.report.counts[pattern.name] += 1
            ends += match._added
            misses += match._misses
        for node in ends:
            node.is_settled = True
        self.report.near_misses += (text for node, text in misses if not node.is_replaced)

    def merge_saved_repeats(self, tracer: Tracer) -> None:
        """Ahead of a backward that is left to the caller, for which saved values become results."""
        if not self._is_on(merger := CommonSubexpressions(), tracer):
            return
        originals = merger.merge(tracer.graph)
        self.report.counts[merger.name] += len(originals)
        pairs = (zip(old.writes, new.writes, strict=True) for old, new in originals.items())
        moved = {old.slot: new.slot for each in pairs for old, new in each}
        for storage, slot in list(tracer.slots.items()):
            tracer.slots[storage] = moved.get(slot, slot)

    def recomputes(self, tracer: Tracer) -> bool:
        return self._is_on(Recomputation(), tracer)

    def count_recomputed(self, count: int) -> None:
        if count:
            self.report.counts[Recomputation.name] += count

    def run_late(self, tracer: Tracer) -> None:
        """Tidy the whole step, backward included, until a kernel takes every node."""
        while True:
            # Planning compiles a kernel, so it waits until the passes have settled the types.
            while _expand_definitions(tracer, ask_kernels=False):
                pass
            for late in (x for x in LATE_PASSES if self._is_on(x, tracer)):
                self.report.counts[late.name] += late.run(tracer.graph)
            if not _expand_definitions(tracer, ask_kernels=True):
                self.report.near_misses += tracer.graph.near_misses
                return


def _expand_definitions(tracer: Tracer, *, ask_kernels: bool) -> bool:
    """Trace the definition of each op that has no kernel. Return whether there was any."""
    expanded = False
    for node in tracer.graph:
        op, backend = node.op, node.writes[0].slot.backend
        is_offered = op.kernel in backend.planners or (backend.runs_references and op.reference)
        if node.plan() is None if ask_kernels else not is_offered and op.definition:
            tracer.graph.remove(node)
            with tracer.recording_at(node):
                tensors = tracer.tensors_at([*node.inputs, *node.outputs])
                count = len(node.inputs)
                op.write_definition(tensors[:count], tensors[count:], node.settings)
            expanded = True
    return expanded
