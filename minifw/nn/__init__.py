"""Layers, their functional forms, and initialisation."""

from minifw.core.missing import module_getattr
from minifw.nn import functional, init, utils
from minifw.nn.modules.activation import GELU, ReLU, ReLU6, Sigmoid, SiLU, Softmax, Tanh
from minifw.nn.modules.attention import MultiheadAttention
from minifw.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d
from minifw.nn.modules.container import ModuleDict, ModuleList, Sequential
from minifw.nn.modules.conv import Conv1d, Conv2d
from minifw.nn.modules.dropout import Dropout
from minifw.nn.modules.flatten import Flatten
from minifw.nn.modules.linear import Identity, Linear
from minifw.nn.modules.loss import CrossEntropyLoss, CTCLoss, MSELoss
from minifw.nn.modules.module import Module
from minifw.nn.modules.normalization import LayerNorm, RMSNorm
from minifw.nn.modules.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from minifw.nn.modules.rnn import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from minifw.nn.modules.sparse import Embedding
from minifw.nn.modules.transformer import Transformer, TransformerDecoder, TransformerEncoder
from minifw.nn.modules.transformer_layers import TransformerDecoderLayer, TransformerEncoderLayer
from minifw.nn.parameter import Parameter

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "CTCLoss",
    "Conv1d",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "Identity",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "Parameter",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "functional",
    "init",
    "utils",
]
__getattr__ = module_getattr(__name__)
