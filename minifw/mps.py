"""An accelerator that scripts ask for before they fall back on the CPU. minifw does not use it."""

from minifw.core.missing import module_getattr

__all__ = ["is_available"]
__getattr__ = module_getattr(__name__)


def is_available() -> bool:
    return False
