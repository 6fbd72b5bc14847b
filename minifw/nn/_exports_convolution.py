"""What this family adds to `nn` and `nn.functional`."""

from minifw.nn.modules.activation import ReLU6
from minifw.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d
from minifw.nn.modules.conv import Conv1d, Conv2d
from minifw.nn.modules.flatten import Flatten
from minifw.nn.modules.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from minifw.ops.batch_norm import batch_norm, batch_norm_act, batch_norm_add_act
from minifw.ops.convolution import conv1d, conv2d
from minifw.ops.fused_convolution import conv2d_bias_act, conv2d_bn_stats, conv2d_inception
from minifw.ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from minifw.ops.saturating import relu6
from minifw.ops.windows import fold, unfold

FUNCTIONS: list[object] = [
    *(adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d),
    *(batch_norm, batch_norm_act, batch_norm_add_act, relu6, fold, unfold),
    *(conv1d, conv2d, conv2d_bias_act, conv2d_bn_stats, conv2d_inception),
]
LAYERS: list[object] = [
    *(AdaptiveAvgPool1d, AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d),
    *(BatchNorm1d, BatchNorm2d, Conv1d, Conv2d, Flatten, ReLU6),
]
