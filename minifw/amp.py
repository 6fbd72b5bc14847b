"""Mixed precision."""

from minifw.core.missing import module_getattr
from minifw.core.modes import autocast

__all__ = ["autocast"]
__getattr__ = module_getattr(__name__)
