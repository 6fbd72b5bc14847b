"""Matching two feature maps at nearby displacements, as optical flow does."""

from __future__ import annotations

from minifw._tensor import Tensor
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import widen
from minifw.ops.joining import cat
from minifw.ops.padding import pad
from minifw.ops.pooling import avg_pool2d
from minifw.ops.windows import as_batch


def correlation(
    a: Tensor,
    b: Tensor,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    padding: int = 0,
    multiply: bool = True,
) -> Tensor:
    """Per displacement of b, the mean of a * b, or else of |a - b|, over channels and a patch.

    Displacements go row by row in steps of `stride2`, up to `max_displacement` each way. Patches
    lie `stride1` apart, and `max_displacement` inside the zero-padded images.
    """
    op, margin = "correlation", max_displacement
    check_floating(op, a=a, b=b)
    if as_batch(op, a).shape != b.shape or a.dtype is not b.dtype:
        raise RuntimeError(
            f"{op}: a and b must match, but are {tuple(a.shape)}, {a.dtype} and "
            f"{tuple(b.shape)}, {b.dtype}."
        )
    if kernel_size % 2 == 0 or min(kernel_size, stride1, stride2) < 1 or min(margin, padding) < 0:
        raise ValueError(
            f"{op}: kernel_size must be odd, it and the strides positive, and max_displacement "
            "and padding not negative."
        )
    height, width = (n + 2 * (padding - margin) for n in a.shape[2:])
    if min(height, width) < kernel_size:
        raise RuntimeError(
            f"{op}: a patch of {kernel_size} displaced by {margin} does not fit images of "
            f"{tuple(a.shape[2:])} with padding {padding}. Use more padding."
        )
    reach = margin // stride2 * stride2
    fixed = pad(widen(a), [padding - margin] * 4).unsqueeze(2)
    moving = pad(widen(b), [padding - margin + reach] * 4)
    rows = []
    for top in range(0, 2 * reach + 1, stride2):  # a row at a time, to bound the scratch memory
        moved = moving.narrow(2, top, height).unfold(3, width, stride2).transpose(2, 3)
        rows.append((fixed * moved if multiply else (fixed - moved).abs()).mean(1))
    return avg_pool2d(cat(rows, 1), kernel_size, stride1).to(a.dtype)
