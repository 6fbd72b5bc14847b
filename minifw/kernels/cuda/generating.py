"""Launches the kernels that make values from nothing: arange.cu and random.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, value_type
from minifw.kernels.shaping import ceil_div


def plan_arange(backend: CudaBackend, signature: Signature) -> Plan:
    (out,) = signature.outputs
    number = dtypes.float64 if signature.inputs[0] is float else dtypes.int64
    kernel = Kernel(backend, "arange", THREADS, Number=number, Out=out)
    return Plan(lambda arguments: kernel(ceil_div(out.numel, THREADS), *arguments[:3], out.numel))


def plan_random(backend: CudaBackend, signature: Signature) -> Plan:
    (out,), distribution = signature.outputs, signature.settings["distribution"]
    value = value_type(out)
    bits = {"integers": 64, "keep": 16}.get(distribution, 8 * value.itemsize)
    kernel = Kernel(
        backend,
        "random",
        THREADS,
        Out=out,
        Value=value,
        BITS=bits,
        PRECISION=signature.settings["precision"],
        DISTRIBUTION=distribution,
    )
    blocks = ceil_div(out.numel, THREADS * 128 // bits)

    def launch(arguments: Sequence[Any]) -> None:
        key, call, *parameters, target, _ = arguments
        kernel(blocks, key, call, target, out.numel, *[*parameters, 0, 0][:2])

    return Plan(launch)


PLANNERS = {"arange": plan_arange, "random": plan_random}
