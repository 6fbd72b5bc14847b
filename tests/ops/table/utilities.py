"""The ops of `utils`, against loops and NumPy. tests/utils/test_ops.py times `sleep`."""

import math

import numpy as np
import torch

import minifw
from tests.ops.table.entry import DEVICE, ONCE, Entry, Sample, exactly, index, inf, nan, refuses, t
from tests.oracle import values

# From the batch, block, row, column and lane to an element's index.
PLACES = {
    "NCHW": lambda n, c, h, w, k: (n, c, h, w),
    "NHWC": lambda n, c, h, w, k: (n, h, w, c),
    "CHWN4": lambda n, c, h, w, k: (c, h, w, n, k),
    "NHWCD4": lambda n, c, h, w, k: (n, h, c, w, k),
    **{f"NCHW{lanes}": lambda *place: place for lanes in (4, 8, 32, 64)},
}


def relayout(x, src, dst, channels=None):
    old, new = (int(name.lstrip("NCHWD") or 1) for name in (src, dst))
    sizes = dict(zip(PLACES[src](*"nchwk"), x.shape, strict=True))
    if sizes.get("k", 1) != old:
        raise RuntimeError("the lanes do not match the format")
    batch, blocks, height, width = map(sizes.get, "nchw")
    count = blocks * old if channels is None else channels
    numbers = np.arange(x.numel()).reshape(x.shape)
    sources = np.full(PLACES[dst](batch, math.ceil(count / new), height, width, new), x.numel())
    for n, c, h, w in np.ndindex(batch, count, height, width):
        source = numbers[PLACES[src](n, c // old, h, w, c % old)]
        sources[PLACES[dst](n, c // new, h, w, c % new)] = source
    return torch.cat([x.flatten(), x.new_zeros(1)])[torch.tensor(sources)]


def pack_params(tensors, align=1):
    flat, offsets = tensors[0].new_zeros(0), []
    for x in tensors:
        while len(flat) % align:
            flat = torch.cat([flat, flat.new_zeros(1)])
        offsets.append((len(flat), len(flat) + x.numel()))
        flat = torch.cat([flat, x.flatten()])
    return flat, offsets


def unpack_params(flat, offsets, shapes):
    return [flat[slice(*ends)].view(shape) for ends, shape in zip(offsets, shapes, strict=True)]


def add_update(dest, delta, alpha=1, beta=1, bias=0):
    return (alpha * dest + beta * delta.expand_as(dest) + bias).detach()


def on_a_copy(dest, *args, **kwargs):
    target = dest.detach().clone()
    assert minifw.utils.add_update_(target, *args, **kwargs) is target
    return target


def check_non_finite(tensors, scale=1.0):
    found = any(not np.isfinite(values(x)).all() for x in tensors)
    return torch.tensor(found), *(torch.where(x.isfinite(), x * scale, x).detach() for x in tensors)


def on_copies(tensors, *args):
    copies = [x.detach().clone() for x in tensors]
    return minifw.utils.check_non_finite(copies, *args), *copies


def checksum(x):
    data = values(x).tobytes()
    words = [int.from_bytes(data[i : i + 4], "little") for i in range(0, len(data) - 3, 4)]
    total = sum(position * word for position, word in enumerate(words, 1))
    return total % 2**32, int.from_bytes(data[-4:], "little")


def max_tensor_diff(a, b):
    a, b = (values(x).astype(np.float64) for x in (a, b))
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return inf
    return float(np.max(abs(a - b) / np.maximum(np.minimum(abs(a), abs(b)), 1), initial=0))


SPECIAL = exactly([1.5, inf, -inf, nan, 3e38])
ENTRIES = [
    Entry(
        "utils.add_update_",
        [Sample(t(3, 8), t(8), 2, beta=-3, bias=1), Sample(t(3, 8), t(8), 0.9, 0.1, only=ONCE)],
        ("float32", "int32"),
        [
            refuses(RuntimeError, "cannot grow", t(3), t(2, 3)),
            refuses(RuntimeError, "can't be cast", index(3, 3), index(3, 3), 0.5, own=True),
        ],
        call=on_a_copy,
        oracle=add_update,
    ),
    Entry(
        "utils.relayout",
        [
            Sample(t(2, 5, 3, 7), "NCHW", "NCHW4"),
            Sample(t(2, 3, 5, 2, 4), "CHWN4", "NHWC", channels=6, only=ONCE),
            Sample(t(2, 3, 5, 8), "NHWC", "NHWCD4", only=ONCE),
            Sample(t(1, 1, 2, 3, 32), "NCHW32", "NCHW8", 9, only=ONCE),
            Sample(t(2, 1, 3, 1), "NCHW", "NHWC", only=ONCE),
        ],
        ("float32", "float64"),
        [
            refuses(ValueError, "no format 'NCHW3'", t(1, 1, 1, 1), "NCHW", "NCHW3", own=True),
            refuses(RuntimeError, r"\(N, C, H, W, 8\)", t(1, 1, 1, 1, 4), "NCHW8", "NCHW"),
            refuses(ValueError, "5 of 4", t(1, 1, 1, 1, 4), "NCHW4", "NCHW", 5, own=True),
        ],
        oracle=relayout,
        composite=True,
    ),
    Entry(
        "utils.pack_params",
        [Sample([t(2, 3), t(), t(4), t(5)], align=4), Sample([t(2, 3), t(0), t(5)], only=ONCE)],
        ONCE,
        [
            refuses(RuntimeError, "one dtype", [t(2), index(2, 2)], own=True),
            refuses(ValueError, "align=0", [t(2)], 0, own=True),
            refuses(ValueError, "0 tensors", [], own=True),
        ],
        oracle=pack_params,
        composite=True,
    ),
    Entry(
        "utils.unpack_params",
        [Sample(t(15), [(0, 6), (8, 9), (9, 13)], [(2, 3), (), (4,)])],
        ("float32", "float64"),
        [
            refuses(RuntimeError, "do not fill", t(8), [(0, 6)], [(2, 2)]),
            refuses(RuntimeError, "at most 8", t(8), [(4, 10)], [(6,)]),
        ],
        oracle=unpack_params,
        composite=True,
    ),
    Entry(
        "utils.check_non_finite",
        [
            Sample([t(3, 8), t(5)], 0.25),
            Sample([t(5), SPECIAL], -0.5),
            Sample([exactly([3e38] * 5)], 2.0),
            Sample([exactly([1, 2, 3, 4, nan])]),
        ],
        ONCE,
        [refuses(RuntimeError, "tensor 1 must be floating", [t(2), index(2, 2)], own=True)],
        call=on_copies,
        oracle=check_non_finite,
        composite=True,
    ),
    Entry(
        "utils.checksum",
        [Sample(t(3, 7, low=-100, high=100)), Sample(t(3, low=1, high=9), only=("int8",))],
        ("int8", "float32", "bool"),
        oracle=checksum,
        composite=True,
        waits=True,
    ),
    Entry(
        "utils.max_tensor_diff",
        [
            Sample(t(3, 7, low=-9, high=9), t(3, 7)),
            Sample(SPECIAL, SPECIAL),
            Sample(exactly([inf, 1, 2]), t(3)),
        ],
        ONCE,
        [refuses(RuntimeError, "shapes must match", t(3), t(1), own=True)],
        oracle=max_tensor_diff,
        composite=True,
        waits=True,
    ),
    Entry(
        "utils.sleep",
        [Sample(0.001, DEVICE)],
        ONCE,
        [refuses(ValueError, "seconds must be", x, DEVICE, own=True) for x in (-1, nan, inf)],
        oracle=lambda seconds, device: None,
    ),
]
