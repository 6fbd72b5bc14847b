"""Choices that most launchers make: vector width, index width, and the fields of shared structs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT
from minifw.core.layout import Layout
from minifw.kernels.source import Type

THREADS = 256
WARP = 32
WIDEST_VECTOR = 8  # one Philox block holds the dropout draws of this many elements


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def vector_width(aligned: bool, itemsize: int, multiples: Iterable[int]) -> int:
    """Elements per access: up to 16 bytes of `itemsize`, and dividing all of `multiples`."""
    width = min(ALIGNMENT // itemsize, WIDEST_VECTOR) if aligned else 1
    for count in multiples:
        while count % width:
            width //= 2
    return width


def value_type(*layouts: Layout | None) -> dtypes.dtype:
    """What a kernel over these float tensors computes in."""
    wide = any(x is not None and x.dtype is dtypes.float64 for x in layouts)
    return dtypes.float64 if wide else dtypes.float32


def index_type(*layouts: Layout) -> Type:
    reach = max(max(x.extent, x.numel) for x in layouts)
    return Type("uint32" if reach < 2**31 else "uint64")


def strides_fields(sizes: Sequence[int], steps: Sequence[Sequence[int]]) -> list[int]:
    """The fields of a `Strides`."""
    return [*sizes, *(step for operand in steps for step in operand)]
