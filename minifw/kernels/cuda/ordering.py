"""Launches the kernels that follow a row's order: scan.cu, the sorts, and first_above.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, WARP, next_power_of_two
from minifw.kernels.shaping import all_contiguous, ceil_div

ITEMS = 8  # what a thread holds at once
TILE = THREADS * ITEMS
SCAN_THREADS = 2**18  # enough to fill a card; with fewer, lines are cut into chunks
FEW_KEYS = 2**16  # up to here, the launches of a bucket sort take longer than its work


def _scan(
    backend: CudaBackend, element: dtypes.dtype, shape: tuple[int, int, int], backwards: bool
) -> Plan:
    outer, size, inner = shape
    width = WARP if inner < 8 and size > ITEMS else 1
    wide = dtypes.float64 if element.is_floating_point else dtypes.int64
    kernel = Kernel(backend, "scan", THREADS, T=element, Sum=wide, WIDTH=width, ITEMS=ITEMS)
    stride = width * ITEMS
    wanted = max(SCAN_THREADS // (outer * inner * width), 1)
    chunk_size = stride * max(ceil_div(size, wanted * stride), 4)
    chunks = ceil_div(size, chunk_size)
    walks = outer * chunks * inner
    blocks = ceil_div(walks * width, THREADS)
    fields = walks, size, inner, chunks, chunk_size, backwards
    if chunks == 1:
        return Plan(lambda arguments: kernel(blocks, *arguments[:2], 0, *fields))
    of_totals = _scan(backend, wide, (outer, chunks, inner), False)

    def launch(arguments: Sequence[Any]) -> None:
        x, out, totals = arguments
        kernel(blocks, x, 0, totals, *fields)
        of_totals.launch((totals, totals, totals + 8 * walks))
        kernel(blocks, x, out, totals, *fields)

    return Plan(launch, 8 * walks + of_totals.workspace, 2 + of_totals.kernels)


def plan_cumsum(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not all_contiguous(signature):
        return None
    (x,), dim = signature.inputs, signature.settings["dim"]
    shape = math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])
    return _scan(backend, x.dtype, shape, signature.settings["backwards"])


def plan_argsort(backend: CudaBackend, signature: Signature) -> Plan | None:
    (x,), k = signature.inputs, signature.settings["k"]
    size = x.shape[-1]
    if not all_contiguous(signature) or size >= 2**32:
        return None
    rows, is_wide = x.numel // size, x.dtype.itemsize == 8
    sort_tiles = Kernel(backend, "sort_tiles", THREADS, T=x, WIDE_KEYS=is_wide, ITEMS=ITEMS)
    span = min(max(next_power_of_two(size), ITEMS), TILE)
    spans = ceil_div(size, span)
    widths = [span << level for level in range((spans - 1).bit_length())]  # of the runs to merge
    if widths:
        merge = Kernel(backend, "sort_merge", THREADS, WIDE_KEYS=is_wide, ITEMS=ITEMS)
    pitch = min(size, spans * k)
    buffer_bytes = rows * pitch * (16 if is_wide else 8)

    def launch(arguments: Sequence[Any]) -> None:
        source, order, workspace = arguments
        runs = [
            (workspace + level % 2 * buffer_bytes, pitch, min(width, k), False)
            for level, width in enumerate(widths)
        ]
        runs.append((order, k, k, True))
        shape = rows, size, span.bit_length() - 1, spans, signature.settings["descending"]
        sort_tiles(ceil_div(rows * spans * span, TILE), source, *runs[0], *shape)
        for width, (items, _, length, _), merged in zip(widths, runs, runs[1:], strict=False):
            pairs, tiles = ceil_div(size, 2 * width), ceil_div(merged[2], TILE)
            merge(rows * pairs * tiles, items, *merged, pitch, length, size, width, pairs, tiles)

    return Plan(launch, min(len(widths), 2) * buffer_bytes, 1 + len(widths))


def _order_few(backend: CudaBackend, size: int) -> Plan:
    kernel = Kernel(backend, "order_few", 1024, ROW_THREADS=1024)
    blocks = next_power_of_two(ceil_div(size, 512))

    def launch(arguments: Sequence[Any]) -> None:
        kernel(blocks, *arguments[:3], arguments[2] + 8 * size, size, 64 - blocks.bit_length())

    return Plan(launch, 12 * size)


def plan_order_of_random_keys(backend: CudaBackend, signature: Signature) -> Plan | None:
    size = signature.inputs[0].numel
    if not all_contiguous(signature) or size >= 2**31:
        return None
    if size <= FEW_KEYS:
        return _order_few(backend, size)
    clear, count, place, rank = (
        Kernel(backend, "bucket_sort", THREADS, STAGE=stage)
        for stage in ("clear", "count", "place", "rank")
    )
    buckets = max(next_power_of_two(size) // 2, 2)
    scan = _scan(backend, dtypes.int32, (1, buckets, 1), False)
    by_key, by_bucket = ceil_div(size, THREADS), ceil_div(buckets, THREADS)

    def launch(arguments: Sequence[Any]) -> None:
        bounds = arguments[2] + 8 * size
        fields = *arguments[:3], bounds, size, buckets, 64 - buckets.bit_length()
        clear(by_bucket, *fields)
        count(by_key, *fields)
        scan.launch((bounds, bounds, bounds + 4 * buckets))
        place(by_key, *fields)
        rank(by_bucket, *fields)

    return Plan(launch, 8 * size + 4 * buckets + scan.workspace, 4 + scan.kernels)


def plan_first_above(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not all_contiguous(signature):
        return None
    totals, targets = signature.inputs
    kernel = Kernel(backend, "first_above", THREADS, T=totals)
    fields = targets.numel, totals.shape[-1], targets.shape[-1]
    return Plan(lambda given: kernel(ceil_div(targets.numel, THREADS), *given[:3], *fields))


PLANNERS = {
    "argsort": plan_argsort,
    "cumsum": plan_cumsum,
    "first_above": plan_first_above,
    "order_of_random_keys": plan_order_of_random_keys,
}
