"""Converting between colour spaces."""

from __future__ import annotations

import re

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.ops.elementwise import widen
from minifw.ops.joining import stack
from minifw.vision._pixels import as_floats, stored_like

Planes = dict[str, Tensor]  # by letter

CODES = re.compile(
    r"(?P<source>RGBA?|BGRA?|GRAY|YUV)2(?P<target>RGB|BGR|GRAY|YUV)"
    r"|(?P<studio>BT601_)?YUV2(?P<unpacked>RGB|BGR|GRAY)_(?P<packing>NV12|NV21|YU12|YV12)"
)
# From YUV: v's share in red, u's and v's in green, and u's in blue.
ANALOGUE = 1.140, -0.395, -0.581, 2.032
FULL_RANGE = 359 / 256, -88 / 256, -183 / 256, 454 / 256
STUDIO_RANGE = 1.596, -0.391, -0.813, 2.018


def _from_yuv(y: Tensor, u: Tensor, v: Tensor, shares: tuple[float, ...]) -> Planes:
    red, green_u, green_v, blue = shares
    return {"R": y + red * v, "G": y + (green_u * u + green_v * v), "B": y + blue * u}


def _from_frames(x: Tensor, packing: str, is_studio: bool, target: str) -> Tensor:
    """A frame is its Y plane, and then U and V at half the resolution."""
    count, channels, rows, width = x.shape
    if x.dtype is not dtypes.uint8 or channels != 1 or rows % 3 or width % 2:
        raise RuntimeError(
            f"cvt_color: {packing} frames are uint8 (N, 1, 3H / 2, W) with H and W even, but got "
            f"{tuple(x.shape)}, {x.dtype}."
        )
    height, half = rows // 3 * 2, (rows // 3, width // 2)
    luma, chroma = x.split([height, rows - height], 2)
    if target == "GRAY":
        return luma.clone()
    if packing.startswith("NV"):
        pair = chroma.reshape(count, *half, 2).movedim(-1, 1)
    else:
        pair = chroma.reshape(count, 2, *half)
    first, second = (pair.float() - 128)[:, :, :, None, :, None].unbind(1)
    u, v = (first, second) if packing in ("NV12", "YU12") else (second, first)
    y = luma.float().reshape(count, half[0], 2, half[1], 2)
    y = 1.164 * (y - 16).clamp_min(0) if is_studio else y
    planes = _from_yuv(y, u, v, STUDIO_RANGE if is_studio else FULL_RANGE)
    return stack([planes[letter] for letter in target], 1).view(count, 3, height, width)


def cvt_color(x: Tensor, code: str) -> Tensor:
    """Convert from RGB, BGR, RGBA, BGRA, GRAY or YUV to RGB, BGR, GRAY or YUV, as "RGB2GRAY" does.

    Floats run from 0 to 1. Codes such as "YUV2RGB_NV12" unpack video frames: NV12, NV21, YU12 or
    YV12, in full range or with the prefix "BT601_" in studio range.
    """
    images, found = as_floats("cvt_color", x), CODES.fullmatch(code)
    if found is None:
        raise ValueError(
            f"cvt_color: {code!r} is no known code. They look like 'RGB2GRAY', 'BGR2YUV', "
            "'YUV2RGB_NV12' and 'BT601_YUV2BGR_YV12'."
        )
    if found["packing"]:
        rgb = _from_frames(x, found["packing"], bool(found["studio"]), found["unpacked"])
        return stored_like(rgb, x)
    source, target = ("Y" if name == "GRAY" else name for name in found.group("source", "target"))
    if x.shape[1] != len(source):
        raise RuntimeError(
            f"cvt_color: {code} takes (N, {len(source)}, H, W), but got {tuple(x.shape)}. If your "
            "channels come last, move them with .movedim(-1, 1)."
        )
    planes = dict(zip(source, widen(images).unbind(1), strict=True))
    middle = 128 if x.dtype is dtypes.uint8 else 0.5
    if source == "Y":
        planes |= dict.fromkeys("RGB", planes["Y"])
    elif source == "YUV":
        planes |= _from_yuv(planes["Y"], planes["U"] - middle, planes["V"] - middle, ANALOGUE)
    elif "Y" in target:
        planes["Y"] = 0.299 * planes["R"] + 0.587 * planes["G"] + 0.114 * planes["B"]
    if "U" in target and "U" not in planes:
        planes["U"] = 0.492 * (planes["B"] - planes["Y"]) + middle
        planes["V"] = 0.877 * (planes["R"] - planes["Y"]) + middle
    return stored_like(stack([planes[letter] for letter in target], 1), x)
