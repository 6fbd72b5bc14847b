"""Rectifiers, pointwise losses, and the layers that are compositions."""

import torch

from tests.ops.table.entry import ONCE, Entry, Sample, exactly, inf, positive, refuses, t
from tests.ops.table.fused import dropout

REAL = ("float32", "bfloat16", "float64")
WIDE = ("float32", "float64")
KINKS = exactly([-90, -1, 0, 30, 90])
INTEGER = refuses(RuntimeError, "floating", t(3, dtype="int64"))
IMAGES = t(2, 4, 3, 5)
BAD_REDUCTION = refuses(ValueError, "reduction", t(3), t(3), reduction="max")
BAD_TARGET = refuses(ValueError, "input's shape", t(3, 1), t(3))


def chances(*shape, **options):
    return t(*shape, low=0.1, high=0.9, **options)


def reductions(*args, **kwargs):
    return [Sample(*args, reduction=name, **kwargs) for name in ("mean", "none", "sum")]


def dropout2d(x, p=0.5, training=True):
    if x.ndim < 2:
        return torch.nn.functional.dropout2d(x, p, training)
    return x * dropout(x.new_ones(x.shape[:2] + (1,) * (x.ndim - 2)), p) if training else x


def fast_tanh(x):
    return x * (27 + x * x) / (27 + 9 * x * x)


ENTRIES = [
    Entry("F.leaky_relu", [Sample(t(3, 8), 0.2), Sample(KINKS)], REAL, [INTEGER]),
    Entry("F.elu", [Sample(t(3, 8), alpha=0.5), Sample(KINKS)], REAL, [INTEGER]),
    Entry("F.logsigmoid", [Sample(t(3, 8)), Sample(KINKS)], REAL, [INTEGER]),
    Entry("F.softplus", [Sample(t(3, 8), 2, 3), Sample(KINKS)], REAL, [INTEGER]),
    Entry(
        "F.hardswish",
        [Sample(t(3, 8, low=-4, high=4)), Sample(exactly([-90, -3, 0, 3, 90]), only=ONCE)],
        WIDE,
        [INTEGER],
    ),
    Entry(
        "F.fast_tanh",
        [Sample(t(3, 8, low=-4, high=4))],
        ["float64"],
        oracle=fast_tanh,
        composite=True,
    ),
    Entry("F.l1_loss", reductions(t(3, 4), t(3, 4)), WIDE, [BAD_REDUCTION]),
    Entry(
        "F.smooth_l1_loss",
        [*reductions(t(3, 4), t(3, 4)), *(Sample(t(8), t(8), beta=x) for x in (0.0, 2.0))],
        REAL,
        [refuses(RuntimeError, "negative", t(3), t(3), beta=-1.0)],
    ),
    Entry(
        "F.binary_cross_entropy",
        [
            *reductions(chances(3, 4), chances(3, 4)),
            Sample(chances(3, 4), chances(3, 4, constant=True), positive(4, constant=True)),
            Sample(exactly([0, 0, 1, 1]), exactly([0, 1, 0, 1], constant=True), only=["float32"]),
        ],
        WIDE,
        [BAD_TARGET],
    ),
    Entry(
        "F.binary_cross_entropy_with_logits",
        [
            *reductions(t(3, 4), chances(3, 4)),
            Sample(
                t(3, 4),
                chances(3, 4),
                positive(3, 1, constant=True),
                pos_weight=positive(4, constant=True),
            ),
            Sample(KINKS, exactly([1, 0, 1, 1, 0]), reduction="none"),
        ],
        REAL,
        [BAD_TARGET],
    ),
    Entry(
        "F.kl_div",
        [
            *reductions(t(3, 4), chances(3, 4)),
            Sample(t(3, 4), t(3, 4), reduction="batchmean", log_target=True),
            Sample(t(3), exactly([0, 0.5, 0.5], constant=True), reduction="sum"),
        ],
        WIDE,
        [BAD_REDUCTION],
    ),
    Entry(
        "F.normalize",
        [
            Sample(t(3, 4), dim=-1),
            Sample(t(3, 4), 1, 0),
            Sample(t(3, 4), inf),
            Sample(exactly([[0, 0], [3, 4]]), eps=0.5),
        ],
        REAL,
    ),
    Entry(
        "F.cosine_similarity",
        [Sample(t(3, 4), t(3, 4), -1), Sample(t(2, 4, 1), t(4, 3)), Sample(t(3, 4), t(3, 1))],
        WIDE,
    ),
    Entry(
        "F.group_norm",
        [
            Sample(t(3, 8), 2, t(8), t(8)),
            Sample(IMAGES, 2, t(4), t(4)),
            Sample(t(3, 6), 2, eps=0.1),
            Sample(t(2, 3, 4), 1, t(3)),
        ],
        WIDE,
        [
            refuses(RuntimeError, "divisible", IMAGES, 3),
            refuses(RuntimeError, "vectors of 4", IMAGES, 2, t(2)),
        ],
    ),
    Entry(
        "F.dropout2d",
        [Sample(IMAGES, 0.3), Sample(t(2, 4, 3))],
        REAL,
        [refuses(ValueError, "between 0 and 1", IMAGES, 1.5)],
        oracle=dropout2d,
        takes_0d=False,
    ),
    Entry(
        "F.conv_transpose2d",
        [
            Sample(IMAGES, t(4, 6, 4, 4), t(6), 2, 1),
            Sample(IMAGES, t(4, 3, 2, 3), None, (2, 3), (0, 2), (1, 2), 2),
            Sample(t(4, 3, 3), t(4, 2, 2, 2), output_padding=(2, 1), dilation=3),
            Sample(t(2, 4, 1, 1), t(4, 2, 4, 4)),
        ],
        REAL,
        [
            refuses(RuntimeError, "4 channels", IMAGES, t(3, 4, 2, 2)),
            refuses(RuntimeError, "output_padding", IMAGES, t(4, 2, 2, 2), output_padding=1),
            refuses(RuntimeError, "not empty", IMAGES, t(4, 2, 2, 2), padding=3),
        ],
    ),
    Entry("F.conv_transpose1d", [Sample(t(2, 4, 5), t(4, 3, 3), t(6), 2, 1, 1, 2)], WIDE),
]
