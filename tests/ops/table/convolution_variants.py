"""Convolutions of volumes, convolutions with unusual filters, and local response norm."""

import functools
import itertools

import torch
from torch.nn import functional as F

from tests.ops.table.entry import Entry, Sample, mask, refuses, t
from tests.ops.table.images import conv2d_bias_act, in_float64, small, with_channels

DOUBLE = ("float64",)
IMAGES, VOLUMES = t(2, 4, 5, 6), small(2, 4, 3, 5, 6)


def of_images(function):
    """An oracle that takes (N, C, H, W), and of which only the batch may be empty."""

    @functools.wraps(function)
    def checked(x, *args, **kwargs):
        if x.ndim != 4 or 0 in x.shape[1:]:
            raise RuntimeError("not images")
        return function(x, *args, **kwargs)

    return checked


def batch_conv2d(x, weight, bias=None, z=None, act=None, **conv):
    pairs = zip(x, weight, strict=True)
    none = F.conv2d(x[:0], weight.sum(0), bias, **conv)
    y = torch.cat([none, *(F.conv2d(image[None], own, bias, **conv) for image, own in pairs)])
    y = y if z is None else y + z
    return getattr(F, act)(y) if act else y


def conv_pool2d(x, weight, bias, act, pool, *window, **conv):
    return getattr(F, f"{pool}_pool2d")(
        conv2d_bias_act(x, weight, bias, None, act, **conv), *window
    )


def separable_conv2d(x, weight_x, weight_y, **conv):
    return F.conv2d(x, torch.einsum("ocu,ocv->ocuv", weight_y, weight_x), **conv)


def masked_conv2d(x, weight, kept, **conv):
    return F.conv2d(x, weight, **conv) * kept


def local_conv2d(x, weight, stride=1, padding=0):
    filters = weight if weight.ndim == 7 else weight[None]
    groups, rows, columns, _, tall, wide, outputs = filters.shape
    if not filters.numel():
        raise RuntimeError("no filters")
    x = F.pad(x, [padding] * 4)
    height, width = (x.shape[2] - tall) // stride + 1, (x.shape[3] - wide) // stride + 1
    y = x.new_zeros(len(x), groups, outputs, height, width)
    for g, i, j in itertools.product(range(groups), range(height), range(width)):
        patch = x.chunk(groups, 1)[g].narrow(2, i * stride, tall).narrow(3, j * stride, wide)
        own = filters[g, i // (height // rows), j // (width // columns)]
        y[:, g, :, i, j] = (patch[..., None] * own).sum((1, 2, 3))
    return y.flatten(1, 2)


def mask_propagate(given, size, stride, padding, dilation):
    shape = F.conv2d(
        given[None].float(), torch.ones(1, 1, size, size), None, stride, padding, dilation
    ).shape
    result = torch.zeros(shape[1:], dtype=given.dtype)
    for i, j, u, v in itertools.product(*map(range, (*result.shape, size, size))):
        y, x = i * stride - padding + u * dilation, j * stride - padding + v * dilation
        if 0 <= y < given.shape[0] and 0 <= x < given.shape[1] and given[y, x]:
            result[i, j] = 1
    return result


composite = functools.partial(Entry, composite=True)

ENTRIES = [
    composite(
        "F.conv3d",
        [
            Sample(VOLUMES, small(3, 4, 2, 3, 3), t(3), padding=1),
            Sample(t(4, 3, 5, 6), small(2, 2, 2, 1, 3), None, 1, "same", (1, 1, 2), 2, only=DOUBLE),
        ],
        ("float32", "float64"),
        [refuses(RuntimeError, r"\(N, C, D, H, W\)", t(4, 5, 6), t(3, 4, 2, 3, 3))],
        oracle=with_channels(in_float64(F.conv3d)),
    ),
    composite(
        "F.conv_transpose3d",
        [
            Sample(VOLUMES, small(4, 3, 2, 3, 3), t(3), (1, 2, 3), 1, (0, 1, 2)),
            Sample(VOLUMES, small(4, 1, 2, 1, 3), stride=(2, 1, 3), groups=2),
        ],
        ("float32", "float64"),
        oracle=with_channels(in_float64(F.conv_transpose3d)),
    ),
    composite(
        "F.batch_conv2d",
        [
            Sample(IMAGES, small(2, 7, 4, 3, 3), t(7), t(2, 7, 5, 6), "hardswish", padding=1),
            Sample(IMAGES, small(2, 6, 2, 3, 3), stride=2, groups=2),
        ],
        DOUBLE,
        [refuses(RuntimeError, "the weight must be", IMAGES, t(3, 7, 4, 3, 3), own=True)],
        oracle=of_images(batch_conv2d),
    ),
    composite(
        "F.conv_pool2d",
        [
            Sample(IMAGES, small(7, 4, 3, 3), t(7), "sigmoid", "max", 3, 2, 1, padding=1),
            Sample(IMAGES, small(7, 4, 3, 3), None, None, "avg", 3, 2, 1, padding=1),
        ],
        DOUBLE,
        [refuses(ValueError, "pool must be", IMAGES, t(7, 4, 3, 3), pool="sum", own=True)],
        oracle=of_images(conv_pool2d),
    ),
    composite(
        "F.separable_conv2d",
        [Sample(IMAGES, small(7, 4, 3), small(7, 4, 1), padding=1)],
        DOUBLE,
        [refuses(RuntimeError, "expected weights", IMAGES, t(7, 4, 3), t(1, 4, 3), own=True)],
        oracle=of_images(separable_conv2d),
    ),
    composite(
        "F.masked_conv2d",
        [Sample(IMAGES, small(7, 4, 3, 3), mask(5, 6), padding=1)],
        DOUBLE,
        [refuses(RuntimeError, "mask must match", IMAGES, t(7, 4, 3, 3), mask(5, 6))],
        oracle=of_images(masked_conv2d),
    ),
    composite(
        "F.mask_propagate",
        [Sample(t(9, 8, dtype="int32", low=0, high=1), 2, 2, 1, 3)],
        DOUBLE,
        oracle=mask_propagate,
    ),
    composite(
        "F.local_conv2d",
        [
            Sample(t(5, 4, 6, 6), small(3, 3, 4, 3, 3, 7), 2, 1),
            Sample(t(5, 4, 3, 4), small(2, 2, 2, 2, 2, 3, 3)),
        ],
        DOUBLE,
        [refuses(RuntimeError, "must equal", IMAGES, t(1, 2, 4, 3, 3, 7), own=True)],
        oracle=of_images(local_conv2d),
    ),
    composite(
        "F.local_share_conv2d",
        [Sample(t(5, 4, 6, 6), small(2, 2, 3, 2, 3, 3, 7), 1, 1)],
        DOUBLE,
        [refuses(RuntimeError, "must divide", IMAGES, t(2, 2, 4, 3, 3, 7), own=True)],
        oracle=of_images(local_conv2d),
    ),
    composite(
        "F.local_response_norm",
        [Sample(IMAGES, 3, 0.5), Sample(t(2, 4, 30), 2, 0.5, 0.6, 2.0)],
        DOUBLE,
        [refuses(ValueError, "expected an input", t(3, 4), 2)],
    ),
]
