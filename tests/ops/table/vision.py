"""`minifw.vision`. The oracles are loops over points, in PyTorch so that they have gradients."""

import itertools
import math

import numpy as np
import scipy.fft
import torch
from torch.nn import functional as F

from minifw import vision
from tests.ops.table.convolution_variants import of_images
from tests.ops.table.entry import Entry, Sample, exactly, index, refuses, t
from tests.ops.table.images import small

DOUBLE = ("float64",)
NUMPY_BORDERS = {"replicate": "edge", "reflect": "symmetric", "reflect_101": "reflect"}
MARGIN = 40  # pixels of border that the oracles lay out


def each(*counts):
    return itertools.product(*map(range, counts))


def loop(function):
    """It works in float64, and its result depends on all inputs even if the loops are empty."""

    def widened(x, *args, **kwargs):
        tensors = [y for y in (x, *args, *kwargs.values()) if torch.is_tensor(y)]
        y = function(x.double(), *args, **kwargs) + 0 * sum(each.sum() for each in tensors)
        return (y.round().clamp(0, 255) if x.dtype is torch.uint8 else y).to(x.dtype)

    return of_images(widened)


def bordered(x, border, value=0.0):
    if border == "constant":
        return F.pad(x, [MARGIN] * 4, value=value)
    mode = NUMPY_BORDERS.get(border, border)
    rows, columns = (np.pad(np.arange(n), MARGIN, mode) for n in x.shape[2:])
    return x[:, :, rows][..., columns]


def read(image, y, x):
    """Bilinearly, from one image with its border."""
    i, j = (math.floor(float(torch.as_tensor(z).detach())) for z in (y, x))
    rows = image[:, i + MARGIN] * (i + 1 - y) + image[:, i + MARGIN + 1] * (y - i)
    return rows[:, j + MARGIN] * (j + 1 - x) + rows[:, j + MARGIN + 1] * (x - j)


def remap(x, map_xy, mode="bilinear", border="replicate", value=0.0):
    if map_xy.shape[::3] != (len(x), 2):
        raise RuntimeError("no map")
    images, out = bordered(x, border, value), x.new_zeros(*x.shape[:2], *map_xy.shape[1:3])
    for n, i, j in each(*map_xy.shape[:3]):
        place = map_xy[n, i, j].round() if mode == "nearest" else map_xy[n, i, j]
        out[n, :, i, j] = read(images[n], place[1], place[0])
    return out


def warp(x, matrix, size, mat_idx=None, **interp):
    if 0 in matrix.shape[1:]:
        raise RuntimeError("no matrix")
    map_xy = x.new_zeros(len(matrix), *size, 2)
    for n, i, j in each(len(matrix), *size):
        a, b, *c = matrix[n].double() @ x.new_tensor([j, i, 1])
        map_xy[n, i, j] = torch.stack([a, b]) / (c[0] if c else 1)
    return remap(x if mat_idx is None else x[mat_idx], map_xy, **interp)


def clamped(image, y, x):
    height, width = (n - 2 * MARGIN for n in image.shape[1:])
    return read(image, min(max(y, 0), height - 1), min(max(x, 0), width - 1))


def roi_align(x, boxes, size, spatial_scale=1.0, sampling_ratio=-1, aligned=False, mode="avg"):
    images, out = bordered(x, "replicate"), x.new_zeros(len(boxes), x.shape[1], *size)
    for k, i, j in each(len(boxes), *size):
        x1, y1, x2, y2 = (corner * spatial_scale - 0.5 * aligned for corner in boxes[k][1:])
        sides = [side if aligned else max(side, 1) for side in (y2 - y1, x2 - x1)]
        tall, wide = sides[0] / size[0], sides[1] / size[1]
        down, across = (
            sampling_ratio if sampling_ratio > 0 else math.ceil(n) for n in (tall, wide)
        )
        found = []
        for u, v in each(down, across):
            row, column = y1 + (i + (u + 0.5) / down) * tall, x1 + (j + (v + 0.5) / across) * wide
            is_near = -1 <= row <= x.shape[2] and -1 <= column <= x.shape[3]
            found.append(clamped(images[boxes[k][0]], row, column) * is_near)
        if found:
            out[k, :, i, j] = reduced(torch.stack(found, 1), mode)
    return out


def reduced(rows, mode):
    return rows.mean(1) if mode == "avg" else rows.max(1).values


def away_from_zero(x):
    return int(x + math.copysign(0.5, x))


def roi_pool(x, boxes, size, spatial_scale=1.0, mode="max"):
    def span(start, end, place, bins):
        side = max(end - start + 1, 1)
        edges = math.floor(place * side / bins), math.ceil((place + 1) * side / bins)
        return slice(*(max(start + edge, 0) for edge in edges))

    out = x.new_zeros(len(boxes), x.shape[1], *size)
    for k, i, j in each(len(boxes), *size):
        x1, y1, x2, y2 = (away_from_zero(corner * spatial_scale) for corner in boxes[k][1:])
        pixels = x[boxes[k][0], :, span(y1, y2, i, size[0]), span(x1, x2, j, size[1])]
        if pixels.numel():
            out[k, :, i, j] = reduced(pixels.flatten(1), mode)
    return out


def deform_ps_roi_pool(x, boxes, offset, size, spatial_scale=1.0, samples=1, trans_std=1.0):
    offset = x.new_zeros(len(boxes), 2, 1, 1) if offset is None else offset
    images, out = bordered(x, "replicate"), x.new_zeros(len(boxes), x.shape[1], size, size)
    for k, i, j in each(len(boxes), size, size):
        moves = offset[k, :, i * offset.shape[2] // size, j * offset.shape[3] // size]
        kept = []
        for axis, place, length in (1, i, x.shape[2]), (0, j, x.shape[3]):
            low = away_from_zero(boxes[k][1 + axis]) * spatial_scale - 0.5
            high = (away_from_zero(boxes[k][3 + axis]) + 1) * spatial_scale - 0.5
            side = max(high - low, 0.1)
            start = low + moves[axis] * trans_std * side
            places = [start + (place + n / samples) * side / size for n in range(samples)]
            kept.append([z for z in places if -0.5 <= z <= length - 0.5])
        found = [clamped(images[boxes[k][0]], *point) for point in itertools.product(*kept)]
        out[k, :, i, j] = sum(found) / max(len(found), 1)
    return out


def deform_conv2d(x, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None):
    (outputs, inputs, tall, wide), plane = weight.shape, offset.shape[2:]
    groups, images = x.shape[1] // inputs, bordered(x, "constant")
    if F.conv2d(x, weight, None, stride, padding, dilation, groups).shape[2:] != plane:
        raise RuntimeError("other pixels")
    moves = offset.unflatten(1, (offset.shape[1] // (2 * tall * wide), tall, wide, 2))
    sets = moves.shape[1]
    taps = x.new_zeros(len(x), *plane, sets, x.shape[1] // max(sets, 1), tall, wide)
    for n, d, u, v, i, j in each(len(x), sets, tall, wide, *plane):
        row = i * stride - padding + u * dilation + moves[n, d, u, v, 0, i, j]
        column = j * stride - padding + v * dilation + moves[n, d, u, v, 1, i, j]
        scale = 1 if mask is None else mask[n, (d * tall + u) * wide + v, i, j]
        taps[n, i, j, d, :, u, v] = scale * read(images[n].chunk(sets)[d], row, column)
    patches = taps.flatten(3, 4).unflatten(3, (groups, inputs))
    filters = weight.unflatten(0, (groups, outputs // groups))
    y = torch.einsum("nijgcuv,gocuv->ngoij", patches, filters).flatten(1, 2)
    return y if bias is None else y + bias[:, None, None]


def correlation(a, b, size=1, margin=1, stride1=1, stride2=1, padding=0, multiply=True):
    a, b, reach = F.pad(a, [padding] * 4), F.pad(b, [padding] * 4), margin // stride2
    plane = [math.ceil((n - 2 * margin - size + 1) / stride1) for n in a.shape[2:]]
    out = a.new_zeros(len(a), 2 * reach + 1, 2 * reach + 1, *plane)
    for u, v, i, j in each(*out.shape[1:]):
        top, left = i * stride1 + margin, j * stride1 + margin
        own = a.narrow(2, top, size).narrow(3, left, size)
        top, left = top + (u - reach) * stride2, left + (v - reach) * stride2
        other = b.narrow(2, top, size).narrow(3, left, size)
        out[:, u, v, i, j] = (own * other if multiply else (own - other).abs()).mean((1, 2, 3))
    return out.flatten(1, 2)


def separable_filter(x, kernel_x, kernel_y, border="replicate"):
    if not (len(kernel_x) and len(kernel_y)):
        raise RuntimeError("no taps")
    images, out = bordered(x, border), 0
    for u, v in each(len(kernel_y), len(kernel_x)):
        rows = images.narrow(2, MARGIN + u - len(kernel_y) // 2, x.shape[2])
        moved = rows.narrow(3, MARGIN + v - len(kernel_x) // 2, x.shape[3])
        out = out + kernel_y[u] * kernel_x[v] * moved
    return out


def gaussian_blur(x, sizes, sigmas=(0, 0), border="reflect_101"):
    def taps(size, sigma):
        if (size, sigma) == (9, 0):  # OpenCV's table
            return [n / 256 for n in (4, 13, 30, 51, 60, 51, 30, 13, 4)]
        sigma = sigma or 0.3 * ((size - 1) / 2 - 1) + 0.8
        bell = [math.exp(-((n - size // 2) ** 2) / (2 * sigma**2)) for n in range(size)]
        return [height / sum(bell) for height in bell]

    return separable_filter(x, *map(taps, sizes, sigmas), border)


def dct_channel_select(x, select=None, block=8):
    impulses = np.eye(block * block).reshape(-1, block, block)
    responses = scipy.fft.dctn(impulses, axes=(1, 2), norm="ortho").reshape(block, block, 1, -1)
    filters = torch.tensor(responses).permute(3, 2, 0, 1)
    kept = select or [slice(None)] * x.shape[1]
    parts = [F.conv2d(x[:, c, None], filters, stride=block)[:, own] for c, own in enumerate(kept)]
    return torch.cat(parts, 1)


def cvt_color(x, code):
    source, target = code.split("2")
    if source == "YUV":
        y, u, v = x[:, 0], x[:, 1] - 0.5, x[:, 2] - 0.5
        r, g, b = y + 1.140 * v, y - 0.395 * u - 0.581 * v, y + 2.032 * u
    else:
        r, g, b = (x[:, 0 if source == "GRAY" else source.index(name)] for name in "RGB")
    y = 0.299 * r + 0.587 * g + 0.114 * b
    yuv = [y, 0.492 * (b - y) + 0.5, 0.877 * (r - y) + 0.5]
    return torch.stack({"RGB": [r, g, b], "BGR": [b, g, r], "GRAY": [y], "YUV": yuv}[target], 1)


def of_boxes(name, oracle, samples, dtypes, refusals=(), **options):
    """Boxes are given as lists, since a sample with a literal tensor gets no gradcheck."""

    def call(x, boxes, *args, **kwargs):
        return getattr(vision, name)(x, x.new_tensor(boxes), *args, **kwargs)

    return Entry(f"vision.{name}", samples, dtypes, refusals, call, loop(oracle), **options)


def entry(oracle, *samples, refusals=(), name=None):
    path = f"vision.{name or oracle.__name__}"
    return Entry(path, samples, DOUBLE, refusals, oracle=loop(oracle), composite=True)


def refused(error, match, *args, **kwargs):
    return refuses(error, match, *args, own=True, **kwargs)


IMAGES, MAP = t(2, 5, 6, 7), t(2, 3, 4, 2, low=-15, high=20)
BYTES = t(2, 5, 6, 7, dtype="uint8", low=0, high=255)
# Inside, over the edges, with ties in rounding, tiny, reversed, and far larger than the image.
BOXES = [[1, 1.25, 0.75, 9.5, 8.0], [0, -3.0, 5.0, 17.0, 13.0], [1, 4.0, 4.0, 4.25, 4.5]]
ODD_BOXES = [[0, 5.0, 4.0, 2.0, 1.0], [1, -21.0, 1.0, 40.0, 3.0], [0, 30.0, 1.0, 33.0, 2.0]]
HOMOGRAPHIES = t(4, 3, 3, low=0.5, high=3)

ENTRIES = [
    entry(
        remap,
        Sample(IMAGES, MAP),
        *(Sample(IMAGES, MAP, border=name) for name in ("reflect", "reflect_101", "wrap")),
        Sample(IMAGES, t(2, 3, 4, 2, high=7), border="constant", value=1.5),
        Sample(IMAGES, MAP, mode="nearest", border="reflect"),
        Sample(BYTES, exactly([[[[0.3, 1.1], [-5, 2]]]] * 2), border="constant", value=300),
        refusals=[
            refused(ValueError, "border must be", IMAGES, MAP, border="zeros"),
            refused(RuntimeError, "floating", t(2, 5, 6, 7, dtype="int32"), MAP),
        ],
    ),
    entry(
        warp,
        Sample(IMAGES, t(2, 2, 3), (3, 4)),
        refusals=[refused(RuntimeError, r"\(2, 2, 3\)", IMAGES, t(2, 3), (3, 4))],
        name="warp_affine",
    ),
    entry(
        warp,
        Sample(IMAGES, HOMOGRAPHIES, (3, 2), index(2, 4)),
        refusals=[
            refused(RuntimeError, r"\(2, 3, 3\)", IMAGES, HOMOGRAPHIES, 2),
            refuses(IndexError, "out of range", IMAGES, HOMOGRAPHIES, (1, 1), index(4, 4, low=2)),
        ],
        name="warp_perspective",
    ),
    of_boxes(
        "roi_align",
        roi_align,
        [
            Sample(IMAGES, BOXES, (2, 3), 0.5),
            Sample(IMAGES, ODD_BOXES, (1, 2), aligned=True, only=DOUBLE),
            Sample(IMAGES, BOXES + ODD_BOXES, (2, 2), 0.5, 2, True, mode="max", only=DOUBLE),
        ],
        ("float64", "float32"),
        [
            refuses(IndexError, "out of range", IMAGES, [[2, 0, 0, 1, 1]], (1, 1)),
            refused(RuntimeError, r"\(K, 5\)", IMAGES, [[0, 0, 1, 1]], 2),
            refused(ValueError, "mode must be", IMAGES, BOXES, 2, mode="sum"),
        ],
    ),
    of_boxes(
        "roi_pool",
        roi_pool,
        [
            Sample(IMAGES, BOXES, (2, 3), 0.5),
            Sample(IMAGES, BOXES + ODD_BOXES, (3, 2), mode="avg", only=DOUBLE),
        ],
        ("float64", "bfloat16"),
    ),
    of_boxes(
        "deform_ps_roi_pool",
        deform_ps_roi_pool,
        [Sample(IMAGES, BOXES, small(3, 2, 2, 2), 3, 0.5, 2, 0.3), Sample(IMAGES, BOXES, None, 2)],
        DOUBLE,
        [refused(RuntimeError, "offset must be", IMAGES, BOXES, t(2, 2, 2, 2), 2)],
        composite=True,
    ),
    entry(
        deform_conv2d,
        Sample(t(1, 4, 3, 5), t(1, 8, 2, 4), small(6, 4, 2, 2), t(6)),
        Sample(t(2, 4, 3, 5), t(2, 8, 3, 3), small(6, 2, 1, 2), None, 2, 1, 2, t(2, 4, 3, 3)),
        refusals=[refused(RuntimeError, "offset must be", IMAGES, t(2, 8, 6, 7), t(6, 5, 2, 2))],
    ),
    entry(
        correlation,
        Sample(IMAGES, IMAGES),
        Sample(IMAGES, IMAGES, 3, 3, 2, 2, 2, False),
        refusals=[
            refused(ValueError, "must be odd", IMAGES, IMAGES, 2),
            refused(RuntimeError, "does not fit", IMAGES, IMAGES, 1, 3),
        ],
    ),
    entry(
        separable_filter,
        Sample(IMAGES, small(3), small(4)),
        Sample(IMAGES, small(17), small(2), "wrap"),
        Sample(IMAGES, small(3), small(4), "constant"),
    ),
    entry(
        gaussian_blur,
        Sample(IMAGES, (11, 9)),
        Sample(IMAGES, (3, 5), (0.7, 2.0), "reflect"),
        refusals=[refused(ValueError, "must be odd", IMAGES, 4)],
    ),
    entry(
        dct_channel_select,
        Sample(t(3, 2, 4, 8), [[1, 0, 4], [15, 2]], 4),
        Sample(t(3, 2, 8, 16)),
        refusals=[
            refused(RuntimeError, "must divide", IMAGES),
            refused(ValueError, "from 0 to 63", t(1, 2, 8, 8), [[64], [0]]),
        ],
    ),
    entry(
        cvt_color,
        *(Sample(t(2, 3, 4, 5), code) for code in ("BGR2YUV", "YUV2RGB", "RGB2BGR")),
        Sample(t(2, 4, 4, 5), "RGBA2GRAY"),
        Sample(t(2, 1, 4, 5), "GRAY2RGB"),
        refusals=[
            refused(ValueError, "no known code", IMAGES, "RGB2HSV"),
            refused(RuntimeError, r"takes \(N, 3, H, W\)", IMAGES, "RGB2GRAY"),
        ],
    ),
]
