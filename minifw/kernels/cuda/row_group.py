"""Launches row_group.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.formula import Along, Formula, Step
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.reduce import ColumnSums
from minifw.kernels.cuda.shaping import (
    THREADS,
    WARP,
    index_type,
    next_power_of_two,
    strides_fields,
    vector_width,
)
from minifw.kernels.shaping import ceil_div, merged, tensors_of
from minifw.kernels.source import number_line, step_lines

ELEMENTS_PER_THREAD = 16
SUMMING_BLOCKS = 2  # per multiprocessor, if each leaves partial sums
DIVISION = "x / y"


class Code:
    """The formula as C++. Value i is the Row `r{i}` if it varies along a row, and else `v{i}`."""

    def __init__(self, formula: Formula, operands: Sequence[Any], inputs: int) -> None:
        self.set_up: list[str] = []
        self.steps: list[str] = []
        self.finish: list[str] = []
        self._varies: set[int] = set()
        self._sums: dict[int, Along] = {}
        for number, operand in enumerate(operands[:inputs]):
            self._read(number, operand)
        lines = step_lines(formula, inputs)
        for number, (step, line) in enumerate(zip(formula.steps, lines, strict=True), inputs):
            self._fold(number, step) if step.fold else self._map(number, step, line)
        for number, source in enumerate(formula.outputs, inputs):
            self._write(number, source, operands[number])

    def _read(self, i: int, operand: Any) -> None:
        if not isinstance(operand, Layout):
            self.set_up.append(number_line(i, operand))
            return
        name, step = operand.dtype.name, operand.strides[-1]
        if step:
            self._varies.add(i)
            self.steps.append(f"Row<{name}> r{i} = {{}}; read(args, {i}, AT({name}, {i}), r{i});")
        else:
            self.steps.append(f"const auto v{i} = *AT({name}, {i});")
        if step in (0, 1) and any(operand.strides[:-1]):
            self.steps.append(f"EXPECT({name}, {i}, {'width_of(args)' if step else 1});")

    def _element(self, source: int) -> str:
        return f"r{source}[pack][lane]" if source in self._varies else f"v{source}"

    def _map(self, i: int, step: Step, line: str) -> None:
        varying = sorted(self._varies.intersection(x.source for x in step.operands))
        if not varying:
            self.steps.append(line)
            return
        self._varies.add(i)
        names = " ".join(f"const auto v{x} = {self._element(x)};" for x in varying)
        loop = f"EACH_PLACE {{ {names} {line} {self._element(i)} = v{i}; }}"
        divisor = step.operands[-1]
        divides = step.expression == DIVISION and dtypes.widened(divisor.dtype) is dtypes.float32
        if divides and divisor.source not in varying:
            quick = loop.replace(DIVISION, "divide_by_inverse(x, y)")
            value = f"widen(convert<{divisor.dtype.name}>(v{divisor.source}))"
            loop = f"if (has_inverse({value})) {{ {quick} }} else {{ {loop} }}"
        self.steps.append(f"Row<{step.result.name}> r{i}; {loop}")

    def _fold(self, i: int, step: Step) -> None:
        assert step.fold is not None
        element = self._element(step.operands[0].source)
        if step.fold.along is not Along.ROW:
            self._sums[i] = step.fold.along
            self.set_up.append(f"Row<Sum> r{i} = {{}};")
            self.steps.append(f"if (active) EACH_PLACE r{i}[pack][lane] += widen({element});")
            return
        counts = step.operands[0].dtype is dtypes.bool and step.result is dtypes.int64
        self.steps += [
            f"{step.result.name} v{i}; {{ using T = {'int32' if counts else step.result.name};",
            f"const auto combine = [](T x, T y) -> T {{ return {step.expression}; }};",
            f"T own = {step.fold.identity};",
            f"EACH_ELEMENT own = combine(own, convert<T>({element}));",
            f"v{i} = across_row(own, combine); }}",
        ]

    def _write(self, i: int, source: int, layout: Layout) -> None:
        name = layout.dtype.name
        if source in self._sums:
            part = "columns" if self._sums[source] is Along.COLUMNS else "total"
            self.finish.append(f"finish_{part}(args, {i}, r{source});")
        elif layout.strides[-1] == 0:
            store = f"*AT({name}, {i}) = convert<{name}>(v{source});"
            self.steps.append(f"if (active && row_lane() == 0) {store}")
        else:
            if source not in self._varies:
                fill = f"EACH_PLACE out{i}[pack][lane] = convert<{name}>(v{source});"
                self.steps.append(f"Row<{name}> out{i}; {fill}")
            row = f"r{source}" if source in self._varies else f"out{i}"
            self.steps.append(f"if (active) write(args, {i}, AT({name}, {i}), {row});")

    def constants(self) -> dict[str, Any]:
        parts = {"SET_UP": self.set_up, "STEPS": self.steps, "FINISH": self.finish}
        return {name: " \\\n  ".join(lines) for name, lines in parts.items()}


def summed_outputs(formula: Formula, inputs: int) -> list[int]:
    """Among the operands, those that are sums down the rows."""
    folds = {number: step.fold for number, step in enumerate(formula.steps, inputs)}
    return [
        number
        for number, source in enumerate(formula.outputs, inputs)
        if (fold := folds.get(source)) and fold.along is not Along.ROW
    ]


def plan_row_group(backend: CudaBackend, signature: Signature) -> Plan:
    formula, shape = signature.settings["formula"], signature.settings["shape"]
    given, inputs, width = signature.inputs + signature.outputs, len(signature.inputs), shape[-1]
    operands = [x.broadcast(shape) if isinstance(x, Layout) else x for x in given]
    strides = [x.strides if isinstance(x, Layout) else (0,) * len(shape) for x in operands]
    sizes, steps = merged(shape[:-1], [each[:-1] for each in strides])
    moving = [x for x in operands if isinstance(x, Layout) and x.strides[-1]]
    vector = vector_width(
        signature.aligned and all(x.strides[-1] == 1 for x in moving),
        max((x.dtype.itemsize for x in moving), default=1),
        [width, *(n for own, x in zip(steps, strides, strict=True) if x[-1] for n in own)],
    )
    wanted = max(ceil_div(width, ELEMENTS_PER_THREAD), min(width // vector, WARP))
    row_threads = next_power_of_two(wanted)
    if width % (2 * row_threads) == 0:  # narrower accesses, if no thread is then left idle
        vector = math.gcd(vector, width // row_threads)
    packs, rest = divmod(width, row_threads * vector)
    threads, rows = max(THREADS, row_threads), Layout.dense(dtypes.bool, shape).numel // width
    blocks, summed = ceil_div(rows, threads // row_threads), summed_outputs(formula, inputs)
    if summed:
        blocks = min(blocks, SUMMING_BLOCKS * backend.runtime.multiprocessors)
    is_double = any(step.result is dtypes.float64 for step in formula.steps)
    value = dtypes.float64 if is_double else dtypes.float32
    sums = ColumnSums(backend, value, blocks, [given[number] for number in summed])
    kernel = Kernel(
        backend,
        "row_group",
        threads,
        Index=index_type(*tensors_of(signature), Layout.dense(dtypes.bool, shape)),
        Sum=value,
        OPERANDS=len(operands),
        RANK=len(sizes),
        ROW_THREADS=row_threads,
        PACKS=next_power_of_two(packs + 1) if rest else packs,  # so that many widths share a kernel
        FULL=not rest,
        VECTOR=vector,
        WALKS=bool(summed),
        **Code(formula, operands, inputs).constants(),
    )
    fields = rows, width, *(each[-1] for each in strides), *strides_fields(sizes, steps)

    def launch(arguments: Sequence[Any]) -> None:
        *words, workspace = arguments
        for number, address in zip(summed, sums.addresses(workspace), strict=True):
            words[number] = address
        kernel(blocks, *words, *fields)
        sums.finish(workspace, [arguments[number] for number in summed])

    return Plan(launch, sums.workspace, 1 + sums.kernels)
