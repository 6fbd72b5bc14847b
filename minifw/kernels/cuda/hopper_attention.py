"""Launches attention's backward on Hopper, after cuDNN's forward. It needs no atomics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda.attention_tiling import BACKWARD, STATISTICS
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.shaping import ceil_div

# As in the kernels.
THREADS, TILE = 128, 64
ROWS_BYTES, SHARED_BYTES = 512, 67 << 10
READ = [BACKWARD[name] for name in ("Q", "K", "V", "OUT", "GRAD")]
WRITTEN = [BACKWARD[name] for name in ("GRAD_Q", "GRAD_K", "GRAD_V")]


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    """For what cuDNN's forward has taken: causal attention is then square, and has no mask."""
    runtime, settings = backend.runtime, signature.settings
    layouts = signature.inputs + signature.outputs
    (batch, heads, queries, size), (_, key_heads, keys, _) = layouts[0].shape, layouts[1].shape
    if runtime.capability != (9, 0) or size != TILE or settings["p"] or not signature.aligned:
        return None
    constants = {"Half": layouts[0], "CAUSAL": settings["causal"], "GROUPS": settings["groups"]}
    first = Kernel(backend, "hopper_attention_queries", THREADS, SHARED_BYTES, **constants)
    second = Kernel(backend, "hopper_attention_keys", THREADS, SHARED_BYTES, **constants)
    query_tiles = batch * heads * ceil_div(queries, TILE)

    def launch(arguments: Sequence[Any]) -> None:
        fields = (
            *(x for i in READ for x in runtime.tensor_map(layouts[i], TILE, arguments[i])),
            *(arguments[STATISTICS], arguments[-1]),
            *(x for i in WRITTEN for x in (arguments[i], *layouts[i].strides[:3])),
            *(heads, queries, keys, settings["scale"]),
        )
        first(query_tiles, *fields)
        second(batch * key_heads * ceil_div(keys, TILE), *fields)

    return Plan(launch, query_tiles * ROWS_BYTES, kernels=2)
