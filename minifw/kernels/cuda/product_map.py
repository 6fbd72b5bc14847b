"""Launches product_map.cu, where it beats cuBLASLt followed by an elementwise kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.formula import Formula
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.shaping import ceil_div, tensors_of
from minifw.kernels.source import number_line, step_lines

THREADS, TILE_ROWS, TILE_COLUMNS, BOX = 640, 128, 256, 64  # as in the kernel
SHARED_BYTES = 212 << 10
# The deeper a product, the less the saved trip through memory counts against cuBLASLt's tuning.
DEEPEST = 1024
MOST_TENSORS = 3  # besides a and b: the formula's threads have few registers


def _bits(flags: Sequence[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def _steps(signature: Signature) -> str:
    formula: Formula = signature.settings["formula"]
    count = len(signature.inputs)
    lines = [
        f"const auto v{i} = loaded[i][{i}][lane];" if isinstance(x, Layout) else number_line(i, x)
        for i, x in enumerate(signature.inputs)
        if i != 1
    ]
    lines += step_lines(formula, count)
    lines += (
        f"results[{i}][lane] = convert<float>(v{source});"
        for i, source in enumerate(formula.outputs, count)
    )
    return " \\\n  ".join(lines)


def plan_product_map(backend: CudaBackend, signature: Signature) -> Plan | None:
    runtime = backend.runtime
    (a, b, *others), out = signature.inputs, signature.outputs[0]
    if runtime.capability != (9, 0) or not signature.aligned or b.ndim != 2 or b.numel == 0:
        return None
    (inner, columns), rows = b.shape, a.numel // b.shape[0]
    by_rows, leading = b.matrix_order() or (True, 1)
    tensors = [x for x in others if isinstance(x, Layout)]
    tiles = ceil_div(rows, TILE_ROWS) * ceil_div(columns, TILE_COLUMNS)
    suits = (
        a.dtype in dtypes.HALVES
        and all(x.dtype is a.dtype for x in tensors_of(signature))
        and all(x.is_contiguous for x in (a, *tensors, *signature.outputs))
        and all(x.shape in (out.shape, (columns,)) for x in tensors)
        and len(tensors) <= MOST_TENSORS
        and inner % 8 == columns % 8 == leading % 8 == 0
        and inner <= DEEPEST
        and columns >= TILE_COLUMNS
        and tiles >= 2 * runtime.multiprocessors
        and rows < 2**30
    )
    if not suits:
        return None

    operands = [None, None, *others, *signature.outputs]
    is_tensor = [isinstance(x, Layout) for x in operands]
    kernel = Kernel(
        backend,
        "product_map",
        THREADS,
        SHARED_BYTES,
        Half=a,
        B_BY_ROWS=by_rows,
        INPUTS=len(signature.inputs),
        OPERANDS=len(operands),
        TENSORS=_bits(is_tensor),
        MATRICES=_bits([isinstance(x, Layout) and x.shape == out.shape for x in operands]),
        AT_ONCE=4 if len(tensors) < 2 else 2,
        STEPS=_steps(signature),
    )
    map_a = functools.partial(runtime.tensor_map, (rows, inner), inner, (TILE_ROWS, BOX))
    stored = (inner, columns) if by_rows else (columns, inner)
    map_b = functools.partial(runtime.tensor_map, stored, leading, (BOX, BOX))

    def launch(arguments: Sequence[Any]) -> None:
        maps = *map_a(arguments[0]), *map_b(arguments[1])
        kernel(runtime.multiprocessors, *maps, *arguments[:-1], rows, columns, inner)

    return Plan(launch)
