"""The accelerator that a script should use, whatever its kind. For minifw that is a CUDA GPU."""

from __future__ import annotations

from minifw.core.device import device
from minifw.core.missing import module_getattr
from minifw.cuda import device_count, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]
__getattr__ = module_getattr(__name__)


def current_accelerator(check_available: bool = False) -> device | None:
    """`device("cuda")` if there is a usable GPU, and else None."""
    return device("cuda") if is_available() else None
