"""Which function plans the kernel of each op."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda import (
    alignment,
    attention,
    batch_norm,
    cudnn_convolution,
    elementwise,
    embedding,
    epilogue,
    fourier,
    generating,
    indexed,
    matmul,
    multi_tensor,
    norm,
    pieces,
    pooling,
    product_map,
    recurrent,
    reduce,
    rotary,
    row_group,
    softmax,
    user,
)

PLANNERS: Mapping[str, Callable[[Any, Signature], Plan | None]] = {
    "map": elementwise.plan_map,
    "row_group": row_group.plan_row_group,
    "reduce": reduce.plan_reduce,
    "gather": indexed.plan_gather,
    "scatter_into": indexed.plan_scatter,
    "matmul": matmul.plan_matmul,
    "product_map": product_map.plan_product_map,
    "epilogue": epilogue.plan_forward,
    "epilogue_backward": epilogue.plan_backward,
    "rotary": rotary.plan_rotary,
    "softmax": softmax.plan_forward,
    "softmax_backward": softmax.plan_backward,
    "cross_entropy": softmax.plan_cross_entropy,
    "cross_entropy_backward": softmax.plan_cross_entropy_backward,
    "cross_entropy_with_gradient": softmax.plan_cross_entropy_with_gradient,
    "embedding": embedding.plan_forward,
    "embedding_backward": embedding.plan_backward,
    "sum_of_squares": multi_tensor.plan_sum_of_squares,
    "scale_all": multi_tensor.plan_scale_all,
    "copy_all": multi_tensor.plan_copy_all,
    "bad_index_flag": multi_tensor.plan_bad_index_flag,
    "adam_step": multi_tensor.plan_adam_step,
    "user": user.plan_user,
    **alignment.PLANNERS,
    **attention.PLANNERS,
    **batch_norm.PLANNERS,
    **cudnn_convolution.PLANNERS,
    **fourier.PLANNERS,
    **generating.PLANNERS,
    **norm.PLANNERS,
    **pieces.PLANNERS,
    **pooling.PLANNERS,
    **recurrent.PLANNERS,
}
