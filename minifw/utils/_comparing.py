"""Telling whether two runs gave the same tensor. Both functions wait for the device."""

from __future__ import annotations

import math

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.modes import no_grad
from minifw.ops.creation import arange
from minifw.ops.fusion_group import fusion_group


def _check_tensors(op: str, *tensors: Tensor) -> None:
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: expected a Tensor, not {type(x).__name__}.")


def checksum(x: Tensor) -> tuple[int, int]:
    """Two ints from the row-major bytes, whatever the strides and the device are.

    The first is the sum of (i + 1) * word i over the whole little-endian 32-bit words, modulo
    2 ** 32. The second is the last four bytes, or as many as there are.
    """
    _check_tensors("checksum", x)
    flat = x.detach().reshape(-1)
    if flat.stride() != (1,) or flat.storage_offset() * flat.element_size() % 4:
        flat = flat.new_empty(flat.shape).copy_(flat)
    octets = flat.view(dtypes.uint8)
    count = len(octets) // 4
    # Neither a word's sign nor an overflow changes the low 32 bits.
    words = octets[: 4 * count].view(dtypes.int32)
    total = (words * arange(1, count + 1, dtype=dtypes.int64, device=x.device)).sum()
    return int(total) % 2**32, int.from_bytes(bytes(octets[-4:].tolist()), "little")


def _differences(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.double(), b.double()
    relative = (a - b).abs() / a.abs().minimum(b.abs()).clamp_min(1)
    return relative.masked_fill(relative.isnan(), math.inf)


@no_grad()
def max_tensor_diff(a: Tensor, b: Tensor) -> float:
    """The largest |a - b| / max(min(|a|, |b|), 1), or infinity if an element is not finite."""
    _check_tensors("max_tensor_diff", a, b)
    if a.shape != b.shape:
        raise RuntimeError(
            f"max_tensor_diff: the shapes must match, not {tuple(a.shape)} and {tuple(b.shape)}."
        )
    return float(fusion_group(_differences, a, b).amax()) if a.numel() else 0.0
