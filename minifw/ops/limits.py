"""What each dtype can hold, and replacing what is not finite."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from minifw.core import dtypes
from minifw.ops.comparison import filled_where

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class finfo:
    """A floating type's `bits`, `eps`, `min`, `max`, `tiny` and `resolution`."""

    def __init__(self, type: dtypes.dtype | None = None) -> None:
        element = type or dtypes.OF_NUMBER[float]
        if not (isinstance(element, dtypes.dtype) and element.is_differentiable):
            raise TypeError(f"finfo: expected a floating point dtype, not {type}. Use iinfo.")
        real = dtypes.real_of(element)
        facts = ml_dtypes.finfo(real.numpy)  # type: ignore[no-untyped-call]
        self.dtype, self.bits, self.eps = real.name, facts.bits, float(facts.eps)
        self.min, self.max = float(facts.min), float(facts.max)
        self.tiny = self.smallest_normal = float(facts.tiny)
        self.resolution = 10.0 ** -int(facts.precision)

    def __repr__(self) -> str:
        return f"finfo({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


class iinfo:
    """An integer type's `bits`, `min` and `max`."""

    def __init__(self, type: dtypes.dtype) -> None:
        if not (isinstance(type, dtypes.dtype) and type.category == dtypes.INTEGER):
            raise TypeError(f"iinfo: expected an integer dtype, not {type}. Use finfo.")
        facts = np.iinfo(type.numpy)
        self.dtype, self.bits = type.name, facts.bits
        self.min, self.max = int(facts.min), int(facts.max)

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, the latter by default with the dtype's extremes."""
    if not input.dtype.is_differentiable:
        return input.clone()
    if input.dtype.is_complex:
        raise RuntimeError("nan_to_num: it takes no complex tensors. Use view_as_real(tensor).")
    limits = finfo(input.dtype)
    result = filled_where(input, input.isnan(), nan or 0)
    result = filled_where(result, input == math.inf, limits.max if posinf is None else posinf)
    return filled_where(result, input == -math.inf, limits.min if neginf is None else neginf)


def nan_to_num_(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    return input.copy_(nan_to_num(input, nan, posinf, neginf))
