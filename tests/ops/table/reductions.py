"""Reductions, running sums and sorting."""

import torch

from tests.ops.table.entry import (
    DTYPE,
    FLOATS,
    NUMBERS,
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

TIES = exactly([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 0, 1]])
NONFINITE = [[1, nan, 2, nan], [inf, 0, inf, -inf], [-inf, -inf, -inf, -inf], [0, -0.0, 0, -1]]
BAD_DIM = refuses(IndexError, "dim 2 is out of range", t(2, 3), 2)
TWICE = refuses(RuntimeError, "twice", t(2, 3), (0, -2))
NO_INTEGERS = refuses(RuntimeError, "floating point", t(3, dtype="int64"))


def nonfinite(*args, constant=True, **kwargs):
    return Sample(exactly(NONFINITE, constant=constant), *args, only=FLOATS, **kwargs)


def along_one_dim():
    return [Sample(t(3, 8), 1), Sample(t(3, 8)), Sample(t(2, 3, 4), -2, keepdim=True)]


def along_dims():
    return [*along_one_dim(), Sample(t(2, 3, 4), (0, 2)), nonfinite(1)]


def spread(name):
    more = [
        Sample(t(3, 8), 0, unbiased=False),
        Sample(t(3, 8), 1, correction=2),
        Sample(t(3, 8), False),
        Sample(exactly([[9999, 10001], [5, 5]]), 1, only=["float32", "float64"]),
    ]
    return Entry(name, along_dims() + more, FLOATS, [BAD_DIM, NO_INTEGERS])


def orderings(*more):
    return [
        Sample(t(3, 7)),
        Sample(t(5, 4), dim=0, descending=True),
        Sample(t(1)),
        *(Sample(TIES, descending=descending) for descending in (False, True)),
        *(nonfinite(descending=descending) for descending in (False, True)),
        *more,
    ]


def topk_of_a_stable_sort(x, k, dim=-1, largest=True):
    """PyTorch leaves the order of ties open. It still judges the values and the arguments."""
    found = torch.topk(x, k, dim, largest).values
    values, indices = torch.sort(x, dim=dim, descending=largest, stable=True)
    if x.ndim:
        values, indices = values.narrow(dim, 0, k).clone(), indices.narrow(dim, 0, k)
    torch.testing.assert_close(values, found, rtol=0, atol=0, equal_nan=True)
    return values, indices


ENTRIES = [
    Entry(
        "sum",
        [
            *along_dims(),
            Sample(t(3, 8), 0, dtype=Attribute("float64")),
            Sample(t(3, 8, constant=True), 0, dtype=Attribute("int32")),
            Sample(exactly([1] * 4096)),
        ],
        refusals=[BAD_DIM, TWICE],
    ),
    Entry(
        "mean",
        [*along_dims(), Sample(t(8, dtype="int64"), dtype=DTYPE), Sample(exactly([600] * 200))],
        FLOATS,
        [BAD_DIM, TWICE, NO_INTEGERS],
    ),
    Entry(
        "Tensor.sum_to_size",
        [Sample(t(3, 8), (1, 8)), Sample(t(2, 3, 4), 3, 1), Sample(t(3), ())],
        FLOATS,
        [refuses(RuntimeError, "broadcast", t(3), (2, 3))],
    ),
    spread("var"),
    spread("std"),
    Entry(
        "norm",
        [
            Sample(t(3, 8)),
            *(Sample(t(3, 8), p, 1) for p in (1, 2, 3, inf, -inf)),
            Sample(t(3, 8, constant=True), 0),
            Sample(t(2, 3, 4), "fro", (1, 2), True),
            Sample(exactly([[0, 0], [3, 0]]), dim=1),
        ],
        FLOATS,
        [NO_INTEGERS],
    ),
    Entry(
        "logsumexp",
        [
            Sample(t(3, 8), 1),
            Sample(t(2, 3, 4), (0, 2), True),
            Sample(exactly([1000, 1000]), 0, only=["float64"]),
            nonfinite(1),
        ],
        (*FLOATS, "int64"),
    ),
    *(
        Entry(name, [*along_dims(), Sample(TIES, 1)], refusals=[BAD_DIM, TWICE])
        for name in ("amax", "amin")
    ),
    *(Entry(name, [*along_dims(), Sample(TIES, 1), Sample(TIES, ())]) for name in ("any", "all")),
    *(
        Entry(name, [*along_one_dim(), Sample(TIES, 1), nonfinite(1)], NUMBERS, [BAD_DIM])
        for name in ("argmax", "argmin")
    ),
    *(
        Entry(
            name,
            [
                *along_one_dim(),
                Sample(TIES),
                Sample(TIES, 1),
                Sample(t(8), t(8)),
                nonfinite(1, constant=False),
                nonfinite(constant=False),
            ],
            refusals=[BAD_DIM, refuses(RuntimeError, "no elements", t(0))],
        )
        for name in ("max", "min")
    ),
    Entry(
        "cumsum",
        [
            Sample(t(3, 7), 1),
            Sample(t(5, 2, 3), 0),
            Sample(t(1), 0),
            Sample(t(8), -1, dtype=Attribute("float64")),
            nonfinite(1),
        ],
        refusals=[BAD_DIM],
    ),
    Entry(
        "sort",
        orderings(Sample(t(130), only=ONCE)),
        refusals=[BAD_DIM],
        oracle=lambda x, dim=-1, **order: torch.sort(x, dim=dim, stable=True, **order),
    ),
    Entry(
        "argsort",
        orderings(),
        ("float32", "int64"),
        [BAD_DIM],
        oracle=lambda x, dim=-1, **order: torch.argsort(x, dim=dim, stable=True, **order),
    ),
    Entry(
        "topk",
        [
            Sample(t(3, 7), 1),
            Sample(t(5, 4), 5, 0, largest=False),
            Sample(t(4), 0),
            Sample(TIES, 2),
            nonfinite(3),
        ],
        ("float32", "bfloat16", "float64", "int64"),
        [refuses(RuntimeError, "k is 4", t(3), 4), refuses(RuntimeError, "k is -1", t(3), -1)],
        oracle=topk_of_a_stable_sort,
    ),
]
