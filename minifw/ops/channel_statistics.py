"""Statistics of each channel of (N, C, ...), and the running average that tracks them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.tape import Gradients
from minifw.ops.elementwise import Elementwise, floating, widen

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def per_channel(vector: Tensor, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along dimension 1 of `ndim`."""
    return vector.view(len(vector), *[1] * (ndim - 2))


def moments_of(x: Tensor) -> tuple[Tensor, Tensor]:
    # Measured from one of its own values, a constant channel has exactly that mean.
    origin = widen(x[(0, slice(None)) + (0,) * (x.ndim - 2)]).detach()
    shifted = widen(x) - per_channel(origin, x.ndim)
    mean = shifted.mean(other_dims(x))
    return origin + mean, (shifted - per_channel(mean, x.ndim)).square().mean(other_dims(x))


class ChannelMoments(Op):
    """Each channel's mean and biased variance."""

    outputs = ("mean", "variance")

    def infer(self, x: Layout) -> Any:
        return [Layout.dense(dtypes.widened(x.dtype), x.shape[1:2])] * 2

    def definition(self, x: Tensor) -> Any:
        return moments_of(x)


SUMS_BACKWARD = Elementwise(
    "channel_sums_backward",
    None,
    "grad_sum + 2 * x * grad_squares",
    floating,
    "x grad_sum grad_squares",
    definition=lambda x, grad_sum, grad_squares: grad_sum + 2 * widen(x) * grad_squares,
)


class ChannelSums(ChannelMoments):
    """Each channel's sum and sum of squares."""

    outputs = ("sum", "squares")

    def definition(self, x: Tensor) -> Any:
        return widen(x).sum(other_dims(x)), widen(x).square().sum(other_dims(x))

    def grad_x(self, grads: Gradients, x: Tensor) -> Tensor:
        return SUMS_BACKWARD(x, *(0.0 if g is None else per_channel(g, x.ndim) for g in grads))


CHANNEL_MOMENTS, CHANNEL_SUMS = ChannelMoments(), ChannelSums()
TRACK = Elementwise(
    "track",
    lambda x, batch, correction, momentum: x + momentum * (batch * correction - x),
    "x + momentum * (batch * correction - x)",
    floating,
    "x batch correction momentum",
)
