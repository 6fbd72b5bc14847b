"""Attention in half precision through cuDNN. Its dropout draws a mask of its own."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.attention_tiling import BACKWARD, CALL, FORWARD, KEY, STATISTICS
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.cudnn import handle_on_stream, library

SEED_BYTES = 256  # the seed and offset head the workspace, and the rest stays aligned
LARGEST_HEAD = 128
LARGEST_GRID_AXIS = 65535


class Graph:
    """A cuDNN graph whose tensors are known by their positions among a launch's arguments."""

    def __init__(self, backend: CudaBackend, layouts: Sequence[Any], settings: Mapping[str, Any]):
        self.backend, self.layouts = backend, layouts
        self.cudnn, handle = library(backend.runtime)
        types = self.types = self.cudnn.data_type
        self.graph = self.cudnn.pygraph(
            io_data_type=types.HALF if layouts[0].dtype is dtypes.float16 else types.BFLOAT16,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=handle,
        )
        self.positions: list[int] = []
        self.options = {"attn_scale": settings["scale"], "use_causal_mask": settings["causal"]}
        self.seeder = Kernel(backend, "cudnn_seed", 1) if settings["p"] else None
        self.seed_uids = len(layouts) + 1, len(layouts) + 2
        if self.seeder:
            words = (
                self.graph.tensor([1] * 4, [1] * 4, types.INT64, uid=i) for i in self.seed_uids
            )
            self.options["dropout"] = (settings["p"], *words)

    def _describe(self, tensor: Any, position: int) -> Any:
        layout = self.layouts[position]
        if position == STATISTICS:  # cuDNN keeps one number a row
            layout = Layout.dense(layout.dtype, (*layout.shape[:3], 1))
            tensor.set_data_type(self.types.FLOAT)
        self.positions.append(position)
        return tensor.set_dim(layout.shape).set_stride(layout.strides).set_uid(position + 1)

    def inputs(self, *positions: int) -> list[Any]:
        return [self._describe(self.graph.tensor([1], [1]), position) for position in positions]

    def plan(self, outputs: Sequence[Any], first_output: int) -> Plan | None:
        for position, tensor in enumerate(outputs, first_output):
            self._describe(tensor.set_output(True), position)
        try:
            self.graph.build([self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])
        except self.cudnn.cudnnGraphNotSupportedError:
            return None
        workspace = SEED_BYTES + self.graph.get_workspace_size()
        drops = self.seeder is not None
        return Plan(self._launch, workspace, 1 + drops, draws_own_mask=drops, library="cuDNN")

    def _launch(self, arguments: Sequence[Any]) -> None:
        workspace = arguments[-1]
        pointers = {position + 1: arguments[position] for position in self.positions}
        if self.seeder:
            self.seeder(1, arguments[KEY], arguments[CALL], workspace)
            pointers.update(zip(self.seed_uids, (workspace, workspace + 8), strict=True))
        with handle_on_stream(self.backend.runtime) as handle:
            self.graph.execute(pointers, workspace + SEED_BYTES, handle)


@functools.lru_cache(256)
def _forward(
    backend: CudaBackend, layouts: tuple[Any, ...], p: float, causal: bool, scale: float
) -> Plan | None:
    q, k, v = layouts[:3]
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    if not backend.runtime.has_libraries:
        return None
    if size > LARGEST_HEAD or v.shape[3] != size or max(batch, heads) > LARGEST_GRID_AXIS:
        return None
    if min(queries, keys) < 2 or (causal and queries != keys) or p == 1:
        return None
    if not causal and keys % 128 == 64:
        return None  # cuDNN's backward can give NaN here, when a row's scores are all very low
    graph = Graph(backend, layouts, {"p": p, "causal": causal, "scale": scale})
    outputs = graph.graph.sdpa(*graph.inputs(0, 1, 2), generate_stats=True, **graph.options)
    return graph.plan(outputs, first_output=FORWARD["OUT"])


def _forward_for(backend: CudaBackend, signature: Signature) -> Plan | None:
    # The backward op's inputs begin with the forward op's inputs and outputs.
    layouts, settings = (signature.inputs + signature.outputs)[: STATISTICS + 1], signature.settings
    if settings["p"] and not settings["any_draws"]:
        return None
    return _forward(backend, layouts, settings["p"], settings["causal"], settings["scale"])


def accepts(backend: CudaBackend, signature: Signature) -> bool:
    return _forward_for(backend, signature) is not None


def _is_aligned(signature: Signature) -> bool:
    if not signature.aligned and signature.settings["p"]:
        # Declining one direction only would give the other a different mask.
        raise RuntimeError("scaled_dot_product_attention: a tensor is not aligned. Clone it first.")
    return signature.aligned


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    return _forward_for(backend, signature) if _is_aligned(signature) else None


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not _is_aligned(signature):
        return None
    graph = Graph(backend, signature.inputs + signature.outputs, signature.settings)
    inputs = graph.inputs(*FORWARD.values(), BACKWARD["GRAD"], STATISTICS)
    options = {**graph.options, "use_deterministic_algorithm": process.numerics.deterministic}
    plan = graph.plan(graph.graph.sdpa_backward(*inputs, **options), BACKWARD["GRAD_Q"])
    if plan is None and signature.settings["p"]:
        raise NotImplementedError(
            "scaled_dot_product_attention: cuDNN drew the dropout mask, but has no backward pass "
            f"for a query of {signature.inputs[0].shape}. Use float32, or dropout_p=0."
        )
    return plan
