"""Launches the pooling kernels."""

from __future__ import annotations

import functools
import math
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, value_type, vector_width
from minifw.kernels.shaping import ceil_div, tensors_of
from minifw.kernels.source import Type

NO_WINDOW = ((1, 1, 0, 1),) * 2
LARGEST_CELL = 4  # in backward, a thread takes the pixels of a whole stride up to this long


def _row_widths(pooling: Any, widest: int) -> tuple[int, int]:
    """How many windows, and how many pixels, one access to a row of an NCHW image moves."""
    if pooling.window is None or pooling.window[1].dilation > 1:
        return 1, 1
    stride = pooling.window[1].stride
    filling = widest // math.gcd(widest, stride) if stride <= LARGEST_CELL else 1
    run = math.gcd(filling, pooling.out[3])
    return run, math.gcd(widest, run * stride, pooling.x[3])


def plan_pooling(backend: CudaBackend, signature: Signature, *, backward: bool) -> Plan:
    pooling, tensors = signature.settings["pooling"], tensors_of(signature)
    source = signature.inputs[0]
    taps = next((x for x in tensors if not x.dtype.is_floating_point), None)
    window, channels = pooling.window or NO_WINDOW, pooling.x[1]
    channels_last = pooling.channels_last and channels > 1
    widest = vector_width(signature.aligned, source.dtype.itemsize, [])
    vector = math.gcd(widest, channels) if channels_last else 1
    run, pack = (1, 1) if channels_last else _row_widths(pooling, widest)
    cell = [1, run]
    if backward:
        cell = [
            windows * stride if stride <= LARGEST_CELL else pixels
            for (_, stride, *_), windows, pixels in zip(window, cell, (1, pack), strict=True)
        ]
    down, across = (", ".join(map(str, (*axis, n))) for axis, n in zip(window, cell, strict=True))
    divisor = pooling.uniform_divisor if taps is None else 1
    reach = math.prod(size * dilation + stride for size, stride, _, dilation in window)
    is_small = max(reach, *(x.numel for x in tensors)) < 2**30
    kernel = Kernel(
        backend,
        "pooling_backward" if backward else "pooling_forward",
        THREADS,
        X=source,
        Tap=taps,
        Value=value_type(source),
        Index=Type("int32" if is_small else "int64"),
        Unsigned=Type("uint32" if is_small else "uint64"),
        DOWN=down,
        ACROSS=across,
        CHANNELS_LAST=channels_last,
        VECTOR=vector,
        RUN=run,
        PACK=pack,
        MAX=taps is not None,
        ADAPTIVE=pooling.window is None,
        UNIFORM=divisor is not None,
    )
    cells = list(map(ceil_div, signature.outputs[0].shape[2:], cell))
    threads = math.prod((*pooling.x[:2], *cells)) // vector
    geometry = [n for axis in zip(pooling.x[2:], pooling.out[2:], cells, strict=True) for n in axis]
    fields = threads, channels, *geometry, pooling.counts_padding, 1 / (divisor or 1)
    blocks = ceil_div(threads, THREADS)
    first_output, tap = len(signature.inputs), tensors.index(taps) if taps else -1
    return Plan(lambda given: kernel(blocks, given[0], given[first_output], given[tap], *fields))


_forward = functools.partial(plan_pooling, backward=False)
_backward = functools.partial(plan_pooling, backward=True)
PLANNERS = {
    "max_pool": _forward,
    "max_pool_backward": _backward,
    "average_pool": _forward,
    "average_pool_backward": _backward,
}
