"""Linear filters that treat each channel alone."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import numpy as np

from minifw._tensor import Tensor
from minifw.core.state import Mode
from minifw.ops.checks import as_number, check_floating
from minifw.ops.convolution import convolve
from minifw.ops.creation import tensor
from minifw.ops.elementwise import widen
from minifw.ops.padding import check_border, extended
from minifw.ops.windows import Sizes, as_batch, per_dimension
from minifw.vision._pixels import as_floats, stored_like

# What OpenCV takes for a short Gaussian without a sigma.
SHORT_GAUSSIANS = {
    3: [1, 2, 1],
    5: [1, 4, 6, 4, 1],
    7: [2, 7, 14, 18, 14, 7, 2],
    9: [4, 13, 30, 51, 60, 51, 30, 13, 4],
}


def _filtered(op: str, x: Tensor, kernel_x: Tensor, kernel_y: Tensor, border: str) -> Tensor:
    check_border(op, border)
    margins = [(len(kernel) // 2, (len(kernel) - 1) // 2) for kernel in (kernel_y, kernel_x)]
    result, channels = extended(as_batch(op, x), margins, border), x.shape[1]
    with Mode(autocast={}):
        for kernel in (kernel_x[None], kernel_y[:, None]):
            weight = kernel.to(x.dtype).expand(channels, 1, -1, -1)
            result = convolve(op, 2, result, weight, 1, 0, 1, channels)
    return result


def separable_filter(
    x: Tensor, kernel_x: Tensor, kernel_y: Tensor, border: str = "replicate"
) -> Tensor:
    """Correlate rows with `kernel_x` and columns with `kernel_y`. Tap k // 2 is on the pixel."""
    op = "separable_filter"
    check_floating(op, kernel_x=kernel_x, kernel_y=kernel_y)
    if any(kernel.ndim != 1 or not len(kernel) for kernel in (kernel_x, kernel_y)):
        raise RuntimeError(
            f"{op}: the kernels must be vectors and not empty, but are {tuple(kernel_x.shape)} "
            f"and {tuple(kernel_y.shape)}."
        )
    return stored_like(_filtered(op, widen(as_floats(op, x)), kernel_x, kernel_y, border), x)


def _gaussian(size: int, sigma: float, like: Tensor) -> Tensor:
    spread = sigma if sigma > 0 else 0.3 * ((size - 1) / 2 - 1) + 0.8
    taps = np.exp(-0.5 * ((np.arange(size) - size // 2) / spread) ** 2)
    taps = taps if sigma > 0 else np.array(SHORT_GAUSSIANS.get(size, taps))
    return tensor((taps / taps.sum()).tolist(), dtype=like.dtype, device=like.device)


def gaussian_blur(
    x: Tensor, kernel_size: Sizes, sigma: float | Sequence[float] = 0, border: str = "reflect_101"
) -> Tensor:
    """Blur with odd-sized Gaussians. A pair is (x, y), and a sigma of 0 follows from the size."""
    op = "gaussian_blur"
    sizes = per_dimension(op, "kernel_size", kernel_size, 2, least=1)
    given = sigma if isinstance(sigma, Sequence) else [sigma] * 2
    sigmas = [as_number(op, "sigma", each) for each in given]
    if any(size % 2 == 0 for size in sizes) or len(sigmas) != 2 or not np.isfinite(sigmas).all():
        raise ValueError(
            f"{op}: kernel_size must be odd, and sigma a finite number or two, but they are "
            f"{kernel_size} and {sigma}."
        )
    images = widen(as_floats(op, x))
    across, down = (_gaussian(*pair, images) for pair in zip(sizes, sigmas, strict=True))
    return stored_like(_filtered(op, images, across, down, border), x)


def dct_channel_select(
    x: Tensor, select: Sequence[Sequence[int]] | None = None, block: int = 8
) -> Tensor:
    """The orthonormal DCT-II of each block, with its coefficients as channels.

    Coefficient (u, v), u vertical, has the number u * block + v. `select` lists those to keep, for
    each input channel. The result is floating point, (N, kept, H / block, W / block).
    """
    op = "dct_channel_select"
    images = as_floats(op, x)
    count, channels, height, width = images.shape
    if block < 1 or height % block or width % block:
        raise RuntimeError(f"{op}: block={block} must divide the images' {height} x {width}.")
    steps, area, wide = np.arange(block), block * block, widen(images)
    cosines = np.cos(np.pi * np.outer(steps, steps + 0.5) / block)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    basis = tensor(cosines.tolist(), dtype=wide.dtype, device=x.device)
    plane = height // block, width // block
    with Mode(autocast={}):
        rows = wide.reshape(count, channels, plane[0], block, plane[1], block) @ basis.T
        blocks = rows.movedim(3, -1).contiguous() @ basis.T  # (N, C, rows, columns, v, u)
    result = blocks.permute(0, 1, 5, 4, 2, 3).contiguous().view(count, channels * area, *plane)
    if select is None:
        return result._as_own().to(images.dtype)
    are_numbers = all(isinstance(n, numbers.Integral) and 0 <= n < area for s in select for n in s)
    if len(select) != channels or not are_numbers:
        raise ValueError(
            f"{op}: select must have a list of numbers from 0 to {area - 1} for each of the "
            f"{channels} channels, but is {select}."
        )
    kept = [channel * area + int(n) for channel, own in enumerate(select) for n in own]
    return result.index_select(1, tensor(kept, device=x.device).long()).to(images.dtype)
