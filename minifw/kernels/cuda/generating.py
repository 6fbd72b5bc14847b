"""Launches the kernels that make values from nothing: arange.cu and the samplers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda import ordering, solvers
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, WARP, index_type, strides_fields, value_type
from minifw.kernels.shaping import all_contiguous, ceil_div, merged

TURNS = 4  # draws for each thread of a sampler, which share its round keys
LONGEST_ROW = 2**20  # that one block of choose.cu reads sooner than the whole card scans it


def plan_arange(backend: CudaBackend, signature: Signature) -> Plan:
    (out,) = signature.outputs
    number = dtypes.float64 if signature.inputs[0] is float else dtypes.int64
    kernel = Kernel(backend, "arange", THREADS, Number=number, Out=out)
    return Plan(lambda arguments: kernel(ceil_div(out.numel, THREADS), *arguments[:3], out.numel))


def _if_tensor(kind: Any) -> Layout | None:
    return kind if isinstance(kind, Layout) else None


def plan_random(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not all_contiguous(signature):
        return None
    (out,), settings = signature.outputs, signature.settings
    distribution, chances = settings["distribution"], _if_tensor(signature.inputs[2])
    value = value_type(chances or out)
    bits = {"integers": 64, "keep": 16}.get(distribution, 8 * value.itemsize)
    kernel = Kernel(
        backend,
        "random",
        THREADS,
        Out=out,
        Value=value,
        Chance=chances,
        BITS=bits,
        TURNS=TURNS,
        PRECISION=settings["precision"],
        DISTRIBUTION=distribution,
    )
    blocks = ceil_div(out.numel, TURNS * THREADS * 128 // bits)
    check = backend.index_check(settings["blamed"]) if chances else (0, 0)

    def launch(arguments: Sequence[Any]) -> None:
        key, call, *parameters, target, _ = arguments
        kernel(blocks, key, call, target, out.numel, *[*parameters, 0][:2], *check)

    return Plan(launch)


def plan_rejection(backend: CudaBackend, signature: Signature) -> Plan:
    (out,), settings = signature.outputs, signature.settings
    tensors = [_if_tensor(kind) for kind in signature.inputs[2:]]
    strides = [x.broadcast(out.shape).strides if x else (0,) * out.ndim for x in tensors]
    sizes, steps = merged(out.shape, strides)
    kernel = Kernel(
        backend,
        "rejection",
        THREADS,
        Out=out,
        Value=value_type(out),
        First=tensors[0],
        Second=tensors[1],
        Index=index_type(out, *filter(None, tensors)),
        RANK=len(sizes),
        TURNS=TURNS,
        DISTRIBUTION=settings["distribution"],
    )
    fields = (
        *(out.numel, settings["least"]),
        *backend.index_check(settings["blamed"]),
        *strides_fields(sizes, steps),
    )
    blocks = ceil_div(out.numel, TURNS * THREADS)
    return Plan(lambda arguments: kernel(blocks, *arguments[:5], *fields))


def plan_choose(backend: CudaBackend, signature: Signature) -> Plan | None:
    weights, fractions = signature.inputs
    size = weights.shape[-1]
    if not all_contiguous(signature) or fractions.shape[-1] > 1 or size > LONGEST_ROW:
        return None
    threads = WARP if size <= 1024 else 1024
    kernel = Kernel(
        backend, "choose", threads, T=weights, Value=value_type(weights), ROW_THREADS=threads
    )
    fields = size, signature.settings["most"], *backend.index_check(signature.settings["blamed"])
    return Plan(lambda arguments: kernel(fractions.numel, *arguments[:3], *fields))


def plan_require(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not all_contiguous(signature):
        return None
    (out,) = signature.outputs
    kernel = Kernel(backend, "require", THREADS, T=out)
    width, blamed = signature.settings["width"], signature.settings["blamed"]
    fields = out.numel, width, *backend.index_check(blamed)
    return Plan(lambda arguments: kernel(ceil_div(out.numel, THREADS), *arguments[:3], *fields))


PLANNERS = {
    "arange": plan_arange,
    "choose": plan_choose,
    "random": plan_random,
    "rejection": plan_rejection,
    "require": plan_require,
    **ordering.PLANNERS,
    **solvers.PLANNERS,
}
