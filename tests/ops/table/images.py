"""Convolution, batch norm and pooling. The oracles work in float64 where PyTorch would round."""

import functools

import torch
from torch.nn import functional as F

from tests.ops.table.entry import (
    FLOATS,
    ONCE,
    Entry,
    Sample,
    exactly,
    inf,
    nan,
    positive,
    refuses,
    t,
)
from tests.ops.table.fused import ACTIVATIONS

ACTS = {**ACTIVATIONS, "relu6": F.relu6, "sigmoid": torch.sigmoid, "tanh": torch.tanh}
ACTS["hardswish"] = F.hardswish
WIDE = ("float32", "float64")
MASTER = {"dtype": "float32"}


def in_float64(function):
    """Evaluate in float64, and round the result to the first argument's type."""

    @functools.wraps(function)
    def widened(x, *args, **kwargs):
        if any(torch.is_tensor(y) and y.dtype not in (x.dtype, torch.float32) for y in args):
            return function(x, *args, **kwargs)  # which refuses
        wide = (y.double() if torch.is_tensor(y) else y for y in (x, *args))
        return function(*wide, **kwargs).to(x.dtype)

    return widened


def with_channels(function):
    """Given no channels, PyTorch drops a convolution's output ones too, or fails in backward."""

    def checked(x, *args, **kwargs):
        if x.ndim > 2 and x.shape[1] == 0:
            raise RuntimeError("no channels")
        return function(x, *args, **kwargs)

    return checked


def small(*shape, **options):
    """Values whose sums of products stay near one, where the tolerance is absolute."""
    return t(*shape, low=-0.5, high=0.5, **options)


def conv2d_bias_act(x, weight, bias=None, residual=None, act="relu", split_channels=None, **conv):
    z = F.conv2d(x.double(), weight.double(), None if bias is None else bias.double(), **conv)
    y = ACTS[act](z if residual is None else z + residual).to(x.dtype)
    return y if split_channels is None else y.split(split_channels, 1)


def conv2d_inception(x, weights, biases, pool="avg", count_include_pad=False, act="relu"):
    def stage(i, images, **conv):
        return conv2d_bias_act(images, weights[i], biases[i], act=act, **conv)

    average = functools.partial(F.avg_pool2d, count_include_pad=count_include_pad)
    pooled = (average if pool == "avg" else F.max_pool2d)(x, 3, 1, 1)
    a, rest = stage(1, x).tensor_split([-2 * weights[2].shape[1]], 1)
    b, last = stage(2, rest, padding=1, groups=2).tensor_split([-weights[3].shape[1]], 1)
    return torch.cat([stage(0, pooled), a, b, stage(3, last, padding=1)], 1)


def conv2d_bn_stats(x, weight, in_scale=None, in_bias=None, **conv):
    u = x
    if in_scale is not None:
        u = (x.double() * in_scale[:, None, None] + in_bias[:, None, None]).relu().to(x.dtype)
    y = conv2d_bias_act(u, weight, act=None, **conv)
    wide = torch.promote_types(x.dtype, torch.float32)
    return y, *(z.sum((0, 2, 3)).to(wide) for z in (y.double(), y.double() ** 2))


def batch_norm_add_act(
    x,
    residual,
    mean,
    variance,
    weight=None,
    bias=None,
    training=False,
    momentum=0.1,
    act="relu",
    eps=1e-5,
):
    wide = [None if y is None else y.double() for y in (x, mean, variance, weight, bias)]
    z = F.batch_norm(*wide, training, momentum, eps)
    return ACTS[act](z if residual is None else z + residual).to(x.dtype)


def batch_norm_act(x, *args, **kwargs):
    return batch_norm_add_act(x, None, *args, **kwargs)


def running(channels, **options):
    return t(channels, constant=True, **options), positive(channels, constant=True, **options)


def filters(*shapes):
    return [small(*shape) for shape in shapes]


INCEPTION = (
    filters((2, 3, 1, 1), (7, 3, 1, 1), (6, 2, 3, 3), (2, 4, 3, 3)),
    filters((2,), (7,), (6,), (2,)),
)
IMAGES = t(2, 3, 5, 6)
EDGES = exactly([[[1.0, 1.0, nan, 0.0, -inf, -inf], [1.0, 0.0, 2.0, nan, -inf, -inf]]])

CONVOLUTIONS = [
    Entry(
        "F.conv2d",
        [
            Sample(t(2, 3, 5, 6), small(4, 3, 3, 3), t(4), padding=1),
            Sample(t(2, 4, 7, 6), small(6, 2, 3, 2), None, (2, 1), (1, 2), (1, 2), 2, only=WIDE),
            Sample(t(3, 5, 6), small(6, 1, 2, 3), t(6), padding="same", groups=3, only=WIDE),
            Sample(t(1, 3, 5, 6), small(4, 3, 1, 1), stride=3, padding="valid", only=WIDE),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "has 3 channels, but weight", IMAGES, t(4, 6, 3, 3)),
            refuses(RuntimeError, "does not fit", IMAGES, t(4, 3, 6, 3)),
            refuses(RuntimeError, r"expected an input of \(N, C, H, W\)", t(5, 6), t(4, 3, 3, 3)),
            refuses(RuntimeError, "the weight must be", IMAGES, t(4, 3, 3)),
            refuses(RuntimeError, "divide the 4", IMAGES, t(4, 1, 3, 3), groups=3),
            refuses(RuntimeError, "same dtype", IMAGES, t(4, 3, 3, 3, dtype="float64")),
            refuses(RuntimeError, "bias has shape", IMAGES, t(4, 3, 3, 3), t(3)),
            refuses(RuntimeError, "stride must be", IMAGES, t(4, 3, 3, 3), stride=0),
            refuses(RuntimeError, "padding must be", IMAGES, t(4, 3, 3, 3), padding=-1),
            refuses(RuntimeError, "padding must be", IMAGES, t(4, 3, 3, 3), padding="full"),
            refuses(RuntimeError, "stride of 1", IMAGES, t(4, 3, 3, 3), None, 2, "same"),
            refuses(TypeError, "must be an int", IMAGES, t(4, 3, 3, 3), stride=1.5),
        ],
        oracle=with_channels(in_float64(F.conv2d)),
    ),
    Entry(
        "F.conv1d",
        [
            Sample(t(2, 3, 9), small(4, 3, 3), t(4), 2, 1),
            Sample(t(4, 9), small(6, 2, 2), padding="same", dilation=3, groups=2, only=WIDE),
        ],
        FLOATS,
        [refuses(RuntimeError, r"\(N, C, L\)", IMAGES, t(4, 3, 3))],
        oracle=with_channels(in_float64(F.conv1d)),
    ),
    Entry(
        "F.unfold",
        [Sample(IMAGES, (2, 3), 1, 1, 2), Sample(t(3, 5, 6), 2, dilation=2)],
        WIDE,
        [refuses(RuntimeError, "does not fit", IMAGES, 7)],
    ),
    Entry(
        "F.fold",
        [
            Sample(t(2, 18, 9), (5, 6), (2, 3), 1, 1, 2),
            Sample(t(8, 12), (5, 6), 2, dilation=2),
            Sample(t(2, 12, 4), (4, 6), (2, 3), stride=(2, 3)),
            Sample(t(2, 12, 4), (5, 6), (2, 3), stride=(2, 3)),
        ],
        WIDE,
        [refuses(RuntimeError, r"\(N, C \* 4, 20\)", t(2, 8, 19), (5, 6), 2)],
    ),
    Entry(
        "F.conv2d_bias_act",
        [
            Sample(IMAGES, small(4, 3, 3, 3), t(4), t(2, 4, 5, 6), "tanh", padding=1),
            Sample(IMAGES, small(4, 3, 3, 3), t(4), split_channels=[1, 3], stride=2),
            Sample(IMAGES, t(4, 3, 2, 2), t(4, low=2, high=6), act="relu6", only=WIDE),
            Sample(IMAGES, small(4, 3, 3, 3), act="sigmoid", only=WIDE),
            Sample(t(2, 3, 5, 6, constant=True), small(4, 3, 1, 1), None, t(2, 4, 5, 6), None),
        ],
        FLOATS,
        [
            refuses(ValueError, "act must be", IMAGES, t(4, 3, 3, 3), act="gelu", own=True),
            refuses(RuntimeError, "residual has", IMAGES, t(4, 3, 3, 3), None, IMAGES, own=True),
            refuses(RuntimeError, "add up", IMAGES, t(4, 3, 3, 3), split_channels=[1], own=True),
            refuses(RuntimeError, "expected x of", t(3, 5, 6), t(4, 3, 3, 3), own=True),
        ],
        oracle=conv2d_bias_act,
    ),
    Entry(
        "F.conv2d_inception",
        [
            Sample(t(2, 3, 5, 5), *INCEPTION, act="tanh"),
            Sample(t(2, 3, 5, 5), *INCEPTION, "max", only=WIDE),
            Sample(t(2, 3, 5, 5), *INCEPTION, "avg", True, only=WIDE),
        ],
        FLOATS,
        [
            refuses(ValueError, "pool must be", IMAGES, *INCEPTION, "sum", own=True),
            refuses(RuntimeError, "four weights", IMAGES, INCEPTION[0][:3], INCEPTION[1], own=True),
            refuses(
                RuntimeError,
                "make only",
                IMAGES,
                [*INCEPTION[0][:3], t(2, 9, 3, 3)],
                INCEPTION[1],
                own=True,
            ),
        ],
        oracle=conv2d_inception,
    ),
    Entry(
        "F.conv2d_bn_stats",
        [
            Sample(small(2, 3, 5, 6), small(4, 3, 3, 3), small(3), small(3), padding=1),
            Sample(small(2, 3, 5, 6), small(4, 3, 1, 1), stride=2, only=WIDE),
        ],
        FLOATS,
        [refuses(RuntimeError, "in_scale has shape", IMAGES, t(4, 3, 3, 3), t(4), own=True)],
        oracle=with_channels(conv2d_bn_stats),
    ),
]

BATCH_NORMS = [
    Entry(
        "F.batch_norm",
        [
            Sample(t(4, 3, 2, 6), None, None, t(3), t(3), True),
            Sample(t(4, 3, 2, 6), *running(3), t(3), t(3), eps=0.1, only=WIDE),
            Sample(t(7, 5), None, None, training=True, only=WIDE),
            Sample(t(2, 3, 2, 1, 3, constant=True), None, None, t(3), None, True, only=WIDE),
            Sample(t(4, 8), *running(8, **MASTER), *[t(8, **MASTER)] * 2, only=["bfloat16"]),
        ],
        FLOATS,
        [
            refuses(ValueError, "more than 1 value", t(1, 3), None, None, training=True),
            refuses(RuntimeError, "needed unless training", t(4, 3), None, None),
            refuses(ValueError, "or neither", t(4, 3), t(3), None, training=True),
            refuses(RuntimeError, "running_mean has shape", t(4, 3), *running(4)),
            refuses(
                RuntimeError, "Cast with", t(4, 3), *running(3), t(3, dtype="float64"), own=True
            ),
            refuses(ValueError, "eps must", t(4, 3), *running(3), eps=-1.0),
            refuses(RuntimeError, r"\(N, C, ...\)", t(3), *running(3), own=True),
        ],
        oracle=functools.partial(batch_norm_act, act=None),
        takes_0d=False,
    ),
    Entry(
        "F.batch_norm_act",
        [
            Sample(t(4, 3, 2, 6), None, None, t(3), t(3), True),
            Sample(t(7, 8), *running(8), t(8), t(8), only=WIDE),
            Sample(t(2, 3, 5), None, None, t(3), t(3), True, act="gelu", only=WIDE),
            Sample(t(2, 3, 5), None, None, t(3), t(3), True, act="sigmoid", only=WIDE),
        ],
        FLOATS,
        [refuses(ValueError, "act must be", t(4, 3), *running(3), act="swish", own=True)],
        oracle=batch_norm_act,
        takes_0d=False,
    ),
    Entry(
        "F.batch_norm_add_act",
        [
            Sample(t(4, 3, 2, 6), t(4, 3, 2, 6), None, None, t(3), t(3), True),
            Sample(t(7, 8), t(7, 8), *running(8), t(8), t(8), only=WIDE),
            Sample(t(7, 5), t(7, 5), None, None, t(5), t(5), True, act="silu", only=WIDE),
            Sample(t(7, 5), t(7, 5), None, None, training=True, act=None, only=WIDE),
            Sample(t(7, 5), t(7, 5, constant=True), None, None, training=True, only=WIDE),
        ],
        FLOATS,
        [refuses(RuntimeError, "residual has shape", t(4, 3), t(3), *running(3), own=True)],
        oracle=batch_norm_add_act,
        takes_0d=False,
    ),
]

POOLS = [
    Entry(
        "F.max_pool2d",
        [
            Sample(IMAGES, 3, 2, 1),
            Sample(t(3, 7, 6), (2, 3), (3, 1), (1, 0), (2, 1), True, True, only=WIDE),
            Sample(t(2, 3, 5, 5), 2, ceil_mode=True, padding=1, only=WIDE),
            Sample(EDGES, 2, return_indices=True, only=ONCE),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "at most half", IMAGES, 2, padding=2),
            refuses(RuntimeError, "does not fit", IMAGES, 6),
            refuses(RuntimeError, "kernel_size must be", IMAGES, (2, 2, 2)),
            refuses(RuntimeError, "floating", t(3, 4, 4, dtype="int64"), 2, own=True),
        ],
    ),
    Entry(
        "F.max_pool1d",
        [Sample(t(2, 3, 9), 3, 2, 1), Sample(t(3, 9), 2, 3, 0, 2, True, True, only=WIDE)],
        FLOATS,
    ),
    Entry(
        "F.avg_pool2d",
        [
            Sample(IMAGES, 3, 2, 1),
            *(
                Sample(t(3, 7, 6), (2, 3), (3, 2), 1, True, counts, only=WIDE)
                for counts in (True, False)
            ),
            Sample(IMAGES, 2, ceil_mode=True, divisor_override=3, only=WIDE),
            Sample(EDGES, 2, only=ONCE),
        ],
        FLOATS,
        [refuses(RuntimeError, "divisor_override", IMAGES, 2, divisor_override=0)],
    ),
    Entry(
        "F.avg_pool1d",
        [Sample(t(2, 3, 9), 3, 2, 1), Sample(t(3, 9), 4, 2, 1, True, False, only=WIDE)],
        FLOATS,
    ),
    Entry(
        "F.adaptive_avg_pool2d",
        [
            Sample(IMAGES, (3, 4)),
            *(Sample(IMAGES, size, only=WIDE) for size in (1, (None, 13))),
            Sample(t(3, 9, 8), 1, only=WIDE),
        ],
        FLOATS,
        [refuses(RuntimeError, "output_size must be", IMAGES, -1)],
        oracle=with_channels(F.adaptive_avg_pool2d),
    ),
    Entry(
        "F.adaptive_max_pool2d",
        [
            Sample(IMAGES, (3, 4), True),
            Sample(t(3, 5, 6), (None, 13), only=ONCE),
            Sample(EDGES, (1, 4), True, only=ONCE),
        ],
        WIDE,
        oracle=with_channels(F.adaptive_max_pool2d),
    ),
    Entry(
        "F.adaptive_max_pool1d",
        [Sample(t(2, 3, 9), 4, True)],
        ONCE,
        oracle=with_channels(F.adaptive_max_pool1d),
        composite=True,
    ),
    Entry(
        "F.adaptive_avg_pool1d",
        [Sample(t(2, 3, 9), 4), Sample(t(3, 9), 1, only=WIDE)],
        FLOATS,
        oracle=with_channels(F.adaptive_avg_pool1d),
    ),
]

ENTRIES = [
    *CONVOLUTIONS,
    *BATCH_NORMS,
    *POOLS,
    Entry(
        "F.relu6",
        [Sample(t(3, 8, high=8)), Sample(exactly([0.0, 6.0, inf, -inf]), only=ONCE)],
        FLOATS,
    ),
]
