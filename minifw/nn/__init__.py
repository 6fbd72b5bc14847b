"""Layers, their functional forms, and initialisation."""

from minifw.nn import functional, init, utils
from minifw.nn.modules.activation import GELU, ReLU, Sigmoid, SiLU, Softmax, Tanh
from minifw.nn.modules.container import ModuleDict, ModuleList, Sequential
from minifw.nn.modules.dropout import Dropout
from minifw.nn.modules.linear import Identity, Linear
from minifw.nn.modules.loss import CrossEntropyLoss, MSELoss
from minifw.nn.modules.module import Module
from minifw.nn.modules.normalization import LayerNorm, RMSNorm
from minifw.nn.modules.sparse import Embedding
from minifw.nn.parameter import Parameter

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Identity",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
    "init",
    "utils",
]

from minifw.nn import _exports

globals().update(_exports.LAYERS)
__all__.extend(_exports.LAYERS)
vars(functional).update(_exports.FUNCTIONS)
functional.__all__.extend(_exports.FUNCTIONS)
