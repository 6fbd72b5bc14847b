"""Per-sample, pooled, separable and masked convolutions, each over one ordinary convolution."""

from __future__ import annotations

from typing import TYPE_CHECKING

from minifw.ops.checks import check_floating
from minifw.ops.comparison import filled_where
from minifw.ops.convolution import convolve
from minifw.ops.fused_convolution import finished
from minifw.ops.pooling import avg_pool2d, max_pool2d
from minifw.ops.windows import Sizes, as_batch, output_plane, sliding, windows_of

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def batch_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    act: str | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """act(conv2d(x[n], weight[n]) + bias + z[n]), with filters (N, O, C / groups, kh, kw)."""
    op = "batch_conv2d"
    count, channels, *plane = as_batch(op, x).shape
    fits = weight.ndim == 5 and len(weight) == count and weight.shape[2] * groups == channels
    if not fits or weight.shape[1] % groups:
        raise RuntimeError(
            f"{op}: for x of {tuple(x.shape)} and groups={groups}, the weight must be ({count}, O, "
            f"{channels} / groups, kh, kw) with O divisible by groups, not {tuple(weight.shape)}."
        )
    if count:  # the samples become further groups of one image
        images, filters = x.reshape(1, count * channels, *plane), weight.flatten(0, 1)
    else:
        images, filters = x, weight.sum(0)
    y = convolve(op, 2, images, filters, stride, padding, dilation, groups * max(count, 1))
    return finished(op, y.reshape(*weight.shape[:2], *y.shape[2:])._as_own(), bias, z, act)


def conv_pool2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    act: str | None = None,
    pool: str = "max",
    pool_size: Sizes = 2,
    pool_stride: Sizes | None = None,
    pool_padding: Sizes = 0,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """pool(act(conv2d(x, weight, bias))), where `pool` is "max" or "avg"."""
    op = "conv_pool2d"
    if pool not in ("avg", "max"):
        raise ValueError(f"{op}: pool must be 'avg' or 'max', not {pool!r}.")
    z = convolve(op, 2, as_batch(op, x), weight, stride, padding, dilation, groups)
    pooled = max_pool2d if pool == "max" else avg_pool2d
    y: Tensor = pooled(finished(op, z, bias, None, act), pool_size, pool_stride, pool_padding)
    return y


def separable_conv2d(
    x: Tensor,
    weight_x: Tensor,
    weight_y: Tensor,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The convolution with filters w[o, c, u, v] = weight_y[o, c, u] * weight_x[o, c, v]."""
    op = "separable_conv2d"
    check_floating(op, weight_x=weight_x, weight_y=weight_y)
    if (weight_x.ndim, weight_y.ndim) != (3, 3) or weight_x.shape[:2] != weight_y.shape[:2]:
        raise RuntimeError(
            f"{op}: expected weights of (O, C / groups, kw) and (O, C / groups, kh), but got "
            f"{tuple(weight_x.shape)} and {tuple(weight_y.shape)}."
        )
    weight = weight_y.unsqueeze(3) * weight_x.unsqueeze(2)
    return convolve(op, 2, as_batch(op, x), weight, stride, padding, dilation, groups)


def masked_conv2d(
    x: Tensor,
    weight: Tensor,
    mask: Tensor,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """conv2d(x, weight), set to zero wherever `mask` (OH, OW) is."""
    op = "masked_conv2d"
    y = convolve(op, 2, as_batch(op, x), weight, stride, padding, dilation, groups)
    if mask.shape != y.shape[2:]:
        raise RuntimeError(
            f"{op}: the mask must match the output's pixels, {tuple(y.shape[2:])}, but is "
            f"{tuple(mask.shape)}. mask_propagate makes one from a mask of the input."
        )
    return filled_where(y, mask == 0, 0)


def mask_propagate(
    mask: Tensor, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1
) -> Tensor:
    """A convolution's output mask, in the type of `mask` (H, W): 1 where any tap is non-zero."""
    op = "mask_propagate"
    if mask.ndim != 2:
        raise RuntimeError(f"{op}: expected a mask of (H, W), but got {tuple(mask.shape)}.")
    window = sliding(op, 2, kernel_size, stride, padding, dilation)
    output_plane(op, mask.shape, window)
    return windows_of((mask != 0)[None, None], window)[0, 0].any((2, 3)).to(mask.dtype)
