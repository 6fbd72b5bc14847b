"""Launches the LayerNorm and RMSNorm kernels. Rows too long for registers are declined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout, Shape
from minifw.core.state import process
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.embedding import TableGradient
from minifw.kernels.cuda.reduce import ColumnSums
from minifw.kernels.cuda.shaping import (
    THREADS,
    WARP,
    index_type,
    next_power_of_two,
    strides_fields,
    value_type,
    vector_width,
)
from minifw.kernels.shaping import all_contiguous, ceil_div, dropout_fields, merged, tensors_of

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
        "SCALES": signature.settings["alpha"] != 1,
        "TABLES": 0,
        "ID_RANK": 0,
    }


def plan_add_norm(backend: CudaBackend, signature: Signature, **lookups: int) -> Plan | None:
    """With `lookups`, the fields of their `Rows` stand where the residual's pointer would."""
    residual, weight, shift, x, bias, key, _ = signature.inputs
    out, h = signature.outputs[:2]
    passed = signature.outputs[2] if signature.settings["act"] else None
    constants = _row_constants(signature, residual or x)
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
        Passed=passed,
        DROPS=key is not None,
        TIES_AWAY=signature.settings["ties_away"],
        **constants | lookups,
    )
    rows = out.numel // constants["WIDTH"]
    blocks = ceil_div(rows, kernel.threads // constants["ROW_THREADS"])
    eps, dropout = signature.settings["eps"], dropout_fields(signature.settings)
    numbers = signature.settings["alpha"], *signature.settings["quantisation"]

    def launch(arguments: Sequence[Any]) -> None:
        # With no relu, the workspace's pointer stands in for the output that is not there.
        *tensors, key, call, to_out, to_h, to_passed = arguments[:-1] if passed else arguments
        kernel(blocks, *tensors, to_out, to_h, rows, eps, key, call, *dropout, to_passed, *numbers)

    return Plan(launch)


def plan_norm(backend: CudaBackend, signature: Signature) -> Plan | None:
    """An add-and-norm with nothing to add."""
    inputs, outputs = (*signature.inputs, None, None, None, None), (*signature.outputs, None)
    plan = plan_add_norm(backend, signature._replace(inputs=inputs, outputs=outputs))
    if plan is None:
        return None
    return Plan(lambda given: plan.launch((*given[:3], 0, 0, 0, 0, given[3], 0, 0)))


def plan_backward(backend: CudaBackend, signature: Signature, **lookups: int) -> Plan | None:
    """With `lookups`, h is the fields of their `Rows`, and its gradient a list of such fields."""
    grad, grad_h, h, weight, key, _, passed = signature.inputs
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
        Passed=passed,
        GradResidual=grad_residual,
        GradX=grad_x,
        WeightSums=sums.types[0],
        ShiftSums=sums.types[1],
        BiasSums=sums.types[2],
        DROPS=key is not None,
        BLOCKS_PER_MULTIPROCESSOR=resident,
        **constants | lookups,
    )
    eps, dropout = signature.settings["eps"], dropout_fields(signature.settings)
    alpha = signature.settings["alpha"]

    def launch(arguments: Sequence[Any]) -> None:
        *tensors, key, call, mask = arguments[:-6]
        to_residual, to_weight, to_shift, to_x, to_bias, workspace = arguments[-6:]
        targets = *(to_residual if lookups else [to_residual]), to_x, *sums.addresses(workspace)
        kernel(blocks, *tensors, *targets, rows, eps, key, call, *dropout, mask, alpha)
        sums.finish(workspace, [to_weight, to_shift, to_bias])

    return Plan(launch, sums.workspace, 1 + sums.kernels)


class Lookups:
    """Tables and their ids, as a `Rows` of norm_rows.cuh. `operands` has the tables first."""

    def __init__(self, backend: CudaBackend, operands: Sequence[Layout], shape: Shape) -> None:
        self.count = len(operands) // 2
        tables, ids = operands[: self.count], operands[self.count :]
        self.h = Layout.dense(tables[0].dtype, shape)
        spread = [x.broadcast(shape[:-1]) for x in ids]
        self.suit = all(x.is_contiguous for x in tables) and index_type(*spread) == "uint32"
        sizes, steps = merged(shape[:-1], [x.strides for x in spread])
        self.constants = {"TABLES": self.count, "ID_RANK": len(sizes)}
        self._sizes = [(x.shape[0], y.dtype.itemsize) for x, y in zip(tables, ids, strict=True)]
        self._last = *strides_fields(sizes, steps), *backend.index_check("embedding_sum_layer_norm")

    def fields(
        self, tables: Sequence[int], ids: Sequence[int], uses: Sequence[int] = ()
    ) -> list[int]:
        each = zip(tables, ids, uses or [0] * self.count, self._sizes, strict=True)
        return [*(x for *pointers, sizes in each for x in (*pointers, *sizes)), *self._last]


def plan_embedding_norm(backend: CudaBackend, signature: Signature) -> Plan | None:
    """A norm whose rows are looked up."""
    (weight, shift, *operands), (out,) = signature.inputs, signature.outputs
    lookups = Lookups(backend, operands, out.shape)
    inputs = lookups.h, weight, shift, None, None, None, None
    as_norm = signature._replace(inputs=inputs, outputs=(out, None))
    plan = plan_add_norm(backend, as_norm, **lookups.constants) if lookups.suit else None
    if plan is None:
        return None

    def launch(arguments: Sequence[Any]) -> None:
        weight, shift, *operands, to_out, _ = arguments
        h = lookups.fields(operands[: lookups.count], operands[lookups.count :])
        plan.launch((*h, weight, shift, 0, 0, 0, 0, to_out, 0, 0))

    return Plan(launch)


def plan_embedding_norm_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    grad, weight, *operands = signature.inputs
    grad_weight, grad_shift, *grad_tables = signature.outputs
    lookups, wanted = Lookups(backend, operands, grad.shape), [x for x in grad_tables if x]
    as_norm = signature._replace(
        inputs=(grad, None, lookups.h, weight, None, None, None),
        outputs=(wanted[0] if wanted else None, grad_weight, grad_shift, None, None),
    )
    may_add = lookups.suit and not process.numerics.deterministic
    plan = plan_backward(backend, as_norm, **lookups.constants) if may_add else None
    if plan is None:
        return None
    count, rows = lookups.count, grad.numel // grad.shape[-1]
    gradients = {
        index: TableGradient(backend, table, ids, rows, aligned=signature.aligned)
        for index, (table, ids) in enumerate(zip(grad_tables, operands[count:], strict=True))
        if table
    }

    def launch(arguments: Sequence[Any]) -> None:
        grad, weight, *operands = arguments[: 2 + 2 * count]
        to_weight, to_shift, *to_tables, workspace = arguments[2 + 2 * count :]
        ids, uses = operands[count:], [0] * count
        for index, gradient in gradients.items():
            uses[index] = gradient.prepare(to_tables[index], ids[index], workspace)
            workspace += gradient.workspace
        h, to_h = lookups.fields(operands[:count], ids), lookups.fields(to_tables, ids, uses)
        plan.launch((grad, 0, *h, weight, 0, 0, 0, to_h, to_weight, to_shift, 0, 0, workspace))

    parts: list[Plan | TableGradient] = [plan, *gradients.values()]
    return Plan(launch, sum(x.workspace for x in parts), sum(x.kernels for x in parts))


PLANNERS = {
    "norm": plan_norm,
    "add_norm": plan_add_norm,
    "norm_backward": plan_backward,
    "embedding_norm": plan_embedding_norm,
    "embedding_norm_backward": plan_embedding_norm_backward,
}
