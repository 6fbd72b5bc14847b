"""Gradients on demand, ops with hand-written gradients, and checking gradients."""

from minifw._tensor import Tensor
from minifw.autograd._anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from minifw.autograd._gradcheck import GradcheckError, gradcheck, gradgradcheck
from minifw.autograd.function import Function
from minifw.core.missing import module_getattr
from minifw.ops.gradients import backward, grad

__all__ = [
    "Function",
    "GradcheckError",
    "Variable",
    "backward",
    "detect_anomaly",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "is_anomaly_enabled",
    "set_detect_anomaly",
]
__getattr__ = module_getattr(__name__)


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """What older scripts wrap their tensors in. It gives a new leaf over the same memory."""
    return data.detach().requires_grad_(requires_grad)
