"""Attention in half precision: minifw's own kernels for short sequences, cuDNN for the rest.

The choice goes by shape, never by timing. Forward and backward must choose alike, since they
share the rows' statistics and the dropout mask.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda import cudnn_attention
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.shaping import ceil_div, dropout_fields

THREADS, TILE, PAD = 128, 64, 8  # as in attention.cuh
HEAD_SIZES, LONGEST = (16, 32, 64), 256
# The positions of the (batch, heads, length, size) tensors among a launch's arguments.
FORWARD = {"Q": 0, "K": 1, "V": 2, "OUT": 6}
BACKWARD = {**FORWARD, "GRAD": 8, "GRAD_Q": 9, "GRAD_K": 10, "GRAD_V": 11}


def _suits_tensor_cores(backend: CudaBackend, signature: Signature) -> bool:
    q, k, _, mask = signature.inputs[:4]
    if backend.runtime.capability < (8, 0) or q.dtype not in dtypes.HALVES or q.ndim != 4:
        return False
    if mask is not None or q.shape[3] % 8 or not (q.numel and k.numel):
        return False
    if not signature.aligned and signature.settings["p"]:
        # Declining one direction only would give the other a different mask.
        raise RuntimeError("scaled_dot_product_attention: a tensor is not aligned. Clone it first.")
    return signature.aligned


def _suits_own_kernels(signature: Signature) -> bool:
    (q, k, v), settings = signature.inputs[:3], signature.settings
    queries, keys, size = q.shape[2], k.shape[2], q.shape[3]
    if size not in HEAD_SIZES or v.shape[3] != size or settings["groups"] != 1:
        return False
    if settings["p"] and (keys % 8 or settings["threshold"] == 2**16):
        return False
    fits_mask = queries == keys or not settings["causal"]
    return bool(fits_mask and max(queries, keys) <= LONGEST and settings["scale"] > 0)


def _kernel(
    backend: CudaBackend,
    signature: Signature,
    file: str,
    heads: Mapping[str, int],
    shared_bytes: int,
) -> Kernel:
    layouts, settings = signature.inputs + signature.outputs, signature.settings
    q, k = layouts[:2]
    return Kernel(
        backend,
        file,
        THREADS,
        shared_bytes,
        Half=q,
        HEAD=q.shape[3],
        LONGEST=LONGEST,
        CAUSAL=settings["causal"],
        DROPS=bool(settings["p"]),
        WHOLE_TILES=q.shape[2] % TILE == k.shape[2] % TILE == 0,
        **{f"{name}_STRIDE": f"{layouts[i].strides[2]}ll" for name, i in heads.items()},
    )


def _tile_bytes(width: int) -> int:
    return TILE * (width + PAD) * 2


def _fields(
    signature: Signature, arguments: Sequence[Any], heads: Mapping[str, int], plain: Sequence[int]
) -> list[Any]:
    """The arguments at `heads` as `Heads`, those at `plain` as pointers, and a `Problem`."""
    layouts: Sequence[Layout] = signature.inputs + signature.outputs
    q, k = layouts[:2]
    return [
        *(field for i in heads.values() for field in (arguments[i], *layouts[i].strides[:2])),
        *(arguments[i] for i in plain),
        *(q.shape[1], q.shape[2], k.shape[2], signature.settings["scale"]),
        *(*arguments[4:6], *dropout_fields(signature.settings)),
    ]


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not _suits_tensor_cores(backend, signature):
        return None
    if not _suits_own_kernels(signature):
        return cudnn_attention.plan_forward(backend, signature)
    batch, heads, queries, size = signature.inputs[0].shape
    kernel = _kernel(backend, signature, "attention_forward", FORWARD, 4 * _tile_bytes(size))
    blocks = batch * heads * ceil_div(queries, TILE)
    return Plan(lambda given: kernel(blocks, *_fields(signature, given, FORWARD, (7,))))


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not _suits_tensor_cores(backend, signature):
        return None
    if not _suits_own_kernels(signature):
        return cudnn_attention.plan_backward(backend, signature)
    batch, heads, queries, size = signature.inputs[0].shape
    shared_bytes = 6 * _tile_bytes(size) + 2 * _tile_bytes(TILE) + 8 * LONGEST
    kernel = _kernel(backend, signature, "attention_backward", BACKWARD, shared_bytes)
    carries = signature.inputs[1].shape[2] > TILE
    carried_bytes = carries * batch * heads * ceil_div(queries, TILE) * TILE * size * 4

    def launch(arguments: Sequence[Any]) -> None:
        kernel(batch * heads, *_fields(signature, arguments, BACKWARD, (7, -1)))

    return Plan(launch, carried_bytes)


PLANNERS = {"attention": plan_forward, "attention_backward": plan_backward}
