"""The same values in another arrangement: blocked image formats, and many tensors in one."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from minifw._tensor import Tensor
from minifw.ops.joining import cat, check_list
from minifw.ops.padding import pad

# Each format's axes, and its lanes. With lanes, c counts blocks of channels and k those in a block.
FORMATS = {
    "NCHW": ("nchw", 1),
    "NHWC": ("nhwc", 1),
    **{f"NCHW{lanes}": ("nchwk", lanes) for lanes in (4, 8, 32, 64)},
    "CHWN4": ("chwnk", 4),
    "NHWCD4": ("nhcwk", 4),
}


def _unblocked(x: Tensor, name: str) -> Tensor:
    axes, lanes = FORMATS[name]
    if x.ndim != len(axes) or (lanes > 1 and x.shape[-1] != lanes):
        wanted = ", ".join(axes.upper()).replace("K", str(lanes))
        raise RuntimeError(f"relayout: {name} has shape ({wanted}), but got {tuple(x.shape)}.")
    return x.permute([axes.index(axis) for axis in "nckhw" if axis in axes]).flatten(1, -3)


def _blocked(x: Tensor, name: str) -> Tensor:
    axes, lanes = FORMATS[name]
    if lanes == 1:
        return x.permute(["nchw".index(axis) for axis in axes])
    if missing := -x.shape[1] % lanes:
        x = pad(x, (0, 0, 0, 0, 0, missing))
    blocks = x.unflatten(1, (x.shape[1] // lanes, lanes))
    return blocks.permute(["nckhw".index(axis) for axis in axes])


def relayout(x: Tensor, src: str, dst: str, channels: int | None = None) -> Tensor:
    """A contiguous copy of images in another format.

    The formats are "NCHW", "NHWC", "NCHWk" = (N, C/k, H, W, k) for k of 4, 8, 32 or 64,
    "CHWN4" = (C/4, H, W, N, 4) and "NHWCD4" = (N, H, C/4, W, 4). Zeros fill the last block.
    `channels` keeps only that many of the source's, which drops such zeros again.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"relayout: x must be a Tensor, not {type(x).__name__}.")
    for name in src, dst:
        if name not in FORMATS:
            raise ValueError(f"relayout: there is no format {name!r}. There are {list(FORMATS)}.")
    images = _unblocked(x, src)
    if channels is not None:
        if not 0 <= channels <= images.shape[1]:
            raise ValueError(f"relayout: cannot keep {channels} of {images.shape[1]} channels.")
        images = images[:, :channels]
    result = _blocked(images, dst).contiguous()
    return result.clone() if result._storage is x._storage else result


def pack_params(tensors: Sequence[Tensor], align: int = 1) -> tuple[Tensor, list[tuple[int, int]]]:
    """All the tensors' elements in one vector, and each one's (begin, end) there.

    Each begins at a multiple of `align` elements, and the gaps hold zeros.
    """
    check_list("pack_params", tensors)
    if not tensors or operator.index(align) < 1:
        raise ValueError(
            "pack_params: expected at least one tensor and a positive align, but got "
            f"{len(tensors)} tensors and align={align}."
        )
    if len(found := {x.dtype.name for x in tensors}) > 1:
        raise RuntimeError(f"pack_params: the tensors must have one dtype, not {sorted(found)}.")
    zero = tensors[0].new_zeros(1)
    parts, offsets, end = [], [], 0
    for x in tensors:
        if gap := -end % align:
            parts.append(zero.expand(gap))
        parts.append(x.reshape(-1))
        begin, end = end + gap, end + gap + x.numel()
        offsets.append((begin, end))
    return cat(parts), offsets


def unpack_params(
    flat: Tensor, offsets: Sequence[tuple[int, int]], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Views of the tensors that `pack_params` put in `flat`."""
    if not isinstance(flat, Tensor):
        raise TypeError(f"unpack_params: flat must be a Tensor, not {type(flat).__name__}.")
    if flat.ndim != 1:
        raise RuntimeError(f"unpack_params: flat must be a vector, not {tuple(flat.shape)}.")
    if len(offsets) != len(shapes):
        raise ValueError(f"unpack_params: got {len(offsets)} offsets, but {len(shapes)} shapes.")
    for (begin, end), shape in zip(offsets, shapes, strict=True):
        if end - begin != math.prod(shape):
            raise RuntimeError(
                f"unpack_params: the elements from {begin} to {end} do not fill {tuple(shape)}."
            )
    edges = [0, *itertools.chain.from_iterable(offsets), len(flat)]
    sizes = [end - begin for begin, end in itertools.pairwise(edges)]
    if min(sizes) < 0:
        raise RuntimeError(
            f"unpack_params: the offsets must ascend from 0 to at most {len(flat)}, not {offsets}."
        )
    # One split, since the gradient of each separate slice would be as large as all of `flat`.
    return [x.view(shape) for x, shape in zip(flat.split(sizes)[1::2], shapes, strict=True)]
