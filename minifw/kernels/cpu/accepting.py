"""What the native kernels take. Small work stays with NumPy, so it never waits for a build."""

from __future__ import annotations

from collections.abc import Sequence

from minifw.core import dtypes
from minifw.core.bad_indices import bad_index_message
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.kernels.cpu.native import is_available

SMALLEST_MAP = 1 << 15  # elements; each formula is a build of its own, and NumPy is as fast below
SMALLEST_FUSED = 1 << 12  # elements; one build serves every shape, and replaces many NumPy calls
SMALLEST_PRODUCT = 1 << 18  # multiplications; above it, NumPy's BLAS would wake threads of its own


def takes_map(tensors: Sequence[Layout]) -> bool:
    """The last of `tensors` is an output."""
    is_large = tensors[-1].numel >= SMALLEST_MAP
    declined = any(x.dtype is dtypes.float16 or x.dtype.is_complex for x in tensors)
    return is_large and not declined and is_available()


def value_type(tensors: Sequence[Layout], is_large: bool) -> dtypes.dtype | None:
    """The one float type of `tensors`, or None if no fused kernel should take them."""
    floats = {x.dtype for x in tensors if x.dtype.is_floating_point}
    suits = is_large and floats in ({dtypes.float32}, {dtypes.float64})
    return floats.pop() if suits and is_available() else None


def checked(op: str, indices: Array, size: int) -> Array:
    if (wrong := indices[(indices < 0) | (indices >= size)]).size:
        raise IndexError(bad_index_message(op, wrong[0], size))
    return indices
