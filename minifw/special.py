"""Special functions."""

from minifw.core.missing import module_getattr
from minifw.ops.unary import erf, erfc, erfcinv, erfinv

__all__ = ["erf", "erfc", "erfcinv", "erfinv"]
__getattr__ = module_getattr(__name__)
