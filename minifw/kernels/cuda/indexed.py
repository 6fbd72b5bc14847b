"""Launches indexed.cu: gather and scatter."""

from __future__ import annotations

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, index_type, strides_fields
from minifw.kernels.shaping import ceil_div, merged


def _plan(backend: CudaBackend, signature: Signature, values: Layout, *, gathers: bool) -> Plan:
    table, index = signature.inputs[:2]
    dim = signature.settings["dim"]
    table_strides = [0 if d == dim else stride for d, stride in enumerate(table.strides)]
    sizes, steps = merged(index.shape, [table_strides, index.strides, values.strides])
    kernel = Kernel(
        backend,
        "indexed",
        THREADS,
        T=table,
        Id=index,
        Index=index_type(table, index, values),
        RANK=len(sizes),
        GATHERS=gathers,
        ADDS=signature.settings.get("add", False),
    )
    fields = (
        *(index.numel, table.shape[dim], table.strides[dim]),
        *backend.index_check(signature.settings["caller"]),
        *strides_fields(sizes, steps),
    )
    return Plan(lambda arguments: kernel(ceil_div(index.numel, THREADS), *arguments[:3], *fields))


def plan_gather(backend: CudaBackend, signature: Signature) -> Plan:
    return _plan(backend, signature, signature.outputs[0], gathers=True)


def plan_scatter(backend: CudaBackend, signature: Signature) -> Plan:
    return _plan(backend, signature, signature.inputs[2], gathers=False)
