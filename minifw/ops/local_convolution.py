"""Convolutions whose filters differ from place to place."""

from __future__ import annotations

from typing import TYPE_CHECKING

from minifw.ops.checks import check_product_types
from minifw.ops.windows import Sizes, as_batch, output_plane, sliding, windows_of

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _by_tiles(
    op: str, x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, *, shared: bool
) -> Tensor:
    """The output is cut into tiles, and each has its own filters. Unless `shared`, a pixel each."""
    x = as_batch(op, x)
    check_product_types(op, x, weight=weight)
    filters = weight.unsqueeze(0) if weight.ndim == 6 else weight
    if filters.ndim != 7 or 0 in filters.shape or len(filters) * filters.shape[3] != x.shape[1]:
        raise RuntimeError(
            f"{op}: for {x.shape[1]} channels, the weight must be ([G,] rows, columns, "
            f"{x.shape[1]} / G, kh, kw, O / G) and not empty, but is {tuple(weight.shape)}."
        )
    groups, rows, columns, inputs, *taps, outputs = filters.shape
    window = sliding(op, 2, taps, stride, padding, 1)
    height, width = output_plane(op, x.shape[2:], window)
    if height % rows or width % columns or not (shared or (rows, columns) == (height, width)):
        raise RuntimeError(
            f"{op}: the weight's {rows} x {columns} filters must "
            f"{'divide' if shared else 'equal'} the output's {height} x {width} pixels."
        )
    tiles, tall, wide = (groups, rows, columns), height // rows, width // columns
    windows = windows_of(x, window).reshape(
        len(x), groups, inputs, rows, tall, columns, wide, *taps
    )
    # Per group and tile: (N * tall * wide, inputs * kh * kw) times that tile's filters.
    patches = windows.permute(1, 3, 5, 0, 4, 6, 2, 7, 8).flatten(6).flatten(3, 5)
    result = (patches @ filters.flatten(3, 5)).view(*tiles, len(x), tall, wide, outputs)
    images = result.permute(3, 0, 6, 1, 4, 2, 5).contiguous()
    return images.view(len(x), groups * outputs, height, width)._as_own()


def local_conv2d(x: Tensor, weight: Tensor, stride: Sizes = 1, padding: Sizes = 0) -> Tensor:
    """A convolution with a filter per output pixel.

    The weight is (OH, OW, C, kh, kw, O), or for G groups (G, OH, OW, C / G, kh, kw, O / G).
    """
    return _by_tiles("local_conv2d", x, weight, stride, padding, shared=False)


def local_share_conv2d(x: Tensor, weight: Tensor, stride: Sizes = 1, padding: Sizes = 0) -> Tensor:
    """A convolution with a filter for each of Sh x Sw equal tiles of the output.

    The weight is (Sh, Sw, C, kh, kw, O), or for G groups (G, Sh, Sw, C / G, kh, kw, O / G).
    """
    return _by_tiles("local_share_conv2d", x, weight, stride, padding, shared=True)
