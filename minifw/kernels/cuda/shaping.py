"""Choices that most launchers make: vector width, index width, and the fields of shared structs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT, Signature
from minifw.core.layout import Layout, merge_dims
from minifw.kernels.cuda.backend import Type

THREADS = 256
WARP = 32
WIDEST_VECTOR = 8  # one Philox block holds the dropout draws of this many elements


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def tensors_of(signature: Signature) -> list[Layout]:
    return [x for x in signature.inputs + signature.outputs if isinstance(x, Layout)]


def all_contiguous(signature: Signature) -> bool:
    return all(x.is_contiguous for x in tensors_of(signature))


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


def merged(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """`merge_dims`, leaving at least one dimension."""
    sizes, steps = merge_dims(shape, strides)
    return (sizes, steps) if sizes else ([1], [[0] for _ in strides])


def strides_fields(sizes: Sequence[int], steps: Sequence[Sequence[int]]) -> list[int]:
    """The fields of a `Strides`."""
    return [*sizes, *(step for operand in steps for step in operand)]


def dropout_fields(settings: Mapping[str, Any]) -> tuple[int, float]:
    """The fields of a `DropoutArgs` that follow the key and the call number."""
    return settings["threshold"], float(settings["keep_scale"])
