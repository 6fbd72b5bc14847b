"""Launches multi_tensor.cpp: clipping and Adam."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Backend, Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cpu.accepting import SMALLEST_FUSED, value_type
from minifw.kernels.cpu.native import Kernel
from minifw.kernels.shaping import ceil_div, pair_up

CHUNK = 16384  # elements per task
MANY_TENSORS = 4  # however small they are, NumPy's calls on this many cost more than a launch


def _launcher(
    name: str, *lists: Sequence[Layout], scalars: Sequence[Layout] = ()
) -> Callable[..., None] | None:
    """The kernel with its `Chunks` filled in."""
    sizes = [x.numel for x in lists[0]]
    is_large = sum(sizes) >= SMALLEST_FUSED or len(sizes) >= MANY_TENSORS
    tensors = [*scalars, *(x for each in lists for x in each)]
    all_floats = all(x.dtype.is_floating_point for x in tensors)
    value = value_type(tensors, is_large and all_floats and pair_up(*lists))
    if value is None:
        return None
    kernel = Kernel("multi_tensor", name, Value=value)
    starts = [(tensor, i) for tensor, size in enumerate(sizes) for i in range(0, size, CHUNK)]
    chunks = np.array([(x, i, min(CHUNK, sizes[x] - i)) for x, i in starts], np.int64)
    return lambda *fields: kernel(chunks.ctypes.data, len(chunks), *fields)


def plan_sum_of_squares(backend: Backend, signature: Signature) -> Plan | None:
    launch = _launcher("sum_of_squares", signature.inputs, scalars=signature.outputs)
    workspace = dtypes.float64.itemsize * sum(ceil_div(x.numel, CHUNK) for x in signature.inputs)
    return launch and Plan(lambda given: launch(*given[-2:], *given[:-2]), workspace)


def plan_scale_all(backend: Backend, signature: Signature) -> Plan | None:
    launch = _launcher("scale_all", signature.outputs, scalars=signature.inputs[:1])
    return launch and Plan(lambda given: launch(*given))


def plan_adam_step(backend: Backend, signature: Signature) -> Plan | None:
    switches, end = signature.settings, len(signature.inputs)
    *lists, steps = (signature.inputs[first::5] for first in range(1, 6))
    if switches["amsgrad"] or any(x.dtype is not dtypes.float32 for x in steps):
        return None
    launch = _launcher("adam_step", *lists)
    fields = len(steps), switches["decoupled"], switches["maximize"]
    return launch and Plan(lambda given: launch(*fields, *given[:end]))
