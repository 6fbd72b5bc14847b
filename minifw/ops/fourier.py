"""Discrete Fourier transforms along one dimension."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.ops.comparison import where
from minifw.ops.creation import arange
from minifw.ops.padding import pad
from minifw.ops.views import size_along

if TYPE_CHECKING:
    from minifw._tensor import Tensor

ADJOINTS = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}
# The power of 1/n that scales the forward transform. The inverse gets the rest.
FORWARD_SHARES = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


class Fourier(Op):
    """The unscaled transform of contiguous rows, for signals of length `n`.

    "rfft" gives bins 0 to n // 2, since the others are their conjugates. "irfft" takes those, and
    ignores the imaginary part of a bin that is its own conjugate.
    """

    takes_complex = True

    def infer(self, x: Layout, *, kind: str, n: int) -> Layout:
        element = dtypes.real_of(x.dtype) if kind == "irfft" else dtypes.complex_of(x.dtype)
        return Layout.dense(element, (*x.shape[:-1], n // 2 + 1 if kind == "rfft" else n))

    def reference(self, x: Array, *, kind: str, n: int) -> Any:
        return getattr(np.fft, kind)(x, n, norm="forward" if kind[0] == "i" else "backward")

    def grad_x(self, grad: Tensor, layouts: Sequence[Layout], kind: str, n: int) -> Tensor:
        """irfft counts a bin twice if it stands for its conjugate too, and rfft does not."""
        if kind == "rfft":
            grad = _with_paired_bins_scaled(grad, n, 0.5)
        result = FOURIER(grad.contiguous(), kind=ADJOINTS[kind], n=n)
        return _with_paired_bins_scaled(result, n, 2) if kind == "irfft" else result


FOURIER = Fourier()


def _with_paired_bins_scaled(bins: Tensor, n: int, factor: float) -> Tensor:
    places = arange(bins.shape[-1], device=bins.device)
    return bins * where((places == 0) | (2 * places == n), 1.0, float(factor))


def _transform(kind: str, input: Tensor, n: int | None, dim: int, norm: str | None) -> Tensor:
    dim, size = size_along(kind, input, dim)
    if norm not in FORWARD_SHARES:
        raise RuntimeError(f"{kind}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}.")
    if kind == "rfft" and input.dtype.is_complex:
        raise RuntimeError(f"rfft: expected a real tensor, not {input.dtype}. Use fft.")
    length = (2 * (size - 1) if kind == "irfft" else size) if n is None else operator.index(n)
    if length < 1:
        raise RuntimeError(
            f"{kind}: a signal needs at least 1 point, but would have {length} along dimension "
            f"{dim} of {tuple(input.shape)}. Pass a positive n."
        )
    element = dtypes.complex_of(input.dtype)
    element = dtypes.real_of(element) if kind == "rfft" else element
    needed = length // 2 + 1 if kind == "irfft" else length
    rows = input.movedim(dim, -1)[..., :needed]
    if rows.dtype is not element:
        rows = rows._copied_as(Layout.dense(element, rows.shape))
    rows = pad(rows, (0, needed - size)) if needed > size else rows.contiguous()
    result = FOURIER(rows, kind=kind, n=length)
    share = 1 - FORWARD_SHARES[norm] if kind[0] == "i" else FORWARD_SHARES[norm]
    result = result * length**-share if share else result
    return result if dim == input.ndim - 1 else result.movedim(-1, dim)._as_own()


def fft(
    input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = "backward"
) -> Tensor:
    """The spectrum of the input, cropped or padded with zeros to `n` points.

    `norm` names the direction that is divided by n. With "ortho", each is divided by its root.
    """
    return _transform("fft", input, n, dim, norm)


def ifft(
    input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = "backward"
) -> Tensor:
    """The inverse of `fft`."""
    return _transform("ifft", input, n, dim, norm)


def rfft(
    input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = "backward"
) -> Tensor:
    """The first n // 2 + 1 bins of a real signal's `fft`."""
    return _transform("rfft", input, n, dim, norm)


def irfft(
    input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = "backward"
) -> Tensor:
    """The inverse of `rfft`. `n` defaults to 2 * (bins - 1), so an odd length must be given."""
    return _transform("irfft", input, n, dim, norm)
