"""Launches sample.cu and region_pool.cu. Each serves an op and its transpose."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, index_type, strides_fields, value_type
from minifw.kernels.shaping import ceil_div, tensors_of

CHUNK = 4  # channels that share one thread's coordinates and weights


def _kernel(
    backend: CudaBackend, file: str, signature: Signature, backward: bool, **constants: Any
) -> Kernel:
    if backward and process.numerics.deterministic:
        raise RuntimeError(
            "On a GPU, the image's gradient in grid_sample, linear and cubic interpolate and "
            "minifw.vision is summed in no fixed order. Call use_deterministic_algorithms(False), "
            "or run the op on the CPU."
        )
    return Kernel(
        backend,
        file,
        THREADS,
        Value=value_type(signature.inputs[0]),
        Index=index_type(*tensors_of(signature)),
        CHUNK=CHUNK,
        BACKWARD=str(int(backward)),  # a macro, since atomicAdd takes no half type
        **constants,
    )


def _adding_to_zeros(
    backend: CudaBackend, image: Layout, threads: int, launch: Callable[[Sequence[Any]], None]
) -> Plan:
    def zero_and_add(given: Sequence[Any]) -> None:
        backend.runtime.zero(given[-2], image.nbytes)
        if threads:
            launch(given)

    return Plan(zero_and_add)


def plan_sample(backend: CudaBackend, signature: Signature, *, backward: bool) -> Plan:
    (source, ys, xs, *_), (target,), settings, _ = signature
    image, reads = (target, source) if backward else (source, target)
    tables = [settings["sampling"].polynomials(axis) for axis in (0, 1)]
    kernel = _kernel(
        backend,
        "sample",
        signature,
        backward,
        Image=image,
        Reads=reads,
        TAPS=len(tables[0]),
        CONSTANT=settings["border"] is None,
        BORDER=settings["border"] or "0",
        FARTHEST=settings["farthest"],
    )
    # Threads cover (M, chunks of channels, OH, OW), in the order that a result is stored in.
    count, channels, *plane = reads.shape
    sizes = count, ceil_div(channels, CHUNK), *plane
    steps = [
        *((x.strides[0], 0, *x.strides[1:]) for x in (ys, xs)),
        (reads.strides[0], CHUNK * reads.strides[1], *reads.strides[2:]),
        (1, 0, 0, 0),
        (0, CHUNK, 0, 0),
    ]
    order = (0, 2, 3, 1) if settings["sampling"].channels_last else range(4)
    ordered = [[each[dim] for dim in order] for each in (sizes, *steps)]
    threads = math.prod(sizes)
    fields = [threads, channels, *image.strides[:2], reads.strides[1]]
    for dim, table in enumerate(tables, 2):
        fields += [image.shape[dim], image.strides[dim], *table.ravel().tolist()]
    fields += strides_fields(ordered[0], ordered[1:])
    blocks = ceil_div(threads, THREADS)
    if not backward:
        return Plan(lambda given: kernel(blocks, *given[:4], given[5], given[4], *fields))

    def spread(given: Sequence[Any]) -> None:
        kernel(blocks, given[4], *given[1:4], given[0], 0.0, *fields)

    return _adding_to_zeros(backend, image, threads, spread)


def plan_region_pool(backend: CudaBackend, signature: Signature, *, backward: bool) -> Plan:
    source, target = signature.inputs[0], signature.outputs[0]
    regions = signature.settings["regions"]
    image, bins = (target, source) if backward else (source, target)
    kernel = _kernel(
        backend,
        "region_pool",
        signature,
        backward,
        Image=image,
        Bins=bins,
        MAX=regions.takes_max,
        WHOLE_PIXELS=regions.whole_pixels,
        FARTHEST_CORNER=regions.farthest_corner,
    )
    boxes, channels, *plane = bins.shape
    threads = boxes * ceil_div(channels, CHUNK) * math.prod(plane)
    fields = [threads, channels, *image.strides[:2], regions.ratio, regions.aligned, regions.scale]
    for dim in (2, 3):
        fields += [image.shape[dim], image.strides[dim], bins.shape[dim]]
    blocks = ceil_div(threads, THREADS)
    if not backward:
        return Plan(lambda given: kernel(blocks, *given[:6], *fields))

    def spread(given: Sequence[Any]) -> None:
        kernel(blocks, given[4], *given[1:4], given[0], 0, *fields)

    return _adding_to_zeros(backend, image, threads, spread)


PLANNERS = {
    "sample": functools.partial(plan_sample, backward=False),
    "sample_backward": functools.partial(plan_sample, backward=True),
    "region_pool": functools.partial(plan_region_pool, backward=False),
    "region_pool_backward": functools.partial(plan_region_pool, backward=True),
}
