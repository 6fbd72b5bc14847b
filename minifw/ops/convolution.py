"""Convolution, and its two gradients.

The three ops are linear in each input, and each one's gradients are the other two. So derivatives
of any order run the same kernels. The definitions unfold the windows and multiply matrices.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw.core.layout import Layout, Shape
from minifw.core.modes import autocast_down
from minifw.core.op import Op
from minifw.ops.batch_norm import apply_channels, check_channel_operands
from minifw.ops.elementwise import widen
from minifw.ops.matmul import product
from minifw.ops.padding import extended
from minifw.ops.windows import (
    Sizes,
    Window,
    are_tiles,
    as_images,
    image_layout,
    like_input,
    output_plane,
    per_dimension,
    prefers_channels_last,
    sliding,
    stored_as,
    summed_windows,
    windows_of,
)

if TYPE_CHECKING:
    from minifw._tensor import Tensor


TAP_NAMES = {1: "k", 2: "kh, kw", 3: "kd, kh, kw"}


class Geometry(NamedTuple):
    """One convolution, as all three ops see it."""

    x: Shape
    weight: Shape
    out: Shape
    window: Window
    groups: int
    channels_last: bool  # the order of all three tensors

    @property
    def has_tiles(self) -> bool:
        return are_tiles(self.window, self.x[2:])


def _matrices(x: Tensor, geometry: Geometry) -> Tensor:
    """(N, C, OH, OW, ...) as a matrix per group: a row per pixel, with the channels innermost."""
    groups, end = geometry.groups, len(geometry.out)
    grouped = x.unflatten(1, (groups, x.shape[1] // groups)).movedim(2, -1).transpose(0, 1)
    return grouped.reshape(groups, math.prod(grouped.shape[1:end]), math.prod(grouped.shape[end:]))


def _images(matrices: Tensor, pixels: Shape, taps: Shape, channels: int) -> Tensor:
    """Undo `_matrices`. `pixels` is (N, OH, OW)."""
    groups = len(matrices)
    grouped = matrices.view(groups, *pixels, *taps, channels // groups)
    return grouped.transpose(0, 1).movedim(-1, 2).flatten(1, 2)


def _filters(weight: Tensor, groups: int) -> Tensor:
    """A matrix per group, with a row per output channel."""
    rows = widen(weight).movedim(1, -1)
    return rows.reshape(groups, len(rows) // groups, math.prod(rows.shape[1:]))


def _pixels(geometry: Geometry) -> Shape:
    return geometry.out[0], *geometry.out[2:]


class _Convolution(Op):
    def on(self, first: Tensor, second: Tensor, geometry: Geometry) -> Tensor:
        """Apply the op, after packing both operands in the geometry's order."""
        operands = (stored_as(x, geometry.channels_last) for x in (first, second))
        return self(*operands, geometry=geometry)


class Convolution(_Convolution):
    def infer(self, x: Layout, weight: Layout, *, geometry: Geometry) -> Layout:
        return image_layout(x.dtype, geometry.out, geometry.channels_last)

    def definition(self, x: Tensor, weight: Tensor, *, geometry: Geometry) -> Tensor:
        columns = _matrices(windows_of(widen(x), geometry.window), geometry)
        result = product(columns, _filters(weight, geometry.groups).mT)
        return _images(result, _pixels(geometry), (), len(weight))

    def grad_x(self, grad: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return INPUT_GRADIENT.on(grad, weight, geometry)

    def grad_weight(self, grad: Tensor, x: Tensor, geometry: Geometry) -> Tensor:
        return WEIGHT_GRADIENT.on(x, grad, geometry)


class ConvolutionInputGradient(_Convolution):
    def infer(self, upstream: Layout, weight: Layout, *, geometry: Geometry) -> Layout:
        return image_layout(upstream.dtype, geometry.x, geometry.channels_last)

    def definition(self, upstream: Tensor, weight: Tensor, *, geometry: Geometry) -> Tensor:
        columns = product(_matrices(widen(upstream), geometry), _filters(weight, geometry.groups))
        windows = _images(columns, _pixels(geometry), weight.shape[2:], geometry.x[1])
        return summed_windows(windows, geometry.window, geometry.x[2:])

    def grad_upstream(self, grad: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return CONVOLUTION.on(grad, weight, geometry)

    def grad_weight(self, grad: Tensor, upstream: Tensor, geometry: Geometry) -> Tensor:
        return WEIGHT_GRADIENT.on(grad, upstream, geometry)


class ConvolutionWeightGradient(_Convolution):
    def infer(self, x: Layout, upstream: Layout, *, geometry: Geometry) -> Layout:
        return image_layout(x.dtype, geometry.weight, geometry.channels_last)

    def definition(self, x: Tensor, upstream: Tensor, *, geometry: Geometry) -> Tensor:
        columns = _matrices(windows_of(widen(x), geometry.window), geometry)
        filters = product(_matrices(widen(upstream), geometry).mT, columns)
        outputs, inputs, *taps = geometry.weight
        return filters.view(outputs, *taps, inputs).movedim(-1, 1)

    def grad_x(self, grad: Tensor, upstream: Tensor, geometry: Geometry) -> Tensor:
        return INPUT_GRADIENT.on(upstream, grad, geometry)

    def grad_upstream(self, grad: Tensor, x: Tensor, geometry: Geometry) -> Tensor:
        return CONVOLUTION.on(x, grad, geometry)


CONVOLUTION = Convolution()

INPUT_GRADIENT, WEIGHT_GRADIENT = ConvolutionInputGradient(), ConvolutionWeightGradient()


def check_weight(op: str, x: Tensor, weight: Tensor, groups: int, rank: int) -> None:
    if weight.ndim != rank + 2 or 0 in weight.shape:
        raise RuntimeError(
            f"{op}: the weight must be (out_channels, in_channels / groups, "
            f"{TAP_NAMES[rank]}) and not empty, but is {tuple(weight.shape)}."
        )
    if groups < 1 or len(weight) % groups:
        raise RuntimeError(
            f"{op}: groups={groups} must be positive and divide the {len(weight)} output channels."
        )
    if x.shape[1] != weight.shape[1] * groups:
        raise RuntimeError(
            f"{op}: the input has {x.shape[1]} channels, but weight {tuple(weight.shape)} with "
            f"groups={groups} expects {weight.shape[1] * groups}. Channels come before the "
            "pixels; if yours come last, move them with .movedim(-1, 1)."
        )
    if x.dtype is not weight.dtype:
        raise RuntimeError(
            f"{op}: the input and the weight must have the same dtype, but got {x.dtype} and "
            f"{weight.dtype}. Cast with .to(dtype)."
        )


def check_padding_name(op: str, padding: str, strides: Sequence[int], error: Any) -> None:
    if padding not in ("same", "valid"):
        raise error(f"{op}: padding must be 'same', 'valid' or numbers, not {padding!r}.")
    if padding == "same" and max(strides) > 1:
        raise error(f"{op}: padding='same' needs a stride of 1. Give the padding as numbers.")


def _lengthened(x: Tensor, extras: Sequence[int]) -> Tensor:
    return extended(x, [(0, extra) for extra in extras], "constant") if any(extras) else x


def convolve(
    op: str,
    rank: int,
    images: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """The convolution of (N, C, [D,] H, W), with no bias. It is channels last if an operand is."""
    x, weight = autocast_down(images), autocast_down(weight)
    check_weight(op, x, weight, groups, rank)
    numbers = 0 if isinstance(padding, str) else padding
    window = sliding(op, rank, weight.shape[2:], stride, numbers, dilation)
    weight = weight.unsqueeze(2) if rank == 1 else weight
    channels_last = rank > 1 and any(prefers_channels_last(t._layout) for t in (x, weight))
    if isinstance(padding, str):
        check_padding_name(op, padding, [axis.stride for axis in window], RuntimeError)
    if padding == "same":
        window = tuple(axis._replace(padding=(axis.span - 1) // 2) for axis in window)
        x = _lengthened(x, [1 - axis.span % 2 for axis in window])  # an even span needs one more
    out = len(x), len(weight), *output_plane(op, x.shape[2:], window)
    geometry = Geometry(tuple(x.shape), tuple(weight.shape), out, window, groups, channels_last)
    return CONVOLUTION.on(x, weight, geometry)


def _convolve_transposed(
    op: str,
    rank: int,
    images: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    """The input's gradient in the convolution whose result has the shape of `images`."""
    x, weight = autocast_down(images), autocast_down(weight)
    channels = x.shape[1]
    is_filters = weight.ndim == rank + 2 and weight.numel() and len(weight) == channels
    if not is_filters or weight.dtype is not x.dtype or groups < 1 or channels % groups:
        raise RuntimeError(
            f"{op}: the input has {channels} channels of {x.dtype}, so groups={groups} must divide "
            f"that, and the weight be ({channels}, out_channels / groups, "
            f"{TAP_NAMES[rank]}) of that dtype, not {tuple(weight.shape)}, "
            f"{weight.dtype}."
        )
    window = sliding(op, rank, weight.shape[2:], stride, padding, dilation)
    extras = (0,) * (2 - rank) + per_dimension(op, "output_padding", output_padding, rank, least=0)
    axes = list(zip(window, x.shape[2:], extras, strict=True))
    plane = [axis.covered(places) + extra for axis, places, extra in axes]
    if min(plane) < 1 or any(extra >= max(axis.stride, axis.dilation) for axis, _, extra in axes):
        raise RuntimeError(
            f"{op}: output_padding must be smaller than the stride or the dilation, and the "
            f"result not empty, but they are {output_padding} and {tuple(plane[-rank:])}."
        )
    # With dilation, the extra rows can hold further windows. Those add nothing.
    x = _lengthened(x, [extra // axis.stride for axis, _, extra in axes])
    weight = weight.unsqueeze(2) if rank == 1 else weight
    channels_last = rank > 1 and any(prefers_channels_last(t._layout) for t in (x, weight))
    out = len(x), weight.shape[1] * groups, *plane
    geometry = Geometry(out, tuple(weight.shape), tuple(x.shape), window, groups, channels_last)
    return INPUT_GRADIENT.on(x, weight, geometry)


def _biased(op: str, rank: int, input: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    unbiased = _convolve_transposed if op.startswith("conv_transpose") else convolve
    result = unbiased(op, rank, as_images(op, input, rank), weight, *settings)
    if bias is not None:
        check_channel_operands(op, result, None, bias=bias)
        result = apply_channels(result, bias=bias)
    return like_input(result, input, rank)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters (O, C / groups, k) along (N, C, L)."""
    return _biased("conv1d", 1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters (O, C / groups, kh, kw) over (N, C, H, W)."""
    return _biased("conv2d", 2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters (O, C / groups, kd, kh, kw) over (N, C, D, H, W)."""
    return _biased("conv3d", 3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Each element of (N, C, L) adds its multiple of filters (C, O / groups, k) to the result."""
    settings = stride, padding, output_padding, groups, dilation
    return _biased("conv_transpose1d", 1, input, weight, bias, *settings)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Each pixel of (N, C, H, W) adds its multiple of filters (C, O / groups, kh, kw)."""
    settings = stride, padding, output_padding, groups, dilation
    return _biased("conv_transpose2d", 2, input, weight, bias, *settings)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Each voxel of (N, C, D, H, W) adds its multiple of filters (C, O / groups, kd, kh, kw)."""
    settings = stride, padding, output_padding, groups, dilation
    return _biased("conv_transpose3d", 3, input, weight, bias, *settings)
