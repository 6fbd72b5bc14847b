"""Adding to minifw: an op with a kernel of your own, or a device."""

from minifw.core.backend import Backend, Plan, Signature
from minifw.core.layout import Layout
from minifw.core.missing import module_getattr
from minifw.core.storage import host_array
from minifw.ops.custom import Kernel

__all__ = ["Backend", "Kernel", "Layout", "Plan", "Signature", "host_array"]
__getattr__ = module_getattr(__name__)
