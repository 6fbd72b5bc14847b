"""Launches the pooling kernels."""

from __future__ import annotations

import functools

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, value_type, vector_width
from minifw.kernels.shaping import ceil_div, tensors_of

NO_WINDOW = ((1, 1, 0, 1),) * 2


def plan_pooling(backend: CudaBackend, signature: Signature, *, file: str) -> Plan:
    pooling, tensors = signature.settings["pooling"], tensors_of(signature)
    source, target = signature.inputs[0], signature.outputs[0]
    places = next((x for x in tensors if not x.dtype.is_floating_point), None)
    inner = pooling.x[1] if pooling.channels_last else 1
    vector = vector_width(signature.aligned, source.dtype.itemsize, [inner])
    kernel = Kernel(
        backend,
        file,
        THREADS,
        X=source,
        Place=places,
        Value=value_type(source),
        Index=dtypes.int32 if max(x.numel for x in tensors) < 2**30 else dtypes.int64,
        VECTOR=vector,
        MAX=places is not None,
        ADAPTIVE=pooling.window is None,
    )
    axes = zip(pooling.x[2:], pooling.out[2:], pooling.window or NO_WINDOW, strict=True)
    geometry = [field for length, count, axis in axes for field in (length, count, *axis)]
    fields = target.numel, inner, *geometry, pooling.counts_padding, pooling.divisor
    blocks = ceil_div(target.numel // vector, THREADS)
    first_output, place = len(signature.inputs), tensors.index(places) if places else -1
    return Plan(lambda given: kernel(blocks, given[0], given[first_output], given[place], *fields))


_forward = functools.partial(plan_pooling, file="pooling_forward")
_backward = functools.partial(plan_pooling, file="pooling_backward")
PLANNERS = {
    "max_pool": _forward,
    "max_pool_backward": _backward,
    "average_pool": _forward,
    "average_pool_backward": _backward,
}
