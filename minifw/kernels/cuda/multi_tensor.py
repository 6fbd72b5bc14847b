"""Launches the kernels over lists of tensors: clipping, Adam, and casting all weights at once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.reduce import ColumnSums
from minifw.kernels.cuda.shaping import THREADS, value_type, vector_width
from minifw.kernels.shaping import ceil_div, pair_up

CAPACITY = 64  # tensors per launch: with four lists, the arguments stay under 4 KB
CHUNK = 4096  # elements per block
CORRECTION_BYTES = 16


class Batch(NamedTuple):
    """The tensors of one launch."""

    members: slice  # of the lists
    blocks: int
    extents: list[int]  # the first two fields of a `Tensors`

    def addresses(self, pointers: Sequence[int]) -> list[int]:
        own = pointers[self.members]
        return [*own, *[0] * (CAPACITY - len(own))]

    def fields(self, *lists: Sequence[int]) -> list[int]:
        return sum(map(self.addresses, lists), self.extents)


def _batches(*lists: Sequence[Layout]) -> list[Batch] | None:
    """None unless each list has one dtype, and the lists' tensors pair up element by element."""
    if any(len({x.dtype for x in tensors}) > 1 for tensors in lists):
        return None
    if not pair_up(*lists):
        return None
    batches = []
    for start in range(0, len(lists[0]), CAPACITY):
        members = slice(start, start + CAPACITY)
        sizes = [x.numel for x in lists[0][members]]
        unused = [0] * (CAPACITY - len(sizes))
        # An empty tensor still gets a block, so that no launch is empty.
        counts = [ceil_div(size, CHUNK) or 1 for size in sizes]
        *firsts, blocks = itertools.accumulate(counts + unused, initial=0)
        batches.append(Batch(members, blocks, firsts + sizes + unused))
    return batches


def _kernel(
    backend: CudaBackend,
    signature: Signature,
    file: str,
    lead: Layout,
    lists: int,
    **constants: Any,
) -> Kernel:
    return Kernel(
        backend,
        file,
        THREADS,
        Value=value_type(lead),
        VECTOR=vector_width(signature.aligned, lead.dtype.itemsize, []),
        LISTS=lists,
        CAPACITY=CAPACITY,
        CHUNK=CHUNK,
        **constants,
    )


def plan_sum_of_squares(backend: CudaBackend, signature: Signature) -> Plan | None:
    batches, lead = _batches(signature.inputs), signature.inputs[0]
    if batches is None:
        return None
    kernel = _kernel(backend, signature, "sum_of_squares", lead, 1, T=lead, ROW_THREADS=THREADS)
    value = value_type(lead)
    *firsts, blocks = itertools.accumulate((batch.blocks for batch in batches), initial=0)
    sums = ColumnSums(backend, value, blocks, signature.outputs)

    def launch(arguments: Sequence[Any]) -> None:
        *tensors, target, workspace = arguments
        for batch, first in zip(batches, firsts, strict=True):
            kernel(batch.blocks, workspace + first * value.itemsize, *batch.fields(tensors))
        sums.finish(workspace, [target])

    return Plan(launch, sums.workspace, len(batches) + 1)


def _plan_scaling(backend: CudaBackend, signature: Signature, factor: Layout | None) -> Plan | None:
    count = len(signature.outputs)
    sources, targets = signature.inputs[-count:], signature.outputs
    batches = _batches(sources, targets)
    if batches is None:
        return None
    types = {"Factor": factor, "Source": sources[0], "Target": targets[0]}
    kernel = _kernel(backend, signature, "scale_all", sources[0], 2, **types)

    def launch(arguments: Sequence[Any]) -> None:
        lists = arguments[-2 * count - 1 : -count - 1], arguments[-count - 1 : -1]
        for batch in batches:
            kernel(batch.blocks, arguments[0], *batch.fields(*lists))

    return Plan(launch, kernels=len(batches))


def plan_scale_all(backend: CudaBackend, signature: Signature) -> Plan | None:
    return _plan_scaling(backend, signature, signature.inputs[0])


def plan_copy_all(backend: CudaBackend, signature: Signature) -> Plan | None:
    return _plan_scaling(backend, signature, None)


def plan_adam_step(backend: CudaBackend, signature: Signature) -> Plan | None:
    switches, end = signature.settings, len(signature.inputs)
    if switches["amsgrad"]:
        return None
    *lists, steps = (signature.inputs[first::5] for first in range(1, 6))
    batches, lead = _batches(*lists), lists[0][0]
    same_type = all(tensors[0].dtype is lead.dtype for tensors in lists)
    if batches is None or not same_type or any(x.dtype is not dtypes.float32 for x in steps):
        return None
    count = Kernel(backend, "adam_count", CAPACITY, CAPACITY=CAPACITY)
    constants = {"T": lead, "DECOUPLED": switches["decoupled"], "MAXIMIZE": switches["maximize"]}
    update = _kernel(backend, signature, "adam_step", lead, 4, **constants)

    def launch(arguments: Sequence[Any]) -> None:
        *tensors, step_counts = (arguments[first:end:5] for first in range(1, 6))
        shared = arguments[0], backend.flag, arguments[-1]
        for batch in batches:
            count(1, *shared, *batch.addresses(step_counts))
            update(batch.blocks, *shared, *batch.fields(*tensors))

    return Plan(launch, CAPACITY * CORRECTION_BYTES, 2 * len(batches))


def plan_bad_index_flag(backend: CudaBackend, signature: Signature) -> Plan:
    return Plan(lambda arguments: backend.copy(arguments[0], backend.flag, 8))
