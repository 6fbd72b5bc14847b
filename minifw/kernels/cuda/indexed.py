"""Launches indexed.cu and scatter_in_order.cu: gather and scatter."""

from __future__ import annotations

import math

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, index_type, strides_fields
from minifw.kernels.shaping import ceil_div, merged

ORDERED_THREADS = 2**16  # enough to fill a card; each reads a whole line of indices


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


def _plan_in_order(backend: CudaBackend, signature: Signature) -> Plan:
    (table, index, values), dim = signature.inputs, signature.settings["dim"]
    lines = [1 if d == dim else size for d, size in enumerate(index.shape)]
    sizes, steps = merged(lines, [table.strides, index.strides, values.strides])
    kernel = Kernel(
        backend,
        "scatter_in_order",
        THREADS,
        T=table,
        Id=index,
        Index=index_type(table, index, values),
        RANK=len(sizes),
        ADDS=signature.settings["add"],
    )
    count = math.prod(lines)
    owners = max(min(ORDERED_THREADS // count, table.shape[dim]), 1)
    fields = (
        *(count, owners, index.shape[dim], table.shape[dim]),
        *(x.strides[dim] for x in signature.inputs),
        *backend.index_check(signature.settings["caller"]),
        *strides_fields(sizes, steps),
    )
    return Plan(lambda given: kernel(ceil_div(count * owners, THREADS), *given[:3], *fields))


def plan_scatter(backend: CudaBackend, signature: Signature) -> Plan:
    if process.numerics.deterministic:
        return _plan_in_order(backend, signature)
    return _plan(backend, signature, signature.inputs[2], gathers=False)
