"""Launches the LayerNorm and RMSNorm kernels. Rows too long for registers are declined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.reduce import ColumnSums
from minifw.kernels.cuda.shaping import THREADS, WARP, next_power_of_two, value_type, vector_width
from minifw.kernels.shaping import all_contiguous, ceil_div, dropout_fields, tensors_of

ELEMENTS_PER_THREAD = 16  # backward holds six arrays of this length in registers
MOST_THREADS = 1024


def _row_constants(signature: Signature, h: Layout) -> dict[str, Any] | None:
    width = h.shape[-1]
    row_threads = max(WARP, next_power_of_two(ceil_div(width, ELEMENTS_PER_THREAD)))
    if not all_contiguous(signature) or row_threads > MOST_THREADS or h.numel == 0:
        return None
    return {
        "threads": max(THREADS, row_threads),
        "ROW_THREADS": row_threads,
        "WIDTH": width,
        "VECTOR": vector_width(signature.aligned, h.dtype.itemsize, [width]),
        "Value": value_type(*tensors_of(signature)),
        "RMS": signature.settings["rms"],
    }


def plan_add_norm(backend: CudaBackend, signature: Signature) -> Plan | None:
    (residual, weight, shift, x, bias, key, _), (out, h) = signature.inputs, signature.outputs
    constants = _row_constants(signature, residual)
    if constants is None:
        return None
    kernel = Kernel(
        backend,
        "norm_forward",
        Residual=residual,
        Weight=weight,
        Shift=shift,
        X=x,
        Bias=bias,
        Out=out,
        H=h,
        DROPS=key is not None,
        **constants,
    )
    rows = residual.numel // constants["WIDTH"]
    blocks = ceil_div(rows, kernel.threads // constants["ROW_THREADS"])
    eps, dropout = signature.settings["eps"], dropout_fields(signature.settings)

    def launch(arguments: Sequence[Any]) -> None:
        *tensors, key, call, target, h_target, _ = arguments
        kernel(blocks, *tensors, target, h_target, rows, eps, key, call, *dropout)

    return Plan(launch)


def plan_norm(backend: CudaBackend, signature: Signature) -> Plan | None:
    """An add-and-norm with nothing to add."""
    inputs, outputs = (*signature.inputs, None, None, None, None), (*signature.outputs, None)
    plan = plan_add_norm(backend, signature._replace(inputs=inputs, outputs=outputs))
    if plan is None:
        return None
    return Plan(lambda given: plan.launch((*given[:3], 0, 0, 0, 0, given[3], 0, 0)))


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    grad, grad_h, h, weight, key, _ = signature.inputs
    grad_residual, grad_weight, grad_shift, grad_x, grad_bias = signature.outputs
    constants = _row_constants(signature, h)
    if constants is None:
        return None
    rows = h.numel // constants["WIDTH"]
    resident = 2 if constants["threads"] == THREADS else 1
    blocks = min(
        ceil_div(rows, constants["threads"] // constants["ROW_THREADS"]),
        resident * backend.runtime.multiprocessors,
    )
    sums = ColumnSums(backend, constants["Value"], blocks, [grad_weight, grad_shift, grad_bias])
    kernel = Kernel(
        backend,
        "norm_backward",
        Grad=grad,
        GradH=grad_h,
        H=h,
        Weight=weight,
        GradResidual=grad_residual,
        GradX=grad_x,
        WeightSums=sums.types[0],
        ShiftSums=sums.types[1],
        BiasSums=sums.types[2],
        DROPS=key is not None,
        BLOCKS_PER_MULTIPROCESSOR=resident,
        **constants,
    )
    eps, dropout = signature.settings["eps"], dropout_fields(signature.settings)

    def launch(arguments: Sequence[Any]) -> None:
        *tensors, key, call, to_residual, to_weight, to_shift, to_x, to_bias, workspace = arguments
        targets = to_residual, to_x, *sums.addresses(workspace)
        kernel(blocks, *tensors, *targets, rows, eps, key, call, *dropout)
        sums.finish(workspace, [to_weight, to_shift, to_bias])

    return Plan(launch, sums.workspace, 1 + sums.kernels)


PLANNERS = {"norm": plan_norm, "add_norm": plan_add_norm, "norm_backward": plan_backward}
