"""Elementwise work as data: what the ops hand to a back end's `map` kernel."""

from __future__ import annotations

from typing import NamedTuple

from minifw.core.dtypes import dtype


class Operand(NamedTuple):
    name: str  # as the expression calls it
    source: int  # counts the kernel's inputs, then the steps' results
    dtype: dtype  # it is rounded to this type, then widened for arithmetic


class Step(NamedTuple):
    expression: str  # C++, over the operands' names and the functions in `scalar.cuh`
    operands: tuple[Operand, ...]
    result: dtype


class Formula(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]  # numbered like `Operand.source`
