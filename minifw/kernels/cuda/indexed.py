"""Launches indexed.cu and scatter_in_order.cu: gather, scatter, take and put."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, index_type, strides_fields, vector_width
from minifw.kernels.shaping import ceil_div, merged

ORDERED_THREADS = 2**16  # enough to fill a card; each reads a whole line of indices


class Walk(NamedTuple):
    """A visit to each of the values, and to its place in the table."""

    table: Layout
    values: Layout
    indices: Sequence[Layout]  # broadcast to the values
    dims: Sequence[int]  # of the table, one for each index
    along: range  # the values' dimensions that do not move through the table by themselves
    wraps: bool
    caller: str
    order: Sequence[int]  # where the table, the values and the indices are among the arguments

    def merged(self, shape: Sequence[int]) -> tuple[list[int], list[list[int]]]:
        free = [step for dim, step in enumerate(self.table.strides) if dim not in self.dims]
        free[self.along.start : self.along.start] = [0] * len(self.along)
        return merged(shape, [free, *(x.strides for x in (self.values, *self.indices))])

    def kernel(self, backend: CudaBackend, file: str, **constants: Any) -> Kernel:
        types: dict[str, Any] = {"T": self.table, "Id": self.indices[0]}
        types["Index"] = index_type(self.table, self.values, *self.indices)
        return Kernel(
            backend, file, THREADS, **types, INDICES=len(self.dims), WRAPS=self.wraps, **constants
        )

    def plan(self, backend: CudaBackend, kernel: Kernel, threads: int, *own_fields: int) -> Plan:
        sizes, steps = ([each[dim] for dim in self.dims] for each in self.table[1:])
        fields = *sizes, *steps, *backend.index_check(self.caller), *own_fields
        blocks, order = ceil_div(threads, THREADS), self.order
        return Plan(lambda given: kernel(blocks, *[given[each] for each in order], *fields))


def _along_one_dim(signature: Signature, values: Layout) -> Walk:
    (table, index, *_), settings = signature.inputs, signature.settings
    along = range(settings["dim"], settings["dim"] + 1)
    return Walk(table, values, [index], along, along, False, settings["caller"], (0, 2, 1))


def _by_key(signature: Signature, values_at: int, first_index: int) -> Walk:
    operands, settings = signature.inputs + signature.outputs, signature.settings
    values, along = operands[values_at], settings["along"]
    places = range(first_index, len(signature.inputs))
    after = values.ndim - along.stop
    indices = [
        Layout(x.dtype, x.shape + (1,) * after, x.strides + (0,) * after).broadcast(values.shape)
        for x in map(operands.__getitem__, places)
    ]
    order = 0, values_at, *places
    return Walk(operands[0], values, indices, settings["dims"], along, True, "index", order)


def _plan(backend: CudaBackend, walk: Walk, aligned: bool, *, gathers: bool, adds: bool) -> Plan:
    sizes, steps = walk.merged(walk.values.shape)
    widest = vector_width(aligned and not adds, walk.table.dtype.itemsize, [])
    starts = *steps[0][:-1], *steps[1][:-1], *(walk.table.strides[dim] for dim in walk.dims)
    moves_rows = [operand[-1] for operand in steps] == [1, 1] + [0] * len(walk.dims)
    vector = widest if moves_rows and math.gcd(sizes[-1], *starts) % widest == 0 else 1
    sizes[-1] //= vector
    for operand in steps:
        operand[-1] *= vector
    constants = {"RANK": len(sizes), "VECTOR": vector, "GATHERS": gathers, "ADDS": adds}
    kernel, count = walk.kernel(backend, "indexed", **constants), math.prod(sizes)
    return walk.plan(backend, kernel, count, count, *strides_fields(sizes, steps))


def _plan_in_order(backend: CudaBackend, walk: Walk, adds: bool) -> Plan:
    shape = list(enumerate(walk.values.shape))
    lines = walk.merged([1 if dim in walk.along else size for dim, size in shape])
    line = walk.merged([size if dim in walk.along else 1 for dim, size in shape])
    kernel = walk.kernel(
        backend, "scatter_in_order", RANK=len(lines[0]), LINE_RANK=len(line[0]), ADDS=adds
    )
    count, rows = math.prod(lines[0]), math.prod(walk.table.shape[dim] for dim in walk.dims)
    owners = max(min(ORDERED_THREADS // count, rows), 1)
    fields = count, owners, math.prod(line[0]), *strides_fields(*lines), *strides_fields(*line)
    return walk.plan(backend, kernel, count * owners, *fields)


def _plan_write(backend: CudaBackend, signature: Signature, walk: Walk) -> Plan:
    if process.numerics.deterministic:
        return _plan_in_order(backend, walk, signature.settings["add"])
    return _plan(backend, walk, signature.aligned, gathers=False, adds=signature.settings["add"])


def plan_gather(backend: CudaBackend, signature: Signature) -> Plan:
    walk = _along_one_dim(signature, signature.outputs[0])
    return _plan(backend, walk, signature.aligned, gathers=True, adds=False)


def plan_take(backend: CudaBackend, signature: Signature) -> Plan:
    walk = _by_key(signature, values_at=len(signature.inputs), first_index=1)
    return _plan(backend, walk, signature.aligned, gathers=True, adds=False)


def plan_scatter(backend: CudaBackend, signature: Signature) -> Plan:
    return _plan_write(backend, signature, _along_one_dim(signature, signature.inputs[2]))


def plan_put(backend: CudaBackend, signature: Signature) -> Plan:
    return _plan_write(backend, signature, _by_key(signature, values_at=1, first_index=2))


PLANNERS = {
    "gather": plan_gather,
    "take": plan_take,
    "scatter_into": plan_scatter,
    "put_into": plan_put,
}
