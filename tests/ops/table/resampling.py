"""Padding, resizing and reading images at coordinates."""

from tests.ops.table.entry import ONCE, Entry, Sample, inf, refuses, t

ENTRIES = [
    Entry(
        "F.pad",
        [
            Sample(t(3, 4), (1, 2)),
            Sample(t(3, 4), (-1, 2, 1, 0), value=1),
            Sample(t(3, 4), (0, -1)),
            Sample(t(3, 4), (0, 0)),
            Sample(t(3), (1, 1), value=-inf, only=ONCE),
        ],
        ("float32", "float64", "bfloat16", "int64", "bool"),
        [
            refuses(RuntimeError, "pair", t(3), (1,)),
            refuses(RuntimeError, "pair", t(3), (1, 1, 1, 1)),
            refuses(RuntimeError, "crops", t(3), (-2, -2)),
        ],
    ),
]
