"""Complex tensors made of real ones. Their views are in `views`, and `conj` and `angle` in `unary`.

The gradient of a real loss at z = x + iy is dL/dx + i dL/dy, as in PyTorch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.ops.elementwise import Elementwise, to_complex

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _joined(re: Array, im: Array) -> Array:
    """re + 1j * im would turn an infinite part's partner into NaN."""
    result = np.empty(np.broadcast_shapes(re.shape, im.shape), np.result_type(re, np.complex64))
    result.real, result.imag = re, im
    return result


COMPLEX = Elementwise(
    "complex",
    _joined,
    "make_complex(re, im)",
    to_complex,
    "re im",
    re=lambda grad: grad.real,
    im=lambda grad: grad.imag,
)
POLAR = Elementwise(
    "polar",
    lambda radius, angle: _joined(radius * np.cos(angle), radius * np.sin(angle)),
    "make_complex(radius * cos(angle), radius * sin(angle))",
    to_complex,
    "radius angle",
    radius=lambda grad, angle: grad.real * angle.cos() + grad.imag * angle.sin(),
    angle=lambda grad, out: (grad * out.conj()).imag,
)


def _check_parts(op: str, first: Tensor, second: Tensor) -> None:
    if first.dtype is not second.dtype or first.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(
            f"{op}: expected two float32 or two float64 tensors, but got {first.dtype} and "
            f"{second.dtype}. Cast with .float()."
        )


def complex(real: Tensor, imag: Tensor) -> Tensor:
    _check_parts("complex", real, imag)
    return COMPLEX(real, imag)


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """abs * exp(i * angle)."""
    _check_parts("polar", abs, angle)
    return POLAR(abs, angle)


def is_complex(input: Tensor) -> bool:
    return input.dtype.is_complex
