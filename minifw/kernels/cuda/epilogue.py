"""Launches the kernels for bias, activation, dropout and residual add."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.reduce import ColumnSums
from minifw.kernels.cuda.shaping import THREADS, WARP, index_type, value_type, vector_width
from minifw.kernels.shaping import all_contiguous, ceil_div, dropout_fields

BLOCKS_PER_MULTIPROCESSOR = 24  # several waves, so that the last, partial one matters little


def _vector(signature: Signature, x: Layout, width: int) -> int:
    return vector_width(signature.aligned, x.dtype.itemsize, [width])


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not all_contiguous(signature):
        return None
    (x, residual, bias, key, _), (out,) = signature.inputs, signature.outputs
    width = x.shape[-1] if bias else x.numel
    vector = _vector(signature, x, width)
    kernel = Kernel(
        backend,
        "epilogue_forward",
        THREADS,
        X=x,
        Residual=residual,
        Bias=bias,
        Out=out,
        Value=value_type(x, residual),
        Index=index_type(x),
        VECTOR=vector,
        DROPS=key is not None,
        ACTIVATION=signature.settings["activation"],
    )
    blocks, dropout = ceil_div(x.numel, THREADS * vector), dropout_fields(signature.settings)

    def launch(arguments: Sequence[Any]) -> None:
        *tensors, key, call, target, _ = arguments
        kernel(blocks, *tensors, target, x.numel, width, key, call, *dropout)

    return Plan(launch)


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (grad, x, bias, key, _), (grad_x, grad_bias) = signature.inputs, signature.outputs
    if not all_contiguous(signature) or grad.numel == 0:
        return None
    by_column = bool(bias or grad_bias)
    width = grad.shape[-1] if by_column else grad.numel
    rows, row_threads = grad.numel // width, WARP if by_column else THREADS
    vector, value = _vector(signature, grad, width), value_type(grad, x)
    columns = ceil_div(width, row_threads * vector)
    enough = backend.runtime.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    parts = min(ceil_div(rows, THREADS // row_threads), max(enough // columns, 1))
    sums = ColumnSums(backend, value, parts, [grad_bias])
    kernel = Kernel(
        backend,
        "epilogue_backward",
        THREADS,
        Grad=grad,
        X=x,
        Bias=bias,
        GradX=grad_x,
        BiasSums=sums.types[0],
        Value=value,
        VECTOR=vector,
        ROW_THREADS=row_threads,
        DROPS=key is not None,
        ACTIVATION_BACKWARD=signature.settings["activation_backward"],
    )
    dropout = dropout_fields(signature.settings)

    def launch(arguments: Sequence[Any]) -> None:
        *tensors, key, call, target, bias_target, workspace = arguments
        kernel((columns, parts), *tensors, target, workspace, rows, width, key, call, *dropout)
        sums.finish(workspace, [bias_target])

    return Plan(launch, sums.workspace, 1 + sums.kernels)
