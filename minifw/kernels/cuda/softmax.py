"""Launches the softmax and cross-entropy kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, WARP, value_type, vector_width
from minifw.kernels.shaping import ceil_div, tensors_of

HELD = 32  # elements that a thread can keep in registers
WIDEST_FOR_A_WARP = WARP * HELD
LONG_ROW_BYTES, LONG_ROW_THREADS = 24 << 10, 512
CACHED_BYTES = 200 << 10  # per multiprocessor: about half its share of the L2 cache


def _plan(
    backend: CudaBackend,
    signature: Signature,
    file: str,
    x: Layout,
    fields: Sequence[Any] = (),
    strided: Sequence[Layout] = (),
    threads: int = THREADS,
    **constants: Any,
) -> Plan | None:
    """These kernels all take their tensors, the number of rows, the width, the step from row to
    row of each `strided` tensor, and then `fields`.
    """
    if x.numel == 0 or not all(t.is_contiguous or t in strided for t in tensors_of(signature)):
        return None
    width = x.shape[-1]
    rows, row_threads = x.numel // width, WARP if width <= WIDEST_FOR_A_WARP else threads
    matrices = [t.reshaped((rows, width)) for t in strided]
    steps = [t.strides[0] for t in matrices if t and (t.strides[1] == 1 or width == 1)]
    if len(steps) < len(strided):
        return None
    vector = vector_width(signature.aligned, x.dtype.itemsize, steps or [width])
    kernel = Kernel(
        backend,
        file,
        threads,
        Value=value_type(*signature.inputs),
        VECTOR=vector,
        RAGGED=width % vector > 0,
        ROW_THREADS=row_threads,
        **constants,
    )
    blocks = ceil_div(rows, threads // row_threads)
    return Plan(lambda arguments: kernel(blocks, *arguments[:-1], rows, width, *steps, *fields))


def _fits(x: Layout) -> bool:
    return x.shape[-1] <= THREADS * HELD


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (x,), (out,), log = signature.inputs, signature.outputs, signature.settings["log"]
    return _plan(backend, signature, "softmax_forward", x, X=x, Out=out, LOG=log, FITS=_fits(x))


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (grad, y), (out,), log = signature.inputs, signature.outputs, signature.settings["log"]
    return _plan(
        backend, signature, "softmax_backward", y, Grad=grad, Y=y, Out=out, LOG=log, FITS=_fits(y)
    )


def _loss_fields(backend: CudaBackend, signature: Signature) -> tuple[Any, ...]:
    ignore, smoothing = signature.settings["ignore"], float(signature.settings["smoothing"])
    return ignore, smoothing, *backend.index_check("cross_entropy")


def plan_cross_entropy(backend: CudaBackend, signature: Signature) -> Plan | None:
    logits, fields = signature.inputs[0], _loss_fields(backend, signature)
    return _plan(
        backend, signature, "cross_entropy_forward", logits, fields, [logits], Logits=logits
    )


def _plan_gradient(backend: CudaBackend, signature: Signature, **constants: Any) -> Plan | None:
    (grad, logits), fields = signature.inputs[:2], _loss_fields(backend, signature)
    strided = logits, signature.outputs[0]
    constants |= {"Grad": grad, "Logits": logits, "Out": strided[1]}
    return _plan(backend, signature, "cross_entropy_backward", logits, fields, strided, **constants)


def plan_cross_entropy_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    plan = _plan_gradient(backend, signature, WITH_LOSS=False, RESIDENT=1)
    return plan and Plan(lambda given: plan.launch((*given[:5], 0, 0)))


def plan_cross_entropy_with_gradient(backend: CudaBackend, signature: Signature) -> Plan | None:
    """Long rows take larger blocks: fewer are then under way, and they stay in the cache."""
    logits = signature.inputs[1]
    row_bytes = logits.shape[-1] * logits.dtype.itemsize
    threads, resident = THREADS, 1
    if row_bytes > LONG_ROW_BYTES:
        threads, resident = LONG_ROW_THREADS, 3 if 3 * row_bytes <= CACHED_BYTES else 2
    plan = _plan_gradient(backend, signature, threads=threads, WITH_LOSS=True, RESIDENT=resident)
    return plan and Plan(lambda given: plan.launch((*given[:3], 0, *given[3:])))
