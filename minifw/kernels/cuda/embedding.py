"""Launches embedding.cu, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, index_type, vector_width
from minifw.kernels.shaping import all_contiguous, ceil_div


def _launcher(
    backend: CudaBackend, signature: Signature, table: Layout, rows: Layout, *, backward: bool
) -> Callable[[int, int, int], None]:
    size, width = table.shape
    vector = vector_width(signature.aligned, table.dtype.itemsize, [width])
    kernel = Kernel(
        backend,
        "embedding",
        THREADS,
        Table=table,
        Id=signature.inputs[1],
        Rows=rows,
        Index=index_type(rows),
        VECTOR=vector,
        BACKWARD=backward,
    )
    blocks = ceil_div(rows.numel, THREADS * vector)
    fields = (
        rows.numel,
        width,
        size,
        signature.settings["padding"],
        *backend.index_check(signature.settings.get("caller", "embedding")),
    )
    return lambda *pointers: kernel(blocks, *pointers, *fields)


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not all_contiguous(signature):
        return None
    look_up = _launcher(
        backend, signature, signature.inputs[0], signature.outputs[0], backward=False
    )
    return Plan(lambda arguments: look_up(*arguments[:3]))


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (grad, _), (table,) = signature.inputs, signature.outputs
    if not all_contiguous(signature) or grad.numel == 0 or process.numerics.deterministic:
        return None
    add_rows = _launcher(backend, signature, table, grad, backward=True)

    def launch(arguments: Sequence[Any]) -> None:
        source, ids, target, _ = arguments
        backend.runtime.zero(target, table.nbytes)
        add_rows(target, ids, source)

    return Plan(launch, kernels=2)
