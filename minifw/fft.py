"""Discrete Fourier transforms."""

from minifw.core.missing import module_getattr
from minifw.ops.fourier import fft, ifft, irfft, rfft

__all__ = ["fft", "ifft", "irfft", "rfft"]
__getattr__ = module_getattr(__name__)
