"""Launches product_map.cu, where it beats cuBLASLt followed by an elementwise kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.formula import Formula, Operand, Step
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.reduce import ColumnSums
from minifw.kernels.cuda.row_group import summed_outputs
from minifw.kernels.shaping import ceil_div
from minifw.kernels.source import number_line, step_lines

# As in the kernel.
THREADS, FORMULA_WARPS = 640, 8
TILE_ROWS, TILE_COLUMNS, BOX = 128, 256, 64
SHARED_BYTES = 212 << 10
# The deeper a product, the less the saved trip through memory counts against cuBLASLt's tuning.
DEEPEST = 1024
MOST_TENSORS = 3  # besides a and b: the formula's threads have few registers


def _bits(flags: Sequence[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def _is_half(x: Any) -> bool:
    """Whether it is half the columns of a contiguous matrix."""
    if not isinstance(x, Layout) or x.ndim < 2 or x.is_contiguous:
        return False
    return x._replace(shape=(*x.shape[:-1], 2 * x.shape[-1])).is_contiguous


def _in_float32(formula: Formula, inputs: Sequence[Any]) -> Formula | None:
    """The same results from float32 values that are rounded only where they are used.

    A store rounds anyway, and what was loaded needs no rounding. That spares these few threads
    half their instructions.
    """
    half, single = inputs[0].dtype, dtypes.float32
    loaded = {i for i, x in enumerate(inputs) if isinstance(x, Layout)}
    floats, steps = set(loaded), []
    holders = {i: (i, False) for i in range(len(inputs))}  # each with whether a rounding is owed
    for number, step in enumerate(formula.steps, len(inputs)):
        operands = []
        for name, source, element in step.operands:
            holder, is_owed = holders[source]
            if element in (half, single):
                element = half if (is_owed or element is half) and holder not in loaded else single
            elif is_owed and holder not in loaded:
                return None
            operands.append(Operand(name, holder, element))
        expression = "x" if step.fold else step.expression  # the kernel sums what reaches a fold
        steps.append(
            Step(expression, tuple(operands), single if step.result is half else step.result)
        )
        holders[number] = number, step.result is half
        if steps[-1].result is single:
            floats.add(number)
            _, holder, element = operands[0]
            if expression == "x" and holder in floats and element in (half, single):
                holders[number] = holder, half in (element, step.result)
    return Formula(tuple(steps), tuple(holders[source][0] for source in formula.outputs))


def _steps(formula: Formula, inputs: Sequence[Any]) -> str:
    lines = [
        f"const float v{i} = value_of(loaded[{i}], lane);"
        if isinstance(x, Layout)
        else number_line(i, x)
        for i, x in enumerate(inputs)
    ]
    lines += step_lines(formula, len(inputs))
    lines += (
        f"results[{i}][lane] = convert<float>(v{source});"
        for i, source in enumerate(formula.outputs, len(inputs))
    )
    return " \\\n  ".join(lines)


def plan_product_map(backend: CudaBackend, signature: Signature) -> Plan | None:
    runtime = backend.runtime
    (a, b, *others), given = signature.inputs, signature.inputs + signature.outputs
    if runtime.capability != (9, 0) or not signature.aligned or b.ndim != 2 or b.numel == 0:
        return None
    summed = summed_outputs(signature.settings["formula"], len(signature.inputs))
    outputs = [x for i, x in enumerate(signature.outputs, len(others) + 2) if i not in summed]
    (inner, columns), rows, shape = b.shape, a.numel // b.shape[0], outputs[0].shape
    by_rows, leading = b.matrix_order() or (True, 1)
    has_twin = signature.settings.get("has_twin", False)
    others = others[: len(others) - has_twin]
    tensors = [x for x in others if isinstance(x, Layout)]
    tiles_down = ceil_div(rows, TILE_ROWS)
    suits = (
        a.dtype in dtypes.HALVES
        and all(x.dtype is a.dtype for x in (b, *tensors, *outputs))
        and a.is_contiguous
        and all(x.is_contiguous or _is_half(x) for x in (*tensors, *outputs))
        and all(given[i].is_contiguous for i in summed)
        and all(x.shape in (shape, (columns,)) for x in tensors)
        and len(tensors) <= MOST_TENSORS
        and inner % 8 == columns % 8 == leading % 8 == 0
        and inner <= DEEPEST
        and columns >= TILE_COLUMNS
        and tiles_down * ceil_div(columns, TILE_COLUMNS) >= 2 * runtime.multiprocessors
        and rows < 2**30
    )
    formula = _in_float32(signature.settings["formula"], signature.inputs) if suits else None
    if formula is None:
        return None

    shapes = [None, None, *(x.shape if isinstance(x, Layout) else None for x in others)]
    kernel = Kernel(
        backend,
        "product_map",
        THREADS,
        SHARED_BYTES,
        Half=a,
        B_BY_ROWS=by_rows,
        INPUTS=len(signature.inputs),
        OPERANDS=len(given),
        MATRICES=_bits([x == shape for x in shapes]),
        VECTORS=_bits([x == (columns,) for x in shapes]),
        HALVES=_bits([i > 1 and _is_half(x) for i, x in enumerate(given)]),
        AHEAD=4 if len(tensors) < 2 and not summed else 2,  # as the registers allow
        TWIN=has_twin,
        SUMMED=summed[0] if summed else 0,
        STEPS=_steps(formula, signature.inputs),
    )
    parts = tiles_down * FORMULA_WARPS * (1 + has_twin)
    sums = ColumnSums(backend, dtypes.float32, parts, [given[i] for i in summed])
    twin = len(signature.inputs) - 1 if has_twin else 1
    stored_a = Layout.dense(a.dtype, (rows, inner))
    stored_b = Layout(b.dtype, b.shape if by_rows else b.shape[::-1], (leading, 1))

    def launch(arguments: Sequence[Any]) -> None:
        *words, workspace = arguments
        words = [workspace if i in summed else word for i, word in enumerate(words)]
        map_a = runtime.tensor_map(stored_a, TILE_ROWS, arguments[0])
        map_b, map_twin = (runtime.tensor_map(stored_b, BOX, arguments[i]) for i in (1, twin))
        kernel(runtime.multiprocessors, *map_a, *map_b, *map_twin, *words, rows, columns, inner)
        sums.finish(workspace, [arguments[i] for i in summed])

    return Plan(launch, sums.workspace, 1 + sums.kernels)
