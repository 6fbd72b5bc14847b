"""Element types, and PyTorch's rules for mixing them."""

from __future__ import annotations

import builtins
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Number: TypeAlias = builtins.bool | int | float

BOOLEAN, INTEGER, FLOATING, COMPLEX = range(4)

BY_NAME: dict[str, dtype] = {}
_BY_NUMPY: dict[np.dtype[Any], dtype] = {}


class dtype:
    """An element type. There is one object per type, so `is` and `==` agree."""

    def __init__(self, numpy_type: npt.DTypeLike, category: int) -> None:
        self.numpy: np.dtype[Any] = np.dtype(numpy_type)
        self.name = self.numpy.name
        self.itemsize = self.numpy.itemsize
        self.category = category
        self.is_floating_point = category == FLOATING
        self.is_complex = category == COMPLEX
        self.is_differentiable = category >= FLOATING
        BY_NAME[self.name] = _BY_NUMPY[self.numpy] = self

    def __repr__(self) -> str:
        return f"minifw.{self.name}"

    def __reduce__(self) -> str:
        return self.name


bool = dtype(np.bool_, BOOLEAN)
uint8 = dtype(np.uint8, INTEGER)
int8 = dtype(np.int8, INTEGER)
int16 = dtype(np.int16, INTEGER)
int32 = dtype(np.int32, INTEGER)
int64 = dtype(np.int64, INTEGER)
float16 = dtype(np.float16, FLOATING)
bfloat16 = dtype(ml_dtypes.bfloat16, FLOATING)
float32 = dtype(np.float32, FLOATING)
float64 = dtype(np.float64, FLOATING)
complex64 = dtype(np.complex64, COMPLEX)
complex128 = dtype(np.complex128, COMPLEX)

HALVES = (float16, bfloat16)
OF_NUMBER: dict[type, dtype] = {builtins.bool: bool, int: int64, float: float32, complex: complex64}


def from_numpy(numpy_type: np.dtype[Any]) -> dtype:
    if numpy_type not in _BY_NUMPY:
        raise TypeError(
            f"minifw has no dtype for NumPy's {numpy_type}. "
            f"Convert with .astype() to one of: {', '.join(BY_NAME)}."
        )
    return _BY_NUMPY[numpy_type]


def widened(element: dtype) -> dtype:
    """The type that arithmetic on `element` is carried out in."""
    return float32 if element in HALVES else element


def real_of(element: dtype) -> dtype:
    """The type of a complex number's parts. A real type is its own."""
    return {complex64: float32, complex128: float64}.get(element, element)


def complex_of(element: dtype) -> dtype:
    return complex128 if real_of(element) is float64 else complex64


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The smallest type of the higher category that suits both."""
    if type1.is_complex or type2.is_complex:
        return complex_of(promote_types(real_of(type1), real_of(type2)))
    if type1.category != type2.category:
        return max(type1, type2, key=lambda element: element.category)
    if type1 is type2:
        return type1
    if type1.itemsize == type2.itemsize:
        return float32 if type1.is_floating_point else int16
    return max(type1, type2, key=lambda element: element.itemsize)
