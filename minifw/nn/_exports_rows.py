"""What this family adds to `nn` and `nn.functional`."""

from minifw.ops.add_norms import (
    fused_layer_norm,
    fused_rms_norm,
    linear_add_layer_norm,
    skip_layer_norm,
)
from minifw.ops.embedding_norm import embedding_sum_layer_norm
from minifw.ops.fusion_group import fusion_group, swiglu

FUNCTIONS: list[object] = [
    embedding_sum_layer_norm,
    fused_layer_norm,
    fused_rms_norm,
    fusion_group,
    linear_add_layer_norm,
    skip_layer_norm,
    swiglu,
]
LAYERS: list[object] = []
