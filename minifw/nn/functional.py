"""The layers as functions, and the fused ops."""

from minifw.core.missing import module_getattr
from minifw.ops.activations import fast_tanh, gelu, relu, relu_, silu
from minifw.ops.add_norms import (
    bias_dropout_add_layer_norm,
    fused_layer_norm,
    fused_rms_norm,
    linear_add_layer_norm,
    skip_layer_norm,
)
from minifw.ops.attention import scaled_dot_product_attention
from minifw.ops.batch_norm import batch_norm, batch_norm_act, batch_norm_add_act
from minifw.ops.concat import transpose_flatten_concat
from minifw.ops.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from minifw.ops.convolution_variants import (
    batch_conv2d,
    conv_pool2d,
    mask_propagate,
    masked_conv2d,
    separable_conv2d,
)
from minifw.ops.ctc import ctc_loss
from minifw.ops.dropout import bias_act_dropout, bias_dropout_add, dropout, dropout2d
from minifw.ops.embedding import embedding
from minifw.ops.embedding_norm import embedding_sum_layer_norm
from minifw.ops.fourier import fft, ifft, irfft, rfft
from minifw.ops.fused_convolution import conv2d_bias_act, conv2d_bn_stats, conv2d_inception
from minifw.ops.fusion_group import fusion_group, swiglu
from minifw.ops.gathering import one_hot
from minifw.ops.group_norm import group_norm
from minifw.ops.linear import linear
from minifw.ops.local_convolution import local_conv2d, local_share_conv2d
from minifw.ops.losses import cross_entropy, nll_loss
from minifw.ops.norms import layer_norm, rms_norm
from minifw.ops.packed_attention import (
    memory_efficient_attention,
    multihead_matmul,
    packed_self_attention,
)
from minifw.ops.padding import pad
from minifw.ops.pointwise_losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from minifw.ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from minifw.ops.rectifiers import elu, hardswish, leaky_relu, logsigmoid, softplus
from minifw.ops.recurrent import fused_gru, fused_lstm
from minifw.ops.resizing import interpolate
from minifw.ops.response_norm import local_response_norm
from minifw.ops.rnnt import rnnt_loss
from minifw.ops.rotary import rotary_embedding
from minifw.ops.sampling import affine_grid, grid_sample
from minifw.ops.saturating import relu6
from minifw.ops.softmax import log_softmax, softmax
from minifw.ops.transformer import fused_attention, fused_encoder_layer, fused_feedforward
from minifw.ops.unary import sigmoid, tanh
from minifw.ops.vector_norms import cosine_similarity, normalize
from minifw.ops.windows import fold, unfold

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "batch_conv2d",
    "batch_norm",
    "batch_norm_act",
    "batch_norm_add_act",
    "bias_act_dropout",
    "bias_dropout_add",
    "bias_dropout_add_layer_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv2d_bias_act",
    "conv2d_bn_stats",
    "conv2d_inception",
    "conv3d",
    "conv_pool2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "dropout2d",
    "elu",
    "embedding",
    "embedding_sum_layer_norm",
    "fast_tanh",
    "fft",
    "fold",
    "fused_attention",
    "fused_encoder_layer",
    "fused_feedforward",
    "fused_gru",
    "fused_layer_norm",
    "fused_lstm",
    "fused_rms_norm",
    "fusion_group",
    "gelu",
    "grid_sample",
    "group_norm",
    "hardswish",
    "ifft",
    "interpolate",
    "irfft",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_add_layer_norm",
    "local_conv2d",
    "local_response_norm",
    "local_share_conv2d",
    "log_softmax",
    "logsigmoid",
    "mask_propagate",
    "masked_conv2d",
    "max_pool1d",
    "max_pool2d",
    "memory_efficient_attention",
    "mse_loss",
    "multihead_matmul",
    "nll_loss",
    "normalize",
    "one_hot",
    "packed_self_attention",
    "pad",
    "relu",
    "relu6",
    "relu_",
    "rfft",
    "rms_norm",
    "rnnt_loss",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "separable_conv2d",
    "sigmoid",
    "silu",
    "skip_layer_norm",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "swiglu",
    "tanh",
    "transpose_flatten_concat",
    "unfold",
]
__getattr__ = module_getattr(__name__)
