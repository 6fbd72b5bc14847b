"""The C++ that launchers write, for CUDA and the CPU alike: constants and formulas."""

from __future__ import annotations

import re
from typing import Any

from minifw.core.dtypes import dtype
from minifw.core.formula import Formula
from minifw.core.layout import Layout

_COMPLEX_TYPE = re.compile(r"\bcomplex(64|128)\b")


class Type(str):
    """A C++ type given by name."""


class Verbatim(str):
    """Lines of C++ that stand for themselves."""


def declaration(name: str, value: Any) -> str:
    """A type (a dtype, a Layout, or None for Absent), a bool, an int, or C++ text.

    Only a kernel that names a complex type pays for compiling their header.
    """
    line = _declaration(name, value)
    return f'#include "complex.cuh"\n{line}' if _COMPLEX_TYPE.search(line) else line


def _declaration(name: str, value: Any) -> str:
    if isinstance(value, Verbatim):
        return value
    if isinstance(value, Layout):
        value = value.dtype
    if value is None or isinstance(value, dtype | Type):
        return f"using {name} = {getattr(value, 'name', value or 'Absent')};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    if isinstance(value, int):
        return f"constexpr int {name} = {value};"
    return f"#define {name} {value}"


def number_line(index: int, kind: type) -> str:
    """Reads an input that is a Python number from its `Word`."""
    return f"const auto v{index} = args.operands[{index}].{'real' if kind is float else 'integer'};"


def step_lines(formula: Formula, inputs: int) -> list[str]:
    """A line per step. Value i is `v{i}`, numbered like `Operand.source`."""
    lines = []
    for i, step in enumerate(formula.steps, inputs):
        # A copy is not widened: the compiler would round each half again.
        widen = "" if step.expression == "x" else "widen"
        operands = " ".join(
            f"const auto {x.name} = {widen}(convert<{x.dtype.name}>(v{x.source}));"
            for x in step.operands
        )
        result = step.result.name
        lines.append(
            f"{result} v{i}; {{ {operands} v{i} = convert<{result}>({step.expression}); }}"
        )
    return lines
