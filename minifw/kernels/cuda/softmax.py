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


def _plan(
    backend: CudaBackend,
    signature: Signature,
    file: str,
    x: Layout,
    fields: Sequence[Any] = (),
    **constants: Any,
) -> Plan | None:
    """These kernels all take their tensors, the number of rows, the width, and then `fields`."""
    if not all_contiguous(signature) or x.numel == 0:
        return None
    width = x.shape[-1]
    rows, row_threads = x.numel // width, WARP if width <= WIDEST_FOR_A_WARP else THREADS
    kernel = Kernel(
        backend,
        file,
        THREADS,
        Value=value_type(*signature.inputs),
        VECTOR=vector_width(signature.aligned, x.dtype.itemsize, [width]),
        ROW_THREADS=row_threads,
        **constants,
    )
    blocks = ceil_div(rows, THREADS // row_threads)
    return Plan(lambda arguments: kernel(blocks, *arguments[:-1], rows, width, *fields))


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (x,), (out,), log = signature.inputs, signature.outputs, signature.settings["log"]
    return _plan(backend, signature, "softmax_forward", x, X=x, Out=out, LOG=log)


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (grad, y), (out,), log = signature.inputs, signature.outputs, signature.settings["log"]
    return _plan(backend, signature, "softmax_backward", y, Grad=grad, Y=y, Out=out, LOG=log)


def _loss_fields(signature: Signature) -> tuple[int, float]:
    return signature.settings["ignore"], float(signature.settings["smoothing"])


def plan_cross_entropy(backend: CudaBackend, signature: Signature) -> Plan | None:
    logits = signature.inputs[0]
    fields = *_loss_fields(signature), *backend.index_check("cross_entropy")
    return _plan(backend, signature, "cross_entropy_forward", logits, fields, Logits=logits)


def plan_cross_entropy_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    grad, logits = signature.inputs[:2]
    types = {"Grad": grad, "Logits": logits, "Out": signature.outputs[0]}
    fields = _loss_fields(signature)
    return _plan(backend, signature, "cross_entropy_backward", logits, fields, **types)
