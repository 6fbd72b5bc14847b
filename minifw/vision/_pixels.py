"""Images may be uint8. The work is done in floats."""

from __future__ import annotations

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.ops.checks import check_floating
from minifw.ops.sampling import check_images


def as_floats(op: str, x: Tensor) -> Tensor:
    floats = x.float() if getattr(x, "dtype", None) is dtypes.uint8 else x
    check_floating(op, x=floats)
    check_images(op, floats)
    return floats


def stored_like(result: Tensor, x: Tensor) -> Tensor:
    """In x's type: for uint8, rounded and saturated."""
    return (result.round().clamp(0, 255) if x.dtype is dtypes.uint8 else result).to(x.dtype)
