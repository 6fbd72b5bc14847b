"""Counting, arranging, slices by index, and the other small compositions of everyday scripts."""

import torch

import minifw
from tests.ops.table.entry import (
    DEVICE,
    DTYPE,
    FLOATS,
    ONCE,
    Attribute,
    Entry,
    Sample,
    exactly,
    index,
    inf,
    mask,
    nan,
    positive,
    refuses,
    t,
)
from tests.ops.table.indexing import ids

REAL = ("float32", "bfloat16", "float64")
WIDE = ("float32", "float64")
SOME = (*WIDE, "int64")
REPEATS = exactly([[2, 0, 2, 1], [0, 0, 3, 1], [2, 0, 2, 1]], constant=True)
BOTH = {"return_inverse": True, "return_counts": True}


def fixed(*shape, **options):
    return t(*shape, constant=True, **options)


def library_of(x):
    return minifw if isinstance(x, minifw.Tensor) else torch


def on_a_copy(method):
    return lambda x, *args, **kwargs: getattr(x.clone(), method)(*args, **kwargs)


def eigenpairs(x, **options):
    """Of a symmetric matrix, in a form that the vectors' signs do not change."""
    symmetric = x + x.mT if x.ndim > 1 and x.shape[-1] == x.shape[-2] else x
    values, vectors = library_of(x).linalg.eigh(symmetric, **options)
    return values, vectors * vectors[..., :1, :]


COUNTING = [
    Entry("numel", [Sample(t(3, 4))], ONCE),
    Entry(
        "count_nonzero",
        [Sample(mask(3, 4)), Sample(REPEATS, 1), Sample(REPEATS, dim=(0, 1))],
        SOME,
    ),
    Entry(
        "unique",
        [
            Sample(index(4, 3, 5), **BOTH),
            Sample(REPEATS),
            Sample(REPEATS, return_counts=True),
            *(Sample(REPEATS, dim=dim, **BOTH) for dim in (0, -1)),
            Sample(mask(2, 3), sorted=True, return_inverse=True),
            Sample(exactly([1, nan, 1, -inf], constant=True), only=ONCE),
        ],
        ("float32", "int64"),
        waits=True,
    ),
    Entry(
        "bincount",
        [
            Sample(index(5, 9)),
            Sample(index(3, 6, dtype="int32"), fixed(6)),
            Sample(index(3, 6), minlength=7),
        ],
        SOME,
        [
            *(refuses(RuntimeError, "non-negative", x) for x in (ids(-1), t(2), index(2, 2, 2))),
            refuses(RuntimeError, "weights", ids(1), t(2)),
        ],
        waits=True,
    ),
    Entry(
        "histogram",
        [
            Sample(fixed(4, 9), 5),
            Sample(fixed(20), bins=4, range=(-1, 1), weight=fixed(20, low=1), density=True),
            Sample(REPEATS, exactly([0, 1, 2], constant=True)),
            Sample(exactly([1, 1], constant=True), 3),
            Sample(exactly([nan, inf, 1], constant=True), 2, range=(0, 1)),
        ],
        WIDE,
        [
            refuses(RuntimeError, "at least one bin", t(3), 0),
            refuses(RuntimeError, "finite", exactly([1, inf]), 2),
        ],
        waits=True,
    ),
]

ARRANGING = [
    Entry(
        "meshgrid",
        [
            Sample(t(3), t(4), indexing="ij"),
            Sample([t(3), t(4), t(2)], indexing="xy"),
            Sample(t(3), indexing="xy"),
        ],
        SOME,
        [
            refuses(RuntimeError, "vectors", t(2, 2), t(2), indexing="ij"),
            refuses(RuntimeError, "one dtype", t(2), ids(1), indexing="ij"),
            refuses(RuntimeError, "'ij' or 'xy'", t(2), indexing="yx"),
        ],
    ),
    Entry(
        "diag",
        [Sample(t(3)), Sample(t(3), -2), Sample(t(3, 4), diagonal=1)],
        SOME,
        [refuses(RuntimeError, "vector or a matrix", t(2, 2, 2))],
    ),
    Entry("tile", [Sample(t(3, 4), (2,)), Sample(t(3), dims=(2, 2))], SOME),
    *(
        Entry(
            name,
            [Sample([t(3, 4), t(3, 4)]), Sample((t(3), t(3))), Sample([t(), t(1)])],
            SOME,
            [refuses(RuntimeError, "non-empty", [])],
        )
        for name in ("vstack", "hstack")
    ),
    Entry("where of a condition alone", [Sample(mask(3, 4))], ONCE, waits=True),
    Entry(
        "repeat_interleave by a tensor",
        [Sample(t(3, 4), ids(0, 2, 1), 0), Sample(t(2, 2), ids(3, 0, 0, 1)), Sample(t(3), ids(2))],
        WIDE,
        [refuses(RuntimeError, "counts", t(2), x) for x in (ids(1, -1), ids(1, 1, 1))],
        waits=True,
    ),
    Entry(
        "Tensor.view as a dtype",
        [
            Sample(fixed(3, 4), Attribute("int32")),
            Sample(fixed(3, 4), Attribute("uint8")),
            Sample(index(99, 3, 4, dtype="int16"), Attribute("int64")),
        ],
        ONCE,
        [refuses(RuntimeError, "not whole", t(3), Attribute("float64"))],
    ),
]

SLICES = [
    Entry(
        "index_add",
        [Sample(t(3, 4), -1, index(4, 4), t(3, 4)), Sample(t(3, 4), 0, ids(1), t(1, 4), alpha=2)],
        (*REAL, "int64"),
        [
            refuses(RuntimeError, "source must be", t(3, 4), 0, ids(1), t(2, 4)),
            refuses(IndexError, "size 0", t(0), 0, ids(0), t(1), own=True),
            refuses(IndexError, "index_add: index", t(3), 0, ids(3), t(1)),
        ],
    ),
    Entry(
        "index_copy",
        [Sample(t(3, 4), -1, ids(3, 0), t(3, 2)), Sample(t(3), 0, ids(1), t(1))],
        SOME,
        [refuses(IndexError, "index_copy: index", t(3), 0, ids(3), t(1))],
    ),
    Entry(
        "index_fill",
        [
            Sample(t(3, 4), -1, ids(3, 0, 3), 2),
            Sample(t(3), 0, ids(-1), 2),
            Sample(t(3, 4), 0, ids(2, 0), t()),
        ],
        SOME,
        [
            *(refuses(IndexError, "index_fill: index", t(3), 0, ids(x), 1) for x in (3, -4)),
            refuses(IndexError, "vector", t(3), 0, index(2, 2, 2), 1, own=True),
        ],
    ),
    Entry(
        "masked_select",
        [Sample(t(3, 4), mask(3, 4)), Sample(t(4), mask(3, 1))],
        SOME,
        [refuses(RuntimeError, "bool", t(1), ids(0))],
        waits=True,
    ),
    Entry(
        "take_along_dim",
        [
            Sample(t(3, 4), index(4, 3, 2), -1),
            Sample(t(3, 4), index(3, 2, 1), dim=0),
            Sample(t(3, 4), index(12, 2, 2)),
        ],
        SOME,
        [refuses(RuntimeError, "as many dimensions", t(3, 4), ids(0), 1)],
    ),
]

MATHS = [
    *(
        Entry(name, [Sample(positive(3, 8)), Sample(exactly([0, 1, 8, 100]))], (*REAL, "int64"))
        for name in ("log2", "log10")
    ),
    Entry("round to decimals", [Sample(t(8, high=99), decimals=n) for n in (2, -1)], WIDE),
    Entry(
        "nan_to_num",
        [
            Sample(t(3, 4)),
            Sample(exactly([nan, inf, -inf, 1]), only=FLOATS),
            Sample(exactly([nan, inf, -inf, 1]), 2, 3, neginf=4, only=FLOATS),
        ],
        (*REAL, "int64"),
    ),
    Entry(
        "prod",
        [
            Sample(t(3, 4), -1),
            Sample(t(2, 3)),
            Sample(t(3, 4), 0, keepdim=True, dtype=Attribute("float64"), only=ONCE),
            Sample(exactly([[2, 0, 3], [0, 0, 2], [1, 2, 3]]), 1),
        ],
        (*REAL, "int32", "bool"),
    ),
    Entry(
        "addmm",
        [
            Sample(t(5), t(3, 4), t(4, 5)),
            Sample(t(3, 1), t(3, 4), t(4, 5), beta=2, alpha=3),
            Sample(exactly([nan], constant=True), t(3, 4), t(4, 5), beta=0, only=WIDE),
        ],
        SOME,
        [refuses(RuntimeError, "", t(2, 3, 5), t(3, 4), t(4, 5))],
    ),
    Entry(
        "baddbmm",
        [Sample(t(3, 5), t(2, 3, 4), t(2, 4, 5), beta=0.5, alpha=2)],
        WIDE,
        [refuses(RuntimeError, "3-d", t(5), t(3, 4), t(4, 5), own=True)],
    ),
    Entry(
        "linalg.vector_norm",
        [
            Sample(t(3, 4), dim=-1),
            Sample(t(3, 4), ord=inf, keepdim=True),
            Sample(t(3, 4), 1, dtype=Attribute("float64")),
        ],
        REAL,
    ),
    Entry(
        "linalg.norm",
        [
            Sample(t(2, 3, 4)),
            Sample(t(3, 4), 3, 1, True),
            *(Sample(t(3, 4), order) for order in ("fro", 1, -1, inf)),
            Sample(t(2, 3, 4), -inf, (2, 0)),
        ],
        WIDE,
        [
            refuses(RuntimeError, "one or two", t(2, 3, 4), 2),
            *(refuses(NotImplementedError, "order", t(3, 4), x, own=True) for x in (2, "nuc")),
        ],
    ),
    Entry(
        "linalg.eigh",
        [Sample(t(3, 3)), Sample(t(2, 3, 3), UPLO="U")],
        WIDE,
        [refuses(RuntimeError, "square", t(3, 4)), refuses(RuntimeError, "UPLO", t(1, 1), UPLO="")],
        call=eigenpairs,
        waits=True,  # on a GPU
    ),
]

LEGACY = [
    Entry(
        "Tensor.type",
        [
            Sample(t(3, 4), Attribute("float64")),
            Sample(t(3), dtype=Attribute("int32")),
            Sample(t(3), DTYPE),
        ],
        SOME,
        [refuses(ValueError, "FloatTensor", t(3), "float")],
    ),
    Entry("Tensor.new", [Sample(t(3), [[1, 2]]), Sample(t(3)), Sample(t(3), 0, 2)], SOME),
    Entry(
        "Tensor.new_tensor",
        [Sample(t(3), [1, 2]), Sample(t(3), 1.5, dtype=Attribute("float64"))],
        SOME,
    ),
]

RANDOM = [
    Entry(
        "normal of means and deviations",  # the label keeps `normal_` from counting as its twin
        [
            Sample(fixed(3, 4), positive(4, constant=True)),
            Sample(fixed(3), 0.5),
            Sample(1, positive(3, constant=True)),
            Sample(0, 2, (2, 3), dtype=DTYPE, device=DEVICE),
            Sample(mean=0, std=2, size=(3,), device=DEVICE),
        ],
        REAL,
        [refuses(RuntimeError, "at least 0", t(3), -1)],
        random=True,
    ),
    Entry(
        "randint_like",
        [Sample(t(3, 4), 5), Sample(t(3), -2, 2, dtype=Attribute("int8")), Sample(t(3), high=4)],
        SOME,
        [refuses(RuntimeError, "empty", t(3), 2, 2)],
        random=True,
    ),
    Entry(
        "Tensor.bernoulli_ by a number",
        [Sample(fixed(3, 4), 0.3), Sample(fixed(8))],
        (*SOME, "bool"),
        [refuses(RuntimeError, "between 0 and 1", t(3), 1.5)],
        call=on_a_copy("bernoulli_"),
        random=True,
    ),
    Entry(
        "Tensor.exponential_",
        [Sample(fixed(3, 4)), Sample(fixed(8), lambd=3)],
        REAL,
        [refuses(RuntimeError, "above 0", t(3), 0)],
        call=on_a_copy("exponential_"),
        random=True,
    ),
]

ENTRIES = COUNTING + ARRANGING + SLICES + MATHS + LEGACY + RANDOM
