"""Products, activations, norms and losses."""

from tests.ops.table.entry import (
    FLOATS,
    ONCE,
    Attribute,
    Entry,
    Sample,
    exactly,
    index,
    inf,
    nan,
    positive,
    refuses,
    t,
)

MULTIPLIABLE = (*FLOATS, "int64")
WIDE = ("float32", "float64")


def small(*shape):
    """Keeps a sum of products near one, the scale that tolerances assume."""
    return t(*shape, low=-1, high=1)


def equation(text, *shapes):
    return Sample(text, *(small(*shape) for shape in shapes))


MATMUL_SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4,)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((1, 1), (1, 1)),
    ((2, 3, 0), (2, 0, 4)),
    ((0, 3, 4), (0, 4, 2)),
]

PRODUCTS = [
    Entry(
        "matmul",
        [Sample(small(*a), small(*b)) for a, b in MATMUL_SHAPES],
        MULTIPLIABLE,
        [
            refuses(RuntimeError, "cannot be multiplied", t(2, 3), t(2, 3)),
            refuses(RuntimeError, "do not broadcast", t(2, 3, 3), t(4, 3, 3)),
            refuses(RuntimeError, "same dtype", t(2, 2), t(2, 2, dtype="float64")),
        ],
    ),
    Entry("mm", [Sample(t(3, 4), t(4, 5))], WIDE, [refuses(RuntimeError, "2-d", t(3), t(3, 3))]),
    Entry(
        "bmm",
        [Sample(small(2, 3, 4), small(2, 4, 5))],
        MULTIPLIABLE,
        [refuses(RuntimeError, "equal batch", t(1, 3, 3), t(2, 3, 3))],
    ),
    Entry("dot", [Sample(t(4), t(4))], WIDE, [refuses(RuntimeError, "multiplied", t(3), t(4))]),
    Entry("outer", [Sample(t(3), t(4))], WIDE, [refuses(RuntimeError, "vectors", t(3, 1), t(3))]),
    Entry(
        "F.linear",
        [
            Sample(small(2, 3, 8), small(5, 8), t(5)),
            Sample(small(3, 8), small(8, 8)),
            Sample(small(4), small(5, 4), t(5)),
            Sample(small(4), small(5, 4), t(1, 5)),
            Sample(small(3, 4), small(4)),
        ],
        FLOATS,
        [
            refuses(RuntimeError, r"did you mean weight\.T", t(2, 3), t(3, 4)),
            refuses(RuntimeError, "bias of shape", t(1, 3), t(4, 3), t(2, 4)),
        ],
    ),
    Entry(
        "einsum",
        [
            equation("bij,bkj->bik", (2, 3, 4), (2, 5, 4)),
            equation("ij,jK", (3, 4), (4, 5)),
            equation("i, j -> ji", (3,), (4,)),
            equation("ii", (3, 3)),
            equation("iji->ij", (3, 2, 3)),
            equation("ij->", (3, 4)),
            equation("...ij,...j->...i", (2, 1, 3, 4), (5, 4)),
            equation("i...,i", (3, 2, 2), (3,)),
            equation("...i->i", (2, 3)),
            equation("bi,oij,bj->bo", (2, 3), (4, 3, 5), (2, 5)),
            equation("ij,jk->k", (3, 1), (4, 2)),
            equation(",i->i", (), (3,)),
            Sample("i,i", [small(3), small(3)]),
        ],
        ("float32", "bfloat16", "float64", "int64"),
        [
            refuses(RuntimeError, "no equation", "i,j", t(3)),
            refuses(RuntimeError, "no equation", "i1", t(3, 3)),
            refuses(RuntimeError, "do not fit", "ij", t(3)),
            refuses(RuntimeError, "do not fit", "ii", t(3, 4)),
            refuses(RuntimeError, "do not broadcast", "i,i", t(3), t(4)),
            refuses(RuntimeError, "repeats or invents", "i->j", t(3)),
            refuses(RuntimeError, "repeats or invents", "i->ii", t(3)),
        ],
    ),
]

TAILS = exactly([0.0, -0.0, 1e-4, 6.0, -6.0, 100.0, -100.0, nan])
MASKED_ROWS = exactly([[0, -inf, 1], [-inf, -inf, -inf], [1000, 1001, -1000], [inf, 0, 0]])

ACTIVATIONS = [
    Entry(
        "F.gelu",
        [Sample(x, approximate=form) for x in (t(3, 8), TAILS) for form in ("none", "tanh")],
        FLOATS,
        [refuses(RuntimeError, "approximate", t(3), approximate="fast")],
    ),
    Entry("F.silu", [Sample(t(3, 8)), Sample(TAILS)], FLOATS),
    *(
        Entry(
            name,
            [
                Sample(t(3, 8), -1),
                Sample(t(2, 5, 3), 1),
                Sample(t(2, 37), 1),
                Sample(t(3, 8), 1, dtype=Attribute("float32")),
                Sample(MASKED_ROWS, 1),
            ],
            FLOATS,
            [
                refuses(IndexError, "out of range", t(3), 1),
                refuses(RuntimeError, "floating", t(3, dtype="int64"), 0),
            ],
        )
        for name in ("softmax", "log_softmax")
    ),
]

NORMS = [
    Entry(
        "F.layer_norm",
        [
            Sample(t(3, 8), (8,), t(8), t(8)),
            Sample(t(2, 3, 5), (3, 5), t(3, 5), eps=0.1),
            Sample(t(37), (37,)),
            Sample(t(3, 8), (8,), None, t(8)),
            Sample(exactly([[9999, 10001], [7, 7]], constant=True), (2,), None, t(2), only=WIDE),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "normalized_shape", t(3, 8), (3,)),
            refuses(RuntimeError, "normalized_shape", t(3, 8), (8,), t(3)),
            refuses(RuntimeError, "floating", t(3, dtype="int64"), (3,)),
        ],
    ),
    Entry(
        "F.rms_norm",
        [
            Sample(t(3, 8), (8,), t(8)),
            Sample(t(2, 3, 5), (3, 5), eps=0.1),
            Sample(exactly([[0, 0], [1e-3, 2e-4], [300, 400]], constant=True), (2,)),
        ],
        FLOATS,
        [refuses(RuntimeError, "normalized_shape", t(3, 8), (3,))],
    ),
]


SOME_IGNORED, ALL_IGNORED = exactly([1, -100, 2], "int64"), exactly([-100] * 3, "int64")
CLASS_WEIGHTS = positive(8, constant=True)


def classification(name, *more):
    samples = [
        Sample(t(3, 8), index(8, 3)),
        Sample(t(3, 8), SOME_IGNORED),
        Sample(t(3, 8), SOME_IGNORED, reduction="none"),
        Sample(t(3, 8), SOME_IGNORED, CLASS_WEIGHTS),
        Sample(t(3, 8), ALL_IGNORED, smooth=False),
        Sample(t(3, 8), ALL_IGNORED, reduction="sum"),
        Sample(t(6, 3), index(3, 6), ignore_index=1, reduction="sum"),
        Sample(t(2, 5, 3), index(5, 2, 3), reduction="none"),
        Sample(t(5), index(5)),
    ]
    refusals = [
        refuses(ValueError, "target of shape", t(3, 8), index(8, 4)),
        refuses(ValueError, "reduction", t(3, 8), index(8, 3), reduction="average"),
        refuses(RuntimeError, "int64", t(3, 8), index(8, 3, dtype="int32")),
        refuses(RuntimeError, "weight", t(3, 8), index(8, 3), t(3)),
        refuses(IndexError, f"{name}: index", t(1, 8), exactly([8], "int64")),
        refuses(IndexError, f"{name}: index", t(1, 8), exactly([-1], "int64")),
    ]
    return Entry(f"F.{name}", [*samples, *more], FLOATS, refusals)


LOSSES = [
    classification(
        "cross_entropy",
        Sample(t(3, 8), SOME_IGNORED, label_smoothing=0.1),
        Sample(t(3, 8), SOME_IGNORED, CLASS_WEIGHTS, label_smoothing=0.2),
        Sample(t(3, 8), t(3, 8, low=0, high=0.25), CLASS_WEIGHTS, label_smoothing=0.1),
        Sample(t(3, 8), t(3, 8, low=0, high=0.25, dtype="float64"), only=ONCE),
        Sample(exactly([[1000, 990, -inf], [0, -inf, 0]]), exactly([1, 0], "int64")),
    ),
    classification("nll_loss"),
    Entry(
        "F.mse_loss",
        [Sample(t(3, 8), t(3, 8), reduction=kind) for kind in ("mean", "sum", "none")],
        FLOATS,
    ),
]

EMBEDDING = Entry(
    "F.embedding",
    [
        Sample(index(5, 2, 6), t(5, 8)),
        Sample(index(3, 10), t(3, 5), padding_idx=0, smooth=False),
        Sample(index(3, 10, dtype="int32"), t(3, 8), padding_idx=-1, smooth=False),
        Sample(index(3, 4), t(3, 2, dtype="int64"), only=ONCE),
    ],
    FLOATS,
    [
        refuses(IndexError, "embedding: index", exactly([3], "int64"), t(3, 8)),
        refuses(IndexError, "embedding: index", exactly([-1], "int64"), t(3, 8)),
        refuses(IndexError, "padding_idx", index(3, 2), t(3, 8), 3, own=True),
        refuses(RuntimeError, "int64", t(2), t(3, 8)),
        refuses(RuntimeError, "2-d", index(3, 2), t(3)),
    ],
)

ENTRIES = [*PRODUCTS, *ACTIVATIONS, *NORMS, *LOSSES, EMBEDDING]
