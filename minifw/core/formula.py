"""Work as data: what the ops hand to a back end's generated kernels, such as `map`."""

from __future__ import annotations

import enum
from typing import NamedTuple

from minifw.core.dtypes import dtype


class Operand(NamedTuple):
    name: str  # as the expression calls it
    source: int  # counts the kernel's inputs, then the steps' results
    dtype: dtype  # it is rounded to this type, then widened for arithmetic


class Along(enum.Enum):
    ROW = enum.auto()  # the last dimension
    COLUMNS = enum.auto()  # all the others; no later step may use the result
    ALL = enum.auto()  # likewise


class Fold(NamedTuple):
    """Makes a step a reduction of its one operand. Its expression combines `x` and `y`."""

    along: Along
    identity: str  # C++, of the result's type T


class Step(NamedTuple):
    expression: str  # C++, over the operands' names and the functions in `scalar.cuh`
    operands: tuple[Operand, ...]
    result: dtype
    fold: Fold | None = None  # only in a row group


class Formula(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]  # numbered like `Operand.source`


class UserCode(NamedTuple):
    """What a `minifw.extension.Kernel` hands to a back end's `user` kernel."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    cuda: str | None
    c: str | None
    header: str
