"""What this family adds to `nn` and `nn.functional`."""

from minifw.nn.modules.attention import MultiheadAttention
from minifw.nn.modules.transformer import Transformer, TransformerDecoder, TransformerEncoder
from minifw.nn.modules.transformer_layers import TransformerDecoderLayer, TransformerEncoderLayer
from minifw.ops.packed_attention import (
    memory_efficient_attention,
    multihead_matmul,
    packed_self_attention,
)
from minifw.ops.transformer import fused_attention, fused_encoder_layer, fused_feedforward

FUNCTIONS: list[object] = [
    fused_attention,
    fused_encoder_layer,
    fused_feedforward,
    memory_efficient_attention,
    multihead_matmul,
    packed_self_attention,
]
LAYERS: list[object] = [
    MultiheadAttention,
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
]
