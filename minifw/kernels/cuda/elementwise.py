"""Launches map.cu: every elementwise op, copy and fusion group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.formula import Formula
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, index_type, strides_fields, vector_width
from minifw.kernels.shaping import ceil_div, map_dimensions, tensors_of
from minifw.kernels.source import number_line, step_lines


def _formula_code(signature: Signature, advances: Sequence[bool]) -> dict[str, Any]:
    """The formula as C++. Value i is `v{i}`, numbered like `Operand.source`."""
    formula: Formula = signature.settings["formula"]
    reads, steps, writes = [], [], []
    for i, kind in enumerate(signature.inputs):
        if isinstance(kind, Layout):
            template = f"{kind.dtype.name}, {str(advances[i]).lower()}"
            reads.append(f"const auto in{i} = read<{template}>(args.operands[{i}], offsets[{i}]);")
            steps.append(f"const auto v{i} = in{i}[lane];")
        else:
            steps.append(number_line(i, kind))
    count = len(signature.inputs)
    steps += step_lines(formula, count)
    for i, (source, layout) in enumerate(
        zip(formula.outputs, signature.outputs, strict=True), count
    ):
        stored = layout.dtype.name
        reads.append(f"Pack<{stored}, VECTOR> out{i};")
        steps.append(f"out{i}[lane] = convert<{stored}>(v{source});")
        writes.append(f"store(({stored}*)args.operands[{i}].pointer + offsets[{i}], out{i});")
    parts = {"READS": reads, "STEPS": steps, "WRITES": writes}
    return {name: " \\\n  ".join(lines) for name, lines in parts.items()}


def plan_map(backend: CudaBackend, signature: Signature) -> Plan:
    sizes, steps = map_dimensions(signature)
    moving = [operand for operand in steps if operand[-1]]
    vector = vector_width(
        signature.aligned and all(operand[-1] == 1 for operand in moving),
        min(x.dtype.itemsize for x in tensors_of(signature)),
        [sizes[-1], *(step for operand in moving for step in operand[:-1])],
    )
    kernel = Kernel(
        backend,
        "map",
        THREADS,
        Index=index_type(*tensors_of(signature)),
        OPERANDS=len(steps),
        RANK=len(sizes),
        VECTOR=vector,
        **_formula_code(signature, [vector == 1 or bool(operand[-1]) for operand in steps]),
    )
    sizes[-1] //= vector
    for operand in steps:
        operand[-1] *= vector
    count = math.prod(sizes)
    blocks, fields = ceil_div(count, THREADS), (count, *strides_fields(sizes, steps))
    return Plan(lambda arguments: kernel(blocks, *arguments[:-1], *fields))
