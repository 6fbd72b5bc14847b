"""Launches attention's tiled kernels, unless those for Hopper or cuDNN's are the faster.

Every choice goes by shape, never by timing. Forward and backward must choose alike, since they
share the rows' statistics and the dropout mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda import cudnn_attention, hopper_attention
from minifw.kernels.cuda.attention_tiling import BACKWARD, FORWARD, Tiling, padded
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.reduce import plan_reduce
from minifw.kernels.cuda.shaping import THREADS
from minifw.kernels.shaping import ceil_div

SHORT, NARROW = 256, 64  # positions and head size up to which minifw's kernels beat cuDNN's


def _is_short(tiling: Tiling) -> bool:
    longest: int = max(tiling.queries, tiling.keys)
    return longest <= (SHORT if tiling.tensor_cores else tiling.tile)


def _fits_one_block(tiling: Tiling) -> bool:
    """Whether a block has the registers for all three gradients, and owns all that they sum."""
    return tiling.widest <= NARROW and tiling.groups == 1 and not tiling.packed


def _specialist(backend: CudaBackend, signature: Signature) -> ModuleType | None:
    """What plans in the tiled kernels' place. Addresses have no say: backward may meet others."""
    tiling = Tiling(backend, signature._replace(aligned=True), FORWARD)
    if tiling.mask is not None or tiling.packed or tiling.is_empty or not tiling.tensor_cores:
        return None
    if hopper_attention.accepts(tiling):
        return hopper_attention
    if _is_short(tiling) and _fits_one_block(tiling):
        return None
    if signature.settings.get("is_one_off") and tiling.fits:
        return None  # cuDNN would build a graph for each new length
    return cudnn_attention if cudnn_attention.accepts(backend, signature) else None


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if specialist := _specialist(backend, signature):
        plan: Plan | None = specialist.plan_forward(backend, signature)
        return plan
    tiling = Tiling(backend, signature, FORWARD)
    if not tiling.fits:
        return None
    stages = tiling.stages(2 * NARROW)
    shared_bytes = 2 * tiling.key_bytes + stages * tiling.value_bytes
    blocks = tiling.resident_blocks(narrow=4, wide=3)
    kernel = tiling.kernel("attention_forward", shared_bytes, STAGES=stages, BLOCKS=blocks)
    summarise = tiling.summariser()

    def launch(arguments: Sequence[Any]) -> None:
        summarise(arguments)
        kernel(tiling.all_heads * tiling.query_tiles, *tiling.operands(arguments))

    return Plan(launch, tiling.summary_bytes, 1 + (tiling.mask is not None))


class _Backward:
    """One kernel if a block can take a whole head, else two. A mask's gradient adds two more."""

    def __init__(self, backend: CudaBackend, signature: Signature, tiling: Tiling) -> None:
        self.tiling, self.grad_mask = tiling, (*signature.outputs, None)[3]
        self.launches: list[tuple[Kernel, int]] = []
        self.mask_fields: tuple[int, ...] = (1, 1, 1, 1)
        self.finish: Plan | None = None  # adds up the parts of the mask's gradient
        self.backend, self.summarise = backend, tiling.summariser()

        # The workspace holds the mask's summaries, the rows, and then partial sums.
        rows = tiling.all_heads * tiling.query_tiles * tiling.tile
        self.partials_start = tiling.summary_bytes + rows * tiling.row_bytes
        fills_card = tiling.all_heads >= 2 * backend.runtime.multiprocessors
        whole_head = _fits_one_block(tiling) and (_is_short(tiling) or fills_card)
        carries = whole_head and tiling.key_tiles > 1
        self.partial_bytes = carries * rows * tiling.key_width * tiling.value.itemsize
        if not whole_head:
            self._add_queries_kernel()
        self._add_keys_kernel(whole_head)
        if self.grad_mask is not None and self.grad_mask.shape[3] > 1:
            self._add_mask_kernel(self.grad_mask)

    def _add_queries_kernel(self) -> None:
        tiling, stages = self.tiling, self.tiling.stages(2 * NARROW)
        kernel = tiling.kernel(
            "attention_backward_queries",
            (1 + stages) * (tiling.key_bytes + tiling.value_bytes),
            STAGES=stages,
            BLOCKS=tiling.resident_blocks(narrow=3, wide=2),
        )
        self.launches.append((kernel, tiling.all_heads * tiling.query_tiles))

    def _add_keys_kernel(self, whole_head: bool) -> None:
        tiling, stages = self.tiling, self.tiling.stages(NARROW)
        keeps_rows = whole_head and tiling.tensor_cores and _is_short(tiling) and not self.grad_mask
        kernel = tiling.kernel(
            "attention_backward",
            tiling.backward_bytes(stages, SHORT * keeps_rows),
            STAGES=stages,
            BLOCKS=tiling.resident_blocks(narrow=3, wide=2) if tiling.tensor_cores else 1,
            WHOLE_HEAD=whole_head,
            SHARED_ROWS=SHORT * keeps_rows,
        )
        blocks_a_head = 1 if whole_head else tiling.key_tiles
        self.launches.append((kernel, tiling.all_heads // tiling.groups * blocks_a_head))

    def _add_mask_kernel(self, grad_mask: Layout) -> None:
        tiling = self.tiling
        batch, heads, queries, _ = grad_mask.shape
        tiles = batch * heads * ceil_div(queries, tiling.tile) * tiling.key_tiles
        visits = tiling.all_heads * tiling.query_tiles * tiling.key_tiles // tiles
        splits = min(visits, ceil_div(4 * self.backend.runtime.multiprocessors, tiles))
        parts = splits * (tiling.tile if queries == 1 else 1)
        partials = Layout.dense(tiling.value, (parts, grad_mask.numel))
        add = {"expression": "x + y", "identity": "0", "dtype": tiling.value, "dims": (0,)}
        signature = Signature((partials,), (grad_mask,), add, tiling.pointers_aligned)
        self.finish = plan_reduce(self.backend, signature)
        self.partial_bytes = max(self.partial_bytes, padded(partials.nbytes))
        self.mask_fields = batch, heads, queries, splits
        shared_bytes = 2 * (tiling.key_bytes + tiling.value_bytes)
        kernel = tiling.kernel("attention_backward_mask", shared_bytes, STAGES=1)
        self.launches.append((kernel, splits * tiles))

    def _launch(self, arguments: Sequence[Any]) -> None:
        tiling, partial_sums = self.tiling, arguments[-1] + self.partials_start
        fields = (
            *tiling.operands(arguments),
            *tiling.heads(arguments, [*BACKWARD.values()][len(FORWARD) :]),
            *(arguments[-1] + tiling.summary_bytes, partial_sums, tiling.batch, *self.mask_fields),
        )
        self.summarise(arguments)
        for kernel, blocks in self.launches:
            kernel(blocks, *fields)
        if self.finish is not None:
            self.finish.launch((partial_sums, arguments[-2], partial_sums + self.partial_bytes))
        elif self.grad_mask is not None:  # adding one number to a whole row changes no weight
            self.backend.runtime.zero(arguments[-2], self.grad_mask.nbytes)

    def plan(self) -> Plan:
        workspace = self.partials_start + self.partial_bytes
        kernels = len(self.launches) + (self.tiling.mask is not None)
        if self.finish is not None:
            workspace, kernels = workspace + self.finish.workspace, kernels + self.finish.kernels
        return Plan(self._launch, workspace, kernels)


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if specialist := _specialist(backend, signature):
        plan: Plan | None = specialist.plan_backward(backend, signature)
        return plan
    tiling = Tiling(backend, signature, BACKWARD)
    return _Backward(backend, signature, tiling).plan() if tiling.fits else None


def plan_rotary_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    is_hoppers = _specialist(backend, signature) is hopper_attention
    return hopper_attention.plan_backward(backend, signature) if is_hoppers else None


def plan_spans(backend: CudaBackend, signature: Signature) -> Plan:
    (of_queries, of_keys), settings = signature.inputs, signature.settings
    queries, keys, sequences = settings["queries"], settings["keys"], of_queries.numel - 1
    kernel = Kernel(
        backend,
        "attention_spans",
        THREADS,
        QueryOffset=of_queries,
        KeyOffset=of_keys,
        CAUSAL=settings["causal"],
    )
    blocks = ceil_div(max(queries + keys, sequences + 1), THREADS)
    check = backend.index_check(settings["caller"])

    def launch(given: Sequence[Any]) -> None:
        offsets = given[0], *of_queries.strides, queries, given[1], *of_keys.strides, keys
        kernel(blocks, *offsets, given[2], sequences, *check)

    return Plan(launch)


PLANNERS = {
    "attention": plan_forward,
    "attention_backward": plan_backward,
    "rotary_attention_backward": plan_rotary_backward,
    "attention_spans": plan_spans,
}
