"""Reading and writing by index."""

import numpy as np

from tests.ops.table.entry import ONCE, Entry, Sample, exactly, index, mask, nan, refuses, t

ALL_OF = slice(None)
DISTINCT = exactly([[2, 0, 1], [0, 3, 2]], "int64")
FLOAT_INDEX = refuses(RuntimeError, "int64", t(3), 0, t(2))


def ids(*numbers):
    return exactly(numbers, "int64")


def assigned(x, key, value):
    result = x.clone()
    result[key] = value
    return result


KEYS = [
    1,
    (-1, slice(1, None, 2)),
    (..., None, 0),
    (slice(2, 1),),
    (slice(-99, 99), np.int64(1)),
    (),
    True,
    [2, 0],
    [],
    np.array([1, -1]),
    np.array([2, 0], np.int16),
    exactly(1, "int64"),
    (ALL_OF, ids(3, 0)),
    (ALL_OF, ids([0], [2]), ids(4, 1)),
    (ids(0, 2), ALL_OF, ids(-1, 1)),
    (1, ALL_OF, ids(4, 1)),
    (ids(0, 2), None, ids(3, 1)),
    (..., exactly([4, 1], "int32")),
    mask(3),
    mask(3, 4, 5),
    (ALL_OF, mask(4, 5)),
    (exactly([True, False, True], "bool"), ids(1, 3)),
]
BAD_KEYS = [
    (IndexError, "out of bounds", 3),
    (IndexError, "out of range", ids(0, 3)),
    (IndexError, "out of range", ids(-4)),
    (IndexError, "out of range", (ids(0), ids(4))),
    (IndexError, "out of range", (ids(1), ids(-5))),
    (IndexError, "too many", (0, 0, 0)),
    (IndexError, "does not match", mask(4)),
    (IndexError, "do not broadcast", (ids(0, 1), ids(0, 1, 2))),
    (IndexError, "int64, int32 or bool", t(2, constant=True)),
    (IndexError, "valid indices", 1.5),
    (ValueError, "greater than zero", slice(None, None, -1)),
]

ENTRIES = [
    Entry(
        "Tensor.__getitem__",
        [
            Sample(t(3, 4), index(3, 2, 5, low=-3)),
            Sample(t(3), [2, 2, -1]),
            *(Sample(t(3, 4, 5), key) for key in KEYS),
        ],
        refusals=[
            *(refuses(error, match, t(3, 4), key) for error, match, key in BAD_KEYS),
            refuses(IndexError, "or bool", t(3), exactly(1, "uint8"), own=True),
            refuses(IndexError, "one ellipsis", t(3), (..., ...), own=True),
        ],
        waits=True,
    ),
    Entry(
        "Tensor.__setitem__",
        [
            Sample(t(3, 4), ids(2, 0), t(2, 4)),
            Sample(t(3, 4), (ALL_OF, 1), t(1, 1, 3)),
            Sample(t(3, 4), (ALL_OF, ids(3, 0)), t(3, 1)),
            Sample(t(3, 4, 5), (ids(0, 2), ALL_OF, ids(4, 1)), t(2, 4)),
            Sample(t(3), exactly([True, False, True], "bool"), t(2)),
            Sample(t(3, 4), mask(3), t()),
            Sample(t(3), 0, 1e9, only=["float16"]),
            *(Sample(t(3, 4, 5), key, 1) for key in KEYS),
        ],
        refusals=[
            *(refuses(error, match, t(3, 4), key, 0) for error, match, key in BAD_KEYS),
            refuses(RuntimeError, "", t(3, 4), 0, t(3)),
            refuses(RuntimeError, "overflow", t(3, dtype="int64"), 0, nan),
            refuses(RuntimeError, "index: ", t(3, 4), ids(0, 1), t(3, 4)),
            refuses(RuntimeError, "must be", t(3, dtype="int64"), ids(0, 1), t(2)),
        ],
        call=assigned,
        waits=True,
    ),
    Entry(
        "gather",
        [
            Sample(t(3, 4), -1, index(4, 3, 6)),
            Sample(t(3, 4, 2), 0, index(3, 5, 2, 2)),
            Sample(t(4), 0, index(4, 6, dtype="int32")),
        ],
        refusals=[
            FLOAT_INDEX,
            refuses(RuntimeError, "as many dimensions", t(3, 4), 0, ids(0)),
            refuses(RuntimeError, "no larger", t(3, 4), 0, index(3, 2, 5)),
            refuses(IndexError, "gather: index", t(3), 0, ids(3), own=True),
            refuses(IndexError, "gather: index", t(3), 0, ids(-1), own=True),
        ],
    ),
    Entry(
        "index_select",
        [Sample(t(3, 4), -1, index(4, 6)), Sample(t(3, 4), 0, index(3))],
        refusals=[
            FLOAT_INDEX,
            refuses(IndexError, "vector", t(3), 0, index(3, 2, 2)),
            refuses(IndexError, "index_select: index", t(3, 2), 0, ids(3)),
        ],
    ),
    Entry(
        "scatter",
        [
            Sample(t(2, 4), -1, DISTINCT, t(2, 3)),
            Sample(t(4, 5), 0, DISTINCT, t(3, 4, constant=True)),
            Sample(t(3, 4), 1, index(4, 3, 2), 1),
        ],
        refusals=[
            refuses(RuntimeError, "like the input", t(3), 0, ids(0), t(1, dtype="float64")),
            refuses(RuntimeError, "no smaller", t(3), 0, ids(0, 1), t(1)),
            refuses(IndexError, "scatter: index", t(3), 0, ids(3), 1, own=True),
        ],
    ),
    Entry(
        "scatter_add",
        [Sample(t(3, 4), -1, index(4, 3, 6), t(3, 6)), Sample(t(2, 5), 0, index(2, 4, 3), t(4, 3))],
        refusals=[refuses(IndexError, "scatter_add: index", t(3), 0, ids(-1), t(1), own=True)],
    ),
    Entry(
        "nonzero",
        [
            Sample(exactly([[0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 1, 1]])),
            Sample(mask(2, 3, 4), as_tuple=True, only=ONCE),
            Sample(exactly([0, 0, 0])),
            Sample(exactly([nan, -0.0, 0.5]), only=ONCE),
            *(Sample(exactly(x), as_tuple=flag) for x in (0, 1) for flag in (False, True)),
            Sample(t(3, 0, 2)),
        ],
        ("float32", "bfloat16", "int64", "bool"),
        waits=True,
    ),
    Entry(
        "F.one_hot",
        [Sample(index(4, 3, 2), 5), Sample(index(4, 6))],
        ONCE,
        [
            refuses(RuntimeError, "int64", t(3), 2),
            refuses(IndexError, "one_hot: index", ids(2), 2, own=True),
            refuses(IndexError, "one_hot: index", ids(-1), 2, own=True),
        ],
        waits=True,
    ),
]
