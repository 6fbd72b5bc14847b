"""`quant`. PyTorch judges the ops that it has, and loops over Python numbers the rest."""

import math
from fractions import Fraction

import numpy as np
import torch

from tests.ops.table.entry import (
    ONCE,
    Attribute,
    Entry,
    Input,
    Sample,
    exactly,
    index,
    inf,
    refuses,
    t,
)
from tests.oracle import values

UINT8, INT8, INT32, FLOAT32 = map(Attribute, ("uint8", "int8", "int32", "float32"))
TIES = exactly([-2.25, -2.125, -2, -0.75, -0.25, 0.25, 0.75, 1.5, 1.625, 1.75, 1.875, inf, -inf])
LOW, HIGH = -(2**31), 2**31 - 1


def rough(*args, **kwargs):
    """A staircase has no finite differences: the oracle holds the gradient's formula."""
    return Sample(*args, smooth=False, **kwargs)


def scales(*shape, **options):
    return Input(shape, low=0.2, high=0.6, **options)


def whole(*shape, dtype=None, size=100):
    return Input(shape, dtype, -size, size)


def each(function, dtype, *operands):
    """`function` of Python numbers, at every place of the broadcast operands."""
    arrays = np.broadcast_arrays(*(values(x) if torch.is_tensor(x) else x for x in operands))
    rows = zip(*(x.astype(object).flat for x in arrays), strict=True)
    return torch.tensor([function(*row) for row in rows], dtype=dtype).reshape(arrays[0].shape)


def clamp(value, low, high):
    return min(max(value, low), high)


def per_channel(x, scale, *rest):
    """PyTorch's own check of the zero points fails where there are no channels."""
    return torch.fake_quantize_per_channel_affine(x, scale, *rest) if scale.numel() else x.clone()


class ByFormula(torch.autograd.Function):
    """`formula(x, parameter, zero_point)` gives y, dy/dx and dy/dparameter."""

    @staticmethod
    def forward(ctx, formula, x, parameter, zero_point):
        if not x.is_floating_point() or (x + parameter).shape != x.shape:
            raise RuntimeError("the parameter must broadcast to floats")
        y, *ctx.slopes = (
            each(lambda *row, i=i: formula(*row)[i], torch.float64, x, parameter, zero_point)
            for i in range(3)
        )
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return None, grad * ctx.slopes[0], grad * ctx.slopes[1], None


def tqt(x, log2_scale, qmin, qmax):
    def formula(x, log2_scale, _):
        s = 2**log2_scale
        v = x / s
        r, inside = round(clamp(v, qmin, qmax)), qmin - 0.5 <= v <= qmax + 0.5
        return r * s, inside, s * math.log(2) * (r - v if inside else r)

    return ByFormula.apply(formula, x, log2_scale, 0)


def lsq(x, scale, qmin, qmax, zero_point=0, grad_scale=1.0):
    def formula(x, s, z):
        v = x / s + z
        r, inside = round(clamp(v, qmin, qmax)), qmin <= v <= qmax
        return (r - z) * s, inside, grad_scale * (r - v if inside else r - z)

    return ByFormula.apply(formula, x, scale, zero_point)


def saturate(value, dtype):
    return clamp(value, torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def shifted(x, k):
    magnitude = math.floor(abs(x) / Fraction(2) ** k + Fraction(1, 2))
    return -magnitude if x < 0 else magnitude


def high_product(a, b, dtype):
    bits = torch.iinfo(dtype).bits
    return saturate((a * b + 2 ** (bits - 2)) >> (bits - 1), dtype)


def elemwise(fn, inputs, scales, zero_points, out_scale, out_zero_point, dtype):
    grids = zip(inputs, scales, zero_points, strict=True)
    levels = fn(*((q.long() - z).float() * s for q, s, z in grids)) / out_scale
    return each(lambda y: saturate(round(y) + out_zero_point, dtype), dtype, levels)


def mul_add(a, b, c, dtype):
    def one(a, b, c):
        return a * b + c if dtype.is_floating_point else saturate(round(a * b + c), dtype)

    return each(one, dtype, a, b, c)


def round_shift(x, k, dtype):
    return each(lambda x, k: saturate(shifted(x, k), dtype), dtype, x, k)


def rmulh(a, b):
    return each(lambda x, y: high_product(x, y, a.dtype), a.dtype, a, b)


def requantize(x, bias, mult, k, lo, hi):
    def one(value, bias, mult, k):
        product = high_product(saturate(value + bias, x.dtype), mult, x.dtype)
        return clamp(shifted(product, k), lo, hi)

    return each(one, torch.int8, x, bias, mult, k)


def exact(*args):
    return Sample(*args, only=("int32",))


def gated(x, y):
    return (x + y).relu()


GRID = scales(3, dtype="float32", constant=True), index(4, 3, dtype="int32")
PAIR = [whole(3, 8), whole(8, dtype="uint8")]
EXTREMES = exactly([[LOW], [HIGH], [-6], [6], [-1], [1], [0]], "int32")
ENTRIES = [
    Entry(
        "quant.fake_quantize_per_tensor_affine",
        [
            rough(t(3, 8), 0.3, 1, -4, 3),
            rough(TIES, 0.5, 0, -4, 3, only=ONCE),
            rough(t(3, 8), scales(1, constant=True), index(3, 1, dtype="int32"), 0, 7, only=ONCE),
        ],
        ("float32", "bfloat16"),
        [
            refuses(RuntimeError, "is above", t(3), 0.1, 0, 3, -4),
            refuses(RuntimeError, "between -4 and 3", t(3), 0.1, 4, -4, 3),
            refuses(RuntimeError, "floating point", index(3, 3), 0.1, 0, -4, 3),
            refuses(ValueError, "positive number", t(3), 0.0, 0, -4, 3, own=True),
            refuses(RuntimeError, "one element", t(3), *GRID, -4, 3, own=True),
        ],
        oracle=torch.fake_quantize_per_tensor_affine,
    ),
    Entry(
        "quant.fake_quantize_per_channel_affine",
        [rough(t(2, 3, 8), *GRID, 1, -4, 3)],
        ("float32", "bfloat16"),
        [
            refuses(RuntimeError, "each index of axis 0", t(2, 3), *GRID, 0, -4, 3),
            refuses(RuntimeError, "must hold integers", t(3), GRID[0], t(3), 0, -4, 3, own=True),
        ],
        oracle=per_channel,
    ),
    Entry(
        "quant.tqt",
        [rough(t(3, 8), t(3, 1, low=-2, high=-1), -4, 3), rough(TIES, exactly(-1.0), -4, 3)],
        ONCE,
        [refuses(RuntimeError, "must broadcast to x", t(3), t(3, 1), -4, 3)],
        oracle=tqt,
    ),
    Entry(
        "quant.lsq",
        [
            rough(t(3, 8), scales(3, 1), 0, 7, 3, grad_scale=0.25),
            rough(TIES, exactly(0.5), -4, 3, only=ONCE),
            rough(t(8, 3), scales(3, dtype="float32"), 0, 7, GRID[1], only=("bfloat16",)),
        ],
        ("float32", "bfloat16"),
        [
            refuses(RuntimeError, "must broadcast to x", t(3), scales(3, 1), -4, 3),
            refuses(TypeError, "scale must be a Tensor", t(3), 0.5, -4, 3, own=True),
            refuses(TypeError, "not None", t(3), None, -4, 3, own=True),
        ],
        oracle=lsq,
    ),
    Entry(
        "quant.elemwise",
        [Sample(gated, PAIR, [0.5, 0.125], [-3, 90], 0.25, 110, UINT8)],
        ("int8",),
        [
            refuses(ValueError, "1 scales", gated, PAIR, [1], [0, 0], 1, 0, INT8, own=True),
            refuses(RuntimeError, "float32", abs, [t(3)], [1], [0], 1, 0, INT8, own=True),
        ],
        oracle=elemwise,
        composite=True,
    ),
    Entry(
        "quant.mul_add",
        [
            Sample(whole(3, 8), t(8, dtype="float32"), 0.5, INT8),
            exact(EXTREMES, exactly([LOW, HIGH, 1, -1], "int32"), -1, INT32),
            exact(exactly(2**24 + 1, "int32"), exactly([1, 3], "float32"), -(2**24), FLOAT32),
        ],
        ("int32",),
        [refuses(RuntimeError, "not minifw.int64", index(3, 3), 1, 1, INT8, own=True)],
        oracle=mul_add,
        composite=True,
    ),
    Entry(
        "quant.round_shift",
        [
            Sample(whole(3, 8, size=900), 2, INT8),
            exact(EXTREMES, exactly([-70, -31, -3, 0, 1, 2, 31, 32, 33, 70], "int32"), INT32),
        ],
        ("int32",),
        [refuses(TypeError, "k, unless", whole(3, dtype="int8"), 1.5, INT8, own=True)],
        oracle=round_shift,
    ),
    Entry(
        "quant.rmulh",
        [
            Sample(whole(3, 8), whole(8), only=("int8",)),
            exact(EXTREMES, exactly([LOW, HIGH, 2**30, -(2**29)], "int32")),
        ],
        ("int8", "int32"),
        [refuses(ValueError, "within minifw.int8", whole(3, dtype="int8"), 128, own=True)],
        oracle=rmulh,
        composite=True,
    ),
    Entry(
        "quant.requantize",
        [
            Sample(whole(3, 8, size=5000), whole(8), whole(8, size=HIGH), 4, -100, 90),
            exact(exactly(100, "int32"), EXTREMES, HIGH, 24, -128, 127),
        ],
        ("int32",),
        [refuses(ValueError, "within int8", whole(3, dtype="int32"), 0, 1, 1, 0, 255, own=True)],
        oracle=requantize,
        composite=True,
    ),
]
