"""Optimizers."""

from minifw.core.missing import module_getattr
from minifw.optim.adam import Adam, AdamW
from minifw.optim.optimizer import Optimizer
from minifw.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
__getattr__ = module_getattr(__name__)
