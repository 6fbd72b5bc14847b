"""Launches rotary.cu."""

from __future__ import annotations

import math

from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import (
    THREADS,
    index_type,
    strides_fields,
    value_type,
    vector_width,
)
from minifw.kernels.shaping import ceil_div, merged, tensors_of


def plan_rotary(backend: CudaBackend, signature: Signature) -> Plan | None:
    (x, *given), (out,) = signature.inputs, signature.outputs
    if x.strides[-1] != 1 or out.strides[-1] != 1:
        return None
    half, interleaved = x.shape[-1] // 2, signature.settings["interleaved"]
    tables = [(table or given[0]).broadcast((*x.shape[:-1], half)) for table in given]
    order = [dim for dim in out.order if dim != out.ndim - 1]
    rows = [layout.permuted(order) for layout in (x, *tables, out)]
    sizes, steps = merged(rows[0].shape, [layout.strides for layout in rows])
    narrowest = min(x.dtype.itemsize, out.dtype.itemsize)
    vector = vector_width(signature.aligned, narrowest, [half, *steps[0], *steps[-1]])
    table_steps = [table.strides[-1] for table in tables]
    rows_are_aligned = not any(step % vector for table in steps[1:-1] for step in table)
    kernel = Kernel(
        backend,
        "rotary",
        THREADS,
        **dict(zip(("X", "Cos", "Sin", "SecondCos", "SecondSin"), signature.inputs, strict=True)),
        Out=out,
        Value=value_type(*tensors_of(signature)),
        Index=index_type(*tensors_of(signature)),
        RANK=len(sizes) + 1,
        VECTOR=vector,
        INTERLEAVED=interleaved,
        SIGN=signature.settings["sign"],
        PACKED_TABLES=rows_are_aligned and set(table_steps) == {1},
    )
    sizes.append(half // vector)
    for operand, step in zip(steps, (1 + interleaved, *table_steps, 1 + interleaved), strict=True):
        operand.append(step * vector)
    count = math.prod(sizes)
    blocks, fields = ceil_div(count, THREADS), (*table_steps, *strides_fields(sizes, steps))
    return Plan(lambda arguments: kernel(blocks, *arguments[:-1], count, half, *fields))
