"""Windows that slide over images: what convolution and pooling share, and `unfold` and `fold`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from minifw.core import dtypes
from minifw.core.layout import Layout, Shape, as_ints, channels_last_order
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import widen

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]  # one number for all spatial dimensions, or one for each


class Axis(NamedTuple):
    """How a window moves along one dimension. Its elements are called taps."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, length: int, ceil_mode: bool = False) -> int:
        """How many windows fit. In `ceil_mode` one more may overhang, if it starts on the image."""
        count, left_over = divmod(length + 2 * self.padding - self.span, self.stride)
        overhangs = ceil_mode and left_over and (count + 1) * self.stride < length + self.padding
        return count + 1 + bool(overhangs)

    def covered(self, places: int) -> int:
        """The shortest length on which so many windows fit."""
        return (places - 1) * self.stride + self.span - 2 * self.padding


Window: TypeAlias = tuple[Axis, ...]  # down and across; for volumes, depth comes first


def per_dimension(op: str, name: str, value: Any, rank: int, least: int) -> Shape:
    values = list(value) if isinstance(value, Sequence) else [value]
    if not all(isinstance(each, numbers.Integral) for each in values):
        raise TypeError(f"{op}: {name} must be an int or {rank} of them, not {value!r}.")
    if len(values) not in (1, rank) or min(values) < least:
        raise RuntimeError(
            f"{op}: {name} must be one or {rank} ints of at least {least}, not {value!r}."
        )
    return as_ints(values * (rank // len(values)))


def sliding(
    op: str, rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Window:
    """A window from users' arguments. One of rank 1 slides over an image that is one row high."""
    given = {"kernel_size": size, "stride": stride, "padding": padding, "dilation": dilation}
    columns = [
        per_dimension(op, name, x, rank, int(name != "padding")) for name, x in given.items()
    ]
    return (Axis(),) * (2 - rank) + tuple(map(Axis, *columns))


def output_plane(op: str, plane: Shape, window: Window, ceil_mode: bool = False) -> Shape:
    places = tuple(axis.places(n, ceil_mode) for axis, n in zip(window, plane, strict=True))
    if min(places) < 1:
        raise RuntimeError(
            f"{op}: a window that spans {tuple(x.span for x in window)} does not fit an image of "
            f"{tuple(plane)} with padding {tuple(x.padding for x in window)}. "
            "Use a smaller kernel, or more padding."
        )
    return places


def as_images(op: str, input: Tensor, rank: int) -> Tensor:
    """The input as (N, C, [D,] H, W), whether or not it has a batch and a height."""
    if input.ndim not in (rank + 1, rank + 2):
        plane = ("L", "H, W", "D, H, W")[rank - 1]
        raise RuntimeError(
            f"{op}: expected an input of (N, C, {plane}) or (C, {plane}), "
            f"but got {tuple(input.shape)}."
        )
    check_floating(op, input=input)
    if 0 in input.shape[-rank - 1 :]:
        raise RuntimeError(f"{op}: only the batch may be empty, but got {tuple(input.shape)}.")
    batch = input if input.ndim == rank + 2 else input.unsqueeze(0)
    return batch.contiguous().unsqueeze(2) if rank == 1 else batch


def as_batch(op: str, x: Tensor) -> Tensor:
    """For ops that take no lone image."""
    if x.ndim != 4:
        raise RuntimeError(f"{op}: expected x of (N, C, H, W), but got {tuple(x.shape)}.")
    return as_images(op, x, 2)


def like_input(images: Tensor, input: Tensor, rank: int) -> Tensor:
    """Undo `as_images`, for a new result."""
    batch = images.squeeze(2) if rank == 1 else images
    return (batch if batch.ndim == input.ndim else batch.squeeze(0))._as_own()


def prefers_channels_last(x: Layout) -> bool:
    """Whether a pixel's channels lie closer together than neighbouring pixels do."""
    steps = [step for step, size in zip(x.strides[2:], x.shape[2:], strict=True) if size > 1]
    return x.shape[1] > 1 and 0 < x.strides[1] < min(steps, default=0)


def image_layout(element: dtypes.dtype, shape: Sequence[int], channels_last: bool) -> Layout:
    return Layout.dense(element, shape, channels_last_order(len(shape)) if channels_last else None)


def stored_as(x: Tensor, channels_last: bool) -> Tensor:
    """`x` packed in one of the two orders that kernels read."""
    if x._layout.is_channels_last if channels_last else x._layout.is_contiguous:
        return x
    return x._copied_as(image_layout(x.dtype, x.shape, channels_last))


def _canvas(like: Tensor, shape: Shape) -> Tensor:
    """Zeros in the order that makes runs of channels contiguous."""
    return like.new_zeros(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def windows_of(x: Tensor, window: Window) -> Tensor:
    """(N, C, H, W) as a view (N, C, OH, OW, kh, kw) of its zero-padded self. Volumes likewise."""
    if any(axis.padding for axis in window):
        axes = list(zip(window, x.shape[2:], strict=True))
        padded = _canvas(x, (*x.shape[:2], *(n + 2 * axis.padding for axis, n in axes)))
        padded[:, :, *(slice(axis.padding, axis.padding + n) for axis, n in axes)].copy_(x)
        x = padded
    for dim, axis in enumerate(window, 2):
        x = x.unfold(dim, axis.span, axis.stride)
    return x[..., *(slice(None, None, axis.dilation) for axis in window)]


def are_tiles(window: Window, plane: Shape) -> bool:
    """Whether each pixel lies in exactly one window, and each tap on a pixel."""
    return all(
        axis.size == axis.span == axis.stride and not axis.padding and length % axis.size == 0
        for axis, length in zip(window, plane, strict=True)
    )


def summed_windows(windows: Tensor, window: Window, plane: Shape) -> Tensor:
    """The transpose of `windows_of`: each tap is added to its pixel, one dimension at a time."""
    if are_tiles(window, plane):
        pairs = [dim for place in range(2, 2 + len(plane)) for dim in (place, place + len(plane))]
        return windows.permute(0, 1, *pairs).reshape(*windows.shape[:2], *plane)
    for dim in reversed(range(2, 2 + len(window))):
        axis, length, places = window[dim - 2], plane[dim - 2], windows.shape[dim]
        shape = *windows.shape[:dim], length + 2 * axis.padding, *windows.shape[dim + 1 : -1]
        total = _canvas(windows, shape)
        for tap, values in enumerate(windows.unbind(-1)):
            pixels = (slice(None),) * dim + (slice(tap * axis.dilation, None, axis.stride),)
            total[pixels].narrow(dim, 0, places).add_(values)
        windows = total.narrow(dim, axis.padding, length)
    return windows


def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Each window as a column: (N, C, H, W) becomes (N, C * kh * kw, OH * OW)."""
    x = as_images("unfold", input, 2)
    window = sliding("unfold", 2, kernel_size, stride, padding, dilation)
    output_plane("unfold", x.shape[2:], window)
    taps = windows_of(x, window).permute(0, 1, 4, 5, 2, 3)
    columns = taps._copied_as(Layout.dense(x.dtype, taps.shape)).flatten(4).flatten(1, 3)
    return (columns if input.ndim == 4 else columns.squeeze(0))._as_own()


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """The transpose of `unfold`: where windows overlap, their values add up."""
    window = sliding("fold", 2, kernel_size, stride, padding, dilation)
    plane = per_dimension("fold", "output_size", output_size, 2, least=1)
    places, taps = output_plane("fold", plane, window), [axis.size for axis in window]
    rows, columns = math.prod(taps), math.prod(places)
    fits = input.ndim in (2, 3) and input.shape[-2] % rows == 0 and input.shape[-1] == columns
    if not fits or input.shape[-2] == 0:
        raise RuntimeError(
            f"fold: expected an input of (N, C * {rows}, {columns}), as unfold makes with these "
            f"arguments, but got {tuple(input.shape)}."
        )
    batch = widen(input if input.ndim == 3 else input.unsqueeze(0))
    windows = batch.reshape(len(batch), batch.shape[1] // rows, *taps, *places)
    images = summed_windows(windows.permute(0, 1, 4, 5, 2, 3), window, plane)
    result = images._copied_as(Layout.dense(input.dtype, images.shape))
    return result if input.ndim == 3 else result.squeeze(0)._as_own()
