"""Convolutions together with the work before and after them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minifw.core.modes import autocast_down
from minifw.ops.batch_norm import apply_channels, check_channel_operands
from minifw.ops.channel_statistics import CHANNEL_SUMS
from minifw.ops.checks import check_act
from minifw.ops.convolution import convolve
from minifw.ops.joining import cat
from minifw.ops.pooling import avg_pool2d, max_pool2d
from minifw.ops.rectifiers import HARDSWISH
from minifw.ops.saturating import SATURATING
from minifw.ops.windows import Sizes, as_batch, prefers_channels_last

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def finished(op: str, z: Tensor, bias: Any, residual: Any, act: str | None) -> Tensor:
    """act(z + bias + residual), for a convolution's result."""
    check_act(op, act, [*SATURATING, "hardswish"])
    check_channel_operands(op, z, residual, bias=bias)
    if act == "hardswish":  # its slope does not follow from its output, so it is a pass of its own
        return HARDSWISH(finished(op, z, bias, residual, None))
    if bias is None and residual is None and act is None:
        return z
    return apply_channels(z, bias=bias, residual=residual, act=act)


def conv2d_bias_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    act: str | None = "relu",
    split_channels: Sequence[int] | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """act(conv2d(x, weight, bias) + residual), or with `split_channels` a tuple of its parts."""
    op = "conv2d_bias_act"
    z = convolve(op, 2, as_batch(op, x), weight, stride, padding, dilation, groups)
    if split_channels is not None and sum(split_channels) != z.shape[1]:
        raise RuntimeError(
            f"{op}: split_channels {list(split_channels)} must add up to the {z.shape[1]} "
            "output channels."
        )
    y = finished(op, z, bias, residual, act)
    if split_channels is None:
        return y
    return tuple(part._as_own() for part in y.split(split_channels, 1))


def conv2d_inception(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    pool: str = "avg",
    count_include_pad: bool = False,
    act: str | None = "relu",
) -> Tensor:
    """An Inception block's four branches, in four convolutions that they share.

    The weights are 1x1 after the pool, 1x1, 3x3 in two groups, and 3x3. The last two each take the
    last channels of the one before, and whatever is not taken joins the result.
    """
    op = "conv2d_inception"
    shapes = [tuple(weight.shape) for weight in weights]
    if [shape[2:] for shape in shapes] != [(1, 1), (1, 1), (3, 3), (3, 3)] or len(biases) != 4:
        raise RuntimeError(
            f"{op}: expected four biases, and four weights of 1x1, 1x1, 3x3 and 3x3, but got "
            f"{len(biases)} biases and weights of {shapes}."
        )
    handed_on = 2 * shapes[2][1], shapes[3][1]
    kept = shapes[1][0] - handed_on[0], shapes[2][0] - handed_on[1]
    if min(kept) < 0:
        raise RuntimeError(
            f"{op}: the last two weights read {handed_on} channels, but those before them make "
            f"only {shapes[1][0], shapes[2][0]}. The third is applied in two groups."
        )
    if pool not in ("avg", "max"):
        raise ValueError(f"{op}: pool must be 'avg' or 'max', not {pool!r}.")

    def stage(index: int, images: Tensor) -> Tensor:
        padding, groups = shapes[index][2] // 2, 2 if index == 2 else 1
        z = convolve(op, 2, images, weights[index], 1, padding, 1, groups)
        return finished(op, z, biases[index], None, act)

    x = autocast_down(as_batch(op, x))
    if pool == "max":
        pooled = max_pool2d(x, 3, 1, 1)
    else:
        pooled = avg_pool2d(x, 3, 1, 1, count_include_pad=count_include_pad)
    a, t = stage(1, x).split([kept[0], handed_on[0]], 1)
    b, s = stage(2, t).split([kept[1], handed_on[1]], 1)
    parts = stage(0, pooled), a, b, stage(3, s)
    if prefers_channels_last(x._layout):
        return cat([part.movedim(1, -1) for part in parts], -1).movedim(-1, 1)
    return cat(parts, 1)


def conv2d_bn_stats(
    x: Tensor,
    weight: Tensor,
    in_scale: Tensor | None = None,
    in_bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """y = conv2d(relu(x * in_scale + in_bias), weight), and each channel's sums of y and of y².

    With neither `in_scale` nor `in_bias`, x goes in as it is.
    """
    op = "conv2d_bn_stats"
    x = as_batch(op, x)
    if in_scale is not None or in_bias is not None:
        check_channel_operands(op, x, None, in_scale=in_scale, in_bias=in_bias)
        x = apply_channels(x, in_scale, in_bias, act="relu")
    y = convolve(op, 2, x, weight, stride, padding, dilation, groups)
    total, squares = CHANNEL_SUMS.all_outputs(y)
    return y, total, squares
