"""Discrete Fourier transforms."""

from minifw.ops.fourier import fft, ifft, irfft, rfft

__all__ = ["fft", "ifft", "irfft", "rfft"]
