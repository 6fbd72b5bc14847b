"""Views, conversions, and tensors built from pieces of others."""

from tests.ops.table.entry import (
    ALL,
    DEVICE,
    ONCE,
    Attribute,
    Entry,
    Sample,
    exactly,
    inf,
    nan,
    refuses,
    t,
)

# These only move elements, so a few dtypes stand for all.
SOME = ("float32", "float64", "bfloat16", "int64", "bool")
BAD_DIM = refuses(IndexError, "out of range", t(2, 3), 3)


def entry(name, *samples, refusals=(), dtypes=SOME, **options):
    return Entry(name, samples, dtypes, refusals, **options)


def reshaping(name, *refusals):
    samples = [Sample(t(4, 6), (2, -1, 3)), Sample(t(4, 6), (-1,)), Sample(t(1, 1), ())]
    wrong = [refuses(RuntimeError, "invalid", t(4, 6), shape) for shape in [(5, -1), (-1, -1)]]
    return entry(name, *samples, Sample(t(0, 3), (3, 0)), refusals=[*wrong, *refusals])


VIEWS = [
    reshaping("Tensor.view"),
    reshaping("reshape"),
    entry("Tensor.view_as", Sample(t(4, 6), t(4, 2, 3, constant=True))),
    entry("Tensor.reshape_as", Sample(t(4, 6), t(6, 4, constant=True))),
    entry("Tensor.expand_as", Sample(t(3, 1), t(2, 3, 4, constant=True))),
    entry(
        "Tensor.expand",
        Sample(t(3, 1), 2, -1, 4),
        Sample(t(), (2, 3)),
        Sample(t(1), 0),
        refusals=[refuses(RuntimeError, "expand", t(3), 4), refuses(RuntimeError, "", t(3), -1, 3)],
    ),
    entry(
        "flatten",
        Sample(t(2, 3, 4)),
        Sample(t(2, 3, 4), 1),
        Sample(t(2, 3, 4), 0, -2),
        refusals=[BAD_DIM, refuses(RuntimeError, "after", t(2, 3), 1, 0)],
    ),
    entry(
        "unflatten",
        Sample(t(4, 6), 1, (-1, 3)),
        Sample(t(4, 6), -2, (2, 2)),
        refusals=[refuses(RuntimeError, "", t(4, 6), 1, (4, 2))],
    ),
    entry(
        "squeeze",
        Sample(t(1, 3, 1, 2)),
        Sample(t(1, 3, 1), 1),
        Sample(t(1, 3, 1), (0, -1)),
        refusals=[BAD_DIM],
    ),
    entry("unsqueeze", Sample(t(3, 4), -1), Sample(t(3, 4), 1), refusals=[BAD_DIM]),
    entry(
        "permute",
        Sample(t(2, 3, 4), (2, 0, -2)),
        refusals=[refuses(RuntimeError, "once", t(2, 3), dims) for dims in [(0, 0), (0,)]],
    ),
    entry("transpose", Sample(t(2, 3, 4), 0, -1), Sample(t(3, 4), 1, 1)),
    entry("t", Sample(t(3, 4)), Sample(t(3)), refusals=[refuses(RuntimeError, "mT", t(2, 3, 4))]),
    entry("Tensor.T", Sample(t(3, 4)), call=lambda x: x.T),
    entry(
        "Tensor.mT",
        Sample(t(2, 3, 4)),
        refusals=[refuses(RuntimeError, "matrix", t(3))],
        call=lambda x: x.mT,
        takes_0d=False,
    ),
    entry(
        "movedim",
        Sample(t(2, 3, 4), 0, -1),
        Sample(t(2, 3, 4), (2, 0), (0, 1)),
        refusals=[refuses(RuntimeError, "distinct", t(2, 3), (0, 1), (1, 1))],
    ),
    entry("swapaxes", Sample(t(2, 3, 4), 0, -1)),
    entry(
        "diagonal",
        Sample(t(3, 4)),
        Sample(t(3, 2, 4), 1, 2, 0),
        Sample(t(3, 4), -1),
        Sample(t(3, 4), 5),
        refusals=[refuses(RuntimeError, "must differ", t(2, 2), 0, 1, -1)],
    ),
    entry(
        "Tensor.unfold",
        Sample(t(2, 7), 1, 3, 2),
        Sample(t(6, 2), 0, 2, 3),
        refusals=[refuses(RuntimeError, "do not fit", t(3), 0, 4, 1)],
    ),
    entry(
        "narrow",
        Sample(t(3, 6), 1, 2, 3),
        Sample(t(3, 6), 0, -2, 2),
        Sample(t(3), 0, 3, 0),
        refusals=[refuses(RuntimeError, "exceed", t(3), 0, 2, 2)],
    ),
    entry(
        "select",
        Sample(t(3, 6), 1, -2),
        Sample(t(3), 0, 1),
        refusals=[refuses(IndexError, "out of bounds", t(3), 0, 3)],
    ),
    entry(
        "split",
        Sample(t(3, 7), 3, 1),
        Sample(t(5, 2), [1, 0, 4]),
        refusals=[refuses(RuntimeError, "divide", t(5), size) for size in ([1, 3], 0, -1)],
    ),
    entry(
        "chunk",
        Sample(t(3, 7), 3, -1),
        Sample(t(6), 4),
        refusals=[refuses(RuntimeError, "positive", t(3), 0)],
    ),
    entry("unbind", Sample(t(3, 4), 1), Sample(t(3)), refusals=[BAD_DIM]),
    entry("Tensor.__iter__", Sample(t(3, 4)), call=list),
    entry(
        "as_strided",
        Sample(t(4, 6), (2, 2), (1, 2)),
        Sample(t(12), (3, 4), (1, 1), 2),
        Sample(t(12), (2, 3), (0, 2), 1),
        refusals=[
            refuses(RuntimeError, "out of bounds", t(4), (5,), (1,)),
            refuses(RuntimeError, "negative", t(4), (2,), (-1,), 3),
        ],
    ),
    entry("Tensor.detach", Sample(t(3, 4))),
    entry("Tensor.data", Sample(t(3, 4)), call=lambda x: x.data),
]

CASTS = ("bool", "byte", "short", "int", "long", "half", "bfloat16", "float", "double")
CONVERSIONS = [
    entry("clone", Sample(t(3, 8)), dtypes=ALL),
    entry("Tensor.contiguous", Sample(t(3, 8))),
    entry(
        "Tensor.to",
        Sample(t(3, 8), Attribute("float16")),
        Sample(t(8), DEVICE, Attribute("float32")),
        Sample(t(8), dtype=Attribute("int8")),
        Sample(t(8), t(2, dtype="float64", constant=True)),
        Sample(t(8), copy=True),
        Sample(exactly([1e5, inf, nan, 1e-9]), Attribute("float16"), only=ONCE),
        Sample(exactly([0.0, nan, 0.5]), Attribute("bool"), only=ONCE),
        refusals=[refuses(TypeError, "expected a device", t(3), 1.5, own=True)],
        dtypes=ALL,
    ),
    entry("Tensor.type_as", Sample(t(3, 8), t(2, dtype="float64", constant=True))),
    *(entry(f"Tensor.{name}", Sample(t(3, 8))) for name in CASTS),
    entry(
        "Tensor.copy_",
        Sample(t(3, 8), t(3, 8)),
        Sample(t(3, 8), t(8, dtype="float64", low=0)),
        refusals=[refuses(RuntimeError, "cannot grow", t(3), t(2, 3))],
        call=lambda x, source: x.clone().copy_(source),
    ),
    entry(
        "Tensor.fill_",
        Sample(t(3, 8), 1),
        Sample(t(8), t()),
        refusals=[
            refuses(RuntimeError, "0-d", t(3), t(3)),
            refuses(RuntimeError, "overflow", t(3), 1e300),
        ],
        call=lambda x, value: x.clone().fill_(value),
    ),
    entry("Tensor.zero_", Sample(t(3, 8)), call=lambda x: x.clone().zero_()),
    entry("Tensor.item", Sample(t(1, 1)), refusals=[refuses(RuntimeError, "2", t(2))], waits=True),
    entry("Tensor.tolist", Sample(t(3, 2)), waits=True),
]

JOINS = [
    entry(
        "cat",
        Sample([t(3, 4), t(3, 2), t(3, 4)], 1),
        Sample([t(2, 4), t(0), t(0, 4), t(1, 4)]),
        Sample((t(3), t(2, dtype="float16"), t(2, dtype="int64"))),
        Sample([t(3)]),
        refusals=[
            refuses(RuntimeError, "must match", [t(2, 3), t(2, 4)]),
            refuses(RuntimeError, "must match", [t(2, 3), t(2)]),
            refuses(ValueError, "non-empty", []),
            refuses(TypeError, "a list", t(2, 3)),
        ],
    ),
    entry(
        "stack",
        Sample([t(3, 4), t(3, 4)], -1),
        Sample([t(3), t(3), t(3)]),
        refusals=[refuses(RuntimeError, "equal size", [t(2), t(3)])],
    ),
    entry(
        "Tensor.repeat",
        Sample(t(3, 4), 2, 1, 2),
        Sample(t(3), (1,)),
        Sample(t(3), 0),
        refusals=[refuses(RuntimeError, "fewer", t(2, 3), 2), refuses(RuntimeError, "", t(3), -1)],
    ),
    entry(
        "repeat_interleave",
        Sample(t(3, 4), 2, 0),
        Sample(t(3, 4), 3),
        Sample(t(3, 4), 1, dim=-1),
        refusals=[refuses(RuntimeError, "", t(3), -1)],
    ),
    entry(
        "flip",
        Sample(t(3, 4), (-1,)),
        Sample(t(2, 3, 4), [0, 2]),
        Sample(t(3), ()),
        refusals=[refuses(RuntimeError, "twice", t(3), (0, -1))],
    ),
    entry(
        "roll",
        Sample(t(3, 4), 1, 1),
        Sample(t(3, 4), -5),
        Sample(t(3, 4), (3, -1), (0, 1)),
        refusals=[refuses(RuntimeError, "equally long", t(2, 3), (1, 1), 0)],
    ),
    *(
        entry(
            name,
            Sample(t(3, 4)),
            Sample(t(2, 4, 3), -1),
            Sample(exactly([[nan, inf], [inf, nan]]), 1, only=ONCE),
            refusals=[refuses(RuntimeError, "2 dimensions", t(3))],
        )
        for name in ("tril", "triu")
    ),
]

ENTRIES = VIEWS + CONVERSIONS + JOINS
