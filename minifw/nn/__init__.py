"""Layers, their functional forms, and initialisation."""

from minifw.core.missing import module_getattr
from minifw.nn import functional, init, modules, utils
from minifw.nn.modules import *  # noqa: F403
from minifw.nn.parameter import Parameter

__all__ = ["Parameter", "functional", "init", "modules", "utils"]
__all__ += modules.__all__
__getattr__ = module_getattr(__name__)
