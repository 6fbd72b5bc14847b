"""Launches the softmax and cross-entropy kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, WARP, value_type, vector_width
from minifw.kernels.shaping import all_contiguous, ceil_div

WIDEST_FOR_A_WARP = 1024
LONG_ROW_BYTES = 24 << 10
LONG_ROW_BLOCKS = 1024, 2  # threads, and blocks per multiprocessor


def _plan(
    backend: CudaBackend,
    signature: Signature,
    file: str,
    x: Layout,
    fields: Sequence[Any] = (),
    threads: int = THREADS,
    **constants: Any,
) -> Plan | None:
    """These kernels all take their tensors, the number of rows, the width, and then `fields`."""
    if not all_contiguous(signature) or x.numel == 0:
        return None
    width = x.shape[-1]
    rows, row_threads = x.numel // width, WARP if width <= WIDEST_FOR_A_WARP else threads
    kernel = Kernel(
        backend,
        file,
        threads,
        Value=value_type(*signature.inputs),
        VECTOR=vector_width(signature.aligned, x.dtype.itemsize, [width]),
        ROW_THREADS=row_threads,
        **constants,
    )
    blocks = ceil_div(rows, threads // row_threads)
    return Plan(lambda arguments: kernel(blocks, *arguments[:-1], rows, width, *fields))


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (x,), (out,), log = signature.inputs, signature.outputs, signature.settings["log"]
    return _plan(backend, signature, "softmax_forward", x, X=x, Out=out, LOG=log)


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (grad, y), (out,), log = signature.inputs, signature.outputs, signature.settings["log"]
    return _plan(backend, signature, "softmax_backward", y, Grad=grad, Y=y, Out=out, LOG=log)


def _loss_fields(backend: CudaBackend, signature: Signature) -> tuple[Any, ...]:
    ignore, smoothing = signature.settings["ignore"], float(signature.settings["smoothing"])
    return ignore, smoothing, *backend.index_check("cross_entropy")


def plan_cross_entropy(backend: CudaBackend, signature: Signature) -> Plan | None:
    logits, fields = signature.inputs[0], _loss_fields(backend, signature)
    return _plan(backend, signature, "cross_entropy_forward", logits, fields, Logits=logits)


def _plan_gradient(backend: CudaBackend, signature: Signature, **constants: Any) -> Plan | None:
    (grad, logits), fields = signature.inputs[:2], _loss_fields(backend, signature)
    constants |= {"Grad": grad, "Logits": logits, "Out": signature.outputs[0]}
    return _plan(backend, signature, "cross_entropy_backward", logits, fields, **constants)


def plan_cross_entropy_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    plan = _plan_gradient(backend, signature, WITH_LOSS=False, RESIDENT=1)
    return plan and Plan(lambda given: plan.launch((*given[:5], 0, 0)))


def plan_cross_entropy_with_gradient(backend: CudaBackend, signature: Signature) -> Plan | None:
    """Long rows take larger blocks: fewer are then under way, and they stay in the cache."""
    logits = signature.inputs[1]
    is_long = logits.shape[-1] * logits.dtype.itemsize > LONG_ROW_BYTES
    threads, resident = LONG_ROW_BLOCKS if is_long else (THREADS, 1)
    plan = _plan_gradient(backend, signature, threads=threads, WITH_LOSS=True, RESIDENT=resident)
    return plan and Plan(lambda given: plan.launch((*given[:3], 0, *given[3:])))
