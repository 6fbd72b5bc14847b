"""Launches embedding.cu, forward and backward, and readies tables' gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minifw.core.backend import ALIGNMENT, Plan, Signature
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, WARP, index_type, vector_width
from minifw.kernels.shaping import all_contiguous, ceil_div

COUNTED_BYTES = 32 << 20  # of looked-up rows; with fewer, counting costs more than it saves


class TableGradient:
    """Zeroes a table's gradient, for a kernel that then adds a row into it for each of `lookups`.

    Zeroing and adding cross memory three times, and a plain write once. So where rows may often be
    used just once, the uses are counted, and those rows are left for `add_to_row` to write.
    """

    def __init__(
        self, backend: CudaBackend, table: Layout, ids: Layout, lookups: int, *, aligned: bool
    ) -> None:
        self._runtime, self._table, self._lookups = backend.runtime, table, lookups
        self.workspace, self.kernels = 0, 1
        size, width = table.shape
        is_worth_it = lookups <= size and lookups * width * table.dtype.itemsize >= COUNTED_BYTES
        if is_worth_it and ids.is_dense and ids.numel == lookups:
            self.workspace, self.kernels = ceil_div(4 * size, ALIGNMENT) * ALIGNMENT, 3
            vector = vector_width(aligned, table.dtype.itemsize, [width])
            self._count = Kernel(backend, "count_lookups", THREADS, Id=ids)
            self._zero = Kernel(backend, "zero_rows", THREADS, Table=table, VECTOR=vector)

    def prepare(self, target: int, ids: int, workspace: int, padding: int = -1) -> int:
        """Returns the address of the counts, or 0 if there are none."""
        if not self.workspace:
            self._runtime.zero(target, self._table.nbytes)
            return 0
        size, width = self._table.shape
        self._runtime.zero(workspace, self.workspace)
        self._count(ceil_div(self._lookups, THREADS), ids, workspace, self._lookups, size, padding)
        self._zero(ceil_div(size * WARP, THREADS), workspace, target, size, width)
        return workspace


def _launcher(
    backend: CudaBackend, signature: Signature, table: Layout, rows: Layout, *, backward: bool
) -> Callable[..., None]:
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
    return Plan(lambda arguments: look_up(*arguments[:3], 0))


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    (grad, ids), (table,) = signature.inputs, signature.outputs
    if not all_contiguous(signature) or grad.numel == 0 or process.numerics.deterministic:
        return None
    add_rows = _launcher(backend, signature, table, grad, backward=True)
    gradient = TableGradient(backend, table, ids, ids.numel, aligned=signature.aligned)

    def launch(arguments: Sequence[Any]) -> None:
        source, ids, target, workspace = arguments
        uses = gradient.prepare(target, ids, workspace, signature.settings["padding"])
        add_rows(target, ids, source, uses)

    return Plan(launch, gradient.workspace, gradient.kernels + 1)
