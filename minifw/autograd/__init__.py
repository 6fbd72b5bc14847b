"""Gradients on demand, ops with hand-written gradients, and checking gradients."""

from minifw.autograd._gradcheck import GradcheckError, gradcheck, gradgradcheck
from minifw.autograd.function import Function
from minifw.core.missing import module_getattr
from minifw.ops.gradients import backward, grad

__all__ = ["Function", "GradcheckError", "backward", "grad", "gradcheck", "gradgradcheck"]
__getattr__ = module_getattr(__name__)
