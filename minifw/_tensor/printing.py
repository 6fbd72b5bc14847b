"""A tensor as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from minifw.core import dtypes, host

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def describe_tensor(tensor: Tensor) -> str:
    values = host.to_array(tensor).astype(dtypes.widened(tensor.dtype).numpy, copy=False)
    parts = [
        np.array2string(
            values, separator=", ", prefix="tensor(", precision=4, floatmode="maxprec_equal"
        )
    ]
    if tensor.numel() == 0 and tensor.ndim != 1:
        parts.append(f"size={tuple(tensor.shape)}")
    if tensor.device.type != "cpu":
        parts.append(f"device='{tensor.device}'")
    if tensor.dtype not in (dtypes.OF_NUMBER.values() if tensor.numel() else [dtypes.float32]):
        parts.append(f"dtype={tensor.dtype}")
    if tensor.grad_fn is not None:
        parts.append(f"grad_fn={tensor.grad_fn}")
    elif tensor.requires_grad:
        parts.append("requires_grad=True")
    return f"tensor({', '.join(parts)})"
