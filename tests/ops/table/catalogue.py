"""Samplers with parameters, rarer scalar functions, indexing by meshes, and solvers."""

import torch

from tests.ops.table.creation import BAD_VALUE
from tests.ops.table.entry import ONCE, Entry, Sample, exactly, inf, nan, positive, refuses, t

WIDE = ("float32", "float64")


def like_parameters(*parameters):
    """For a sampler, PyTorch only judges shape and dtype. test_samplers.py judges the values."""
    return torch.mul(*parameters).detach()


def bad_parameters(*others, bad=(0, -1, inf, nan)):
    return [refuses(BAD_VALUE, "element 1", exactly([1, x]), *others, own=True) for x in bad]


SAMPLERS = [
    Entry(
        "random.gamma",
        [Sample(t(3, 4, low=0.1), 1.5)],
        ONCE,
        [
            *bad_parameters(),
            *(refuses(RuntimeError, "shape must", x, own=True) for x in (0, 1e-60, inf, nan)),
            refuses(RuntimeError, "scale must", 1, -1, own=True),
            refuses(RuntimeError, "broadcast", positive(3), 1, (1,), own=True),
            refuses(RuntimeError, "floating", positive(3, dtype="int64"), own=True),
        ],
        oracle=like_parameters,
        random=True,
    ),
    Entry(
        "random.beta",
        [Sample(t(3, 4, low=0.1), t(4, low=0.1))],
        ONCE,
        bad_parameters(positive(2)),
        oracle=like_parameters,
        random=True,
    ),
    Entry(
        "poisson",
        [Sample(t(3, 4, low=0, high=30, constant=True))],
        ("float64",),
        [
            refuses(BAD_VALUE, "element 1", exactly([1, x], "float64"), own=True)
            for x in (-1, inf, nan)
        ],
        random=True,
    ),
    Entry(
        "random.shuffle",
        [Sample(t(4, 3, 2)), Sample(t(3, 5), -1)],
        WIDE,
        [refuses(IndexError, "dim", t(3), 1, own=True)],
        oracle=lambda x, dim=0: x.clone(),
        random=True,
    ),
]

SORTING = [
    Entry(
        "kthvalue",
        [Sample(t(3, 8), 3), Sample(t(4, 3), 4, 0, True), Sample(exactly([nan, 1, inf]), 3)],
        ONCE,
        [refuses(RuntimeError, "k is", t(3), k) for k in (0, 4)],
    ),
]

ENTRIES = SAMPLERS + SORTING
