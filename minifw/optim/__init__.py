"""Optimizers."""

from minifw.core.missing import module_getattr
from minifw.optim import lr_scheduler
from minifw.optim.adam import Adam, AdamW
from minifw.optim.adaptive import Adadelta, Adagrad, RMSprop
from minifw.optim.muon import Muon
from minifw.optim.optimizer import Optimizer
from minifw.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
]
__getattr__ = module_getattr(__name__)
