"""PyTorch's way to choose an attention kernel. minifw chooses by shape, whatever is asked."""

from __future__ import annotations

import contextlib
import enum

from minifw.core.missing import module_getattr

__all__ = ["SDPBackend", "sdpa_kernel"]
__getattr__ = module_getattr(__name__)

SDPBackend = enum.Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION")


def sdpa_kernel(backends: object, set_priority: bool = False) -> contextlib.nullcontext[None]:
    """A `with` block that changes nothing."""
    return contextlib.nullcontext()
