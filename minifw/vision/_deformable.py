"""Convolution whose taps are moved by learnt offsets."""

from __future__ import annotations

import math

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.modes import autocast_down
from minifw.nn.modules.conv import _ConvNd
from minifw.ops.checks import check_floating
from minifw.ops.convolution import check_weight
from minifw.ops.creation import arange
from minifw.ops.fused_convolution import finished
from minifw.ops.sampling import sample
from minifw.ops.windows import Axis, Sizes, as_batch, output_plane, sliding


def _tap_places(axis: Axis, length: int, like: Tensor) -> Tensor:
    """Along one axis, where each tap of each window lies before it is moved: (taps, windows)."""
    element = dtypes.widened(like.dtype)
    pixels = arange(-axis.padding, length + axis.padding, dtype=element, device=like.device)
    return pixels.unfold(0, axis.span, axis.stride)[:, :: axis.dilation].T


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps are moved, and read bilinearly with zeros outside the image.

    `offset` (N, 2 * D * kh * kw, OH, OW) has a (dy, dx) per tap, for D groups of channels. `mask`
    (N, D * kh * kw, OH, OW) scales the taps. The weight's shape decides its own groups.
    """
    op = "deform_conv2d"
    check_floating(op, offset=offset, weight=weight, mask=mask)
    x, weight = autocast_down(as_batch(op, input)), autocast_down(weight)
    count, channels, height, width = x.shape
    groups = max(channels // max(weight.shape[1], 1), 1) if weight.ndim == 4 else 1
    check_weight(op, x, weight, groups, 2)
    kernel, taps = weight.shape[2:], math.prod(weight.shape[2:])
    down, across = window = sliding(op, 2, kernel, stride, padding, dilation)
    plane = output_plane(op, (height, width), window)
    sets = offset.shape[1] // (2 * taps) if offset.ndim == 4 else 0
    if not sets or channels % sets or offset.shape != (count, 2 * sets * taps, *plane):
        raise RuntimeError(
            f"{op}: offset must be ({count}, 2 * D * {taps}, {plane[0]}, {plane[1]}) for a D that "
            f"divides the {channels} channels, but is {tuple(offset.shape)}."
        )
    if mask is not None and mask.shape != (count, sets * taps, *plane):
        raise RuntimeError(
            f"{op}: mask must be {(count, sets * taps, *plane)}, but is {tuple(mask.shape)}."
        )
    dy, dx = offset.reshape(count * sets, *kernel, 2, *plane).unbind(3)
    ys = dy + _tap_places(down, height, x)[:, None, :, None]
    xs = dx + _tap_places(across, width, x)[:, None]
    images = x.reshape(count * sets, channels // sets, height, width)
    ys, xs = (places.flatten(3).flatten(1, 2) for places in (ys, xs))  # (N * D, taps, windows)
    reads = sample(images, ys, xs, "bilinear", "constant")
    if mask is not None:
        reads = reads * mask.to(x.dtype).reshape(count * sets, 1, *reads.shape[2:])
    columns = reads.reshape(count, groups, channels // groups * taps, math.prod(plane))
    y = weight.reshape(groups, len(weight) // groups, -1) @ columns
    return finished(op, y.reshape(count, len(weight), *plane)._as_own(), bias, None, None)


class DeformConv2d(_ConvNd):
    """`deform_conv2d` as a layer, with the parameters of a `Conv2d`."""

    _rank = 2
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        settings = kernel_size, stride, padding, dilation, groups, bias
        super().__init__(in_channels, out_channels, *settings)

    def forward(  # type: ignore[override]
        self, input: Tensor, offset: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        if input.shape[1:2] != (self.in_channels,):  # a multiple would pass for more groups
            raise RuntimeError(
                f"DeformConv2d: expected (N, {self.in_channels}, H, W), not {tuple(input.shape)}."
            )
        settings = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *settings, mask)
