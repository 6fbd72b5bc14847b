"""Switches that choose how ops run."""

from minifw.core.missing import module_getattr
from minifw.core.state import strided

__all__ = ["strided"]
__getattr__ = module_getattr(__name__)
