"""The layers as functions, and the fused ops."""

from minifw.ops.activations import gelu, relu, silu
from minifw.ops.attention import scaled_dot_product_attention
from minifw.ops.dropout import bias_act_dropout, bias_dropout_add, dropout
from minifw.ops.embedding import embedding
from minifw.ops.gathering import one_hot
from minifw.ops.joining import pad
from minifw.ops.losses import cross_entropy, mse_loss, nll_loss
from minifw.ops.matmul import linear
from minifw.ops.norms import bias_dropout_add_layer_norm, layer_norm, rms_norm
from minifw.ops.rotary import rotary_embedding
from minifw.ops.softmax import log_softmax, softmax
from minifw.ops.unary import sigmoid, tanh

__all__ = [
    "bias_act_dropout",
    "bias_dropout_add",
    "bias_dropout_add_layer_norm",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "pad",
    "relu",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]
