"""Ops that only the compiler makes, after backward has been traced. So they have no gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core.backend import Signature
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.ops.attention import ATTENTION_BACKWARD
from minifw.ops.batch_norm import BATCH_NORM
from minifw.ops.losses import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class RowGroup(Op):
    """A `formula` with folds, over operands that broadcast to `shape`."""


class ProductMap(Op):
    """A `formula` whose first input is a @ b. It is made only where a kernel takes it."""

    def overwritable(self, count: int) -> Sequence[int]:
        return range(2, count)


class TwinProductMap(Op):
    """Likewise, and the formula's second input is a @ twin. That matrix is the last input."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = "product_map"


class RotaryAttentionBackward(Op):
    """Attention's backward, and then `rotary` on the gradients of q and k. Its tables come last."""

    def can_load(self, index: int, layout: Layout) -> bool:
        return ATTENTION_BACKWARD.can_load(index, layout)


class BatchNormWithMoments(Op):
    """`ChannelMoments` and `BatchNorm` as one. The mean and variance are its last outputs."""

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        return BATCH_NORM.kernel_settings(signature)


class CrossEntropyWithGradient(Op):
    """Both directions in one pass, for when the losses' gradient does not depend on them."""

    checks_indices = True
    outputs = ("grad_logits", "losses")
    may_overwrite = "logits"

    def __init__(self) -> None:
        super().__init__()
        self.inputs = ("grad", "logits", "target")

    def definition(self, grad: Tensor, logits: Tensor, target: Tensor, **settings: Any) -> Any:
        losses, log_total = CROSS_ENTROPY.all_outputs(logits, target, **settings)
        return CROSS_ENTROPY_BACKWARD(grad, logits, target, log_total, **settings), losses


PRODUCT_MAP, TWIN_PRODUCT_MAP = ProductMap(), TwinProductMap()
ROTARY_ATTENTION_BACKWARD = RotaryAttentionBackward()
BATCH_NORM_WITH_MOMENTS = BatchNormWithMoments()
ROW_GROUP, CROSS_ENTROPY_WITH_GRADIENT = RowGroup(), CrossEntropyWithGradient()
