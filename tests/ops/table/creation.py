"""New tensors, random ones included."""

import numpy as np

from tests.ops.table.entry import (
    ALL,
    DEVICE,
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
    positive,
    refuses,
    t,
)

SOME = ("float32", "bfloat16", "int64")
NEGATIVE = refuses(RuntimeError, "negative", (2, -1))


def typed(*args, **kwargs):
    return Sample(*args, dtype=DTYPE, device=DEVICE, **kwargs)


def default(*args, **kwargs):
    return Sample(*args, device=DEVICE, only=ONCE, **kwargs)


def sized():
    return [
        typed(3, 8),
        default((2, 3)),
        default(()),
        default(0, 2),
        default(8, requires_grad=True),
    ]


def like(*args):
    return [Sample(t(3, 8), *args), Sample(t(8), *args, dtype=Attribute("float64"))]


DATA = [
    typed([[1, 0, 2], [3, 4, 5]]),
    typed(np.arange(3, dtype=np.uint16), only=["int64"]),
    default([t(constant=True), t(1, constant=True)]),
    *map(default, (2.5, 3, True, [], [[], []], [1, 2.5], [True, 2], range(3), (inf, nan))),
    *map(default, (np.ones(2), np.ones(2, np.int16), np.float32(2), [np.float64(1), 2.0])),
]

CONSTANTS = [
    Entry("zeros", sized(), ALL, [NEGATIVE]),
    Entry("ones", sized(), ALL, [NEGATIVE]),
    Entry(
        "full",
        [typed((3, 8), 1), *(default((8,), x) for x in (2, 2.5, True, -inf))],
        refusals=[refuses(RuntimeError, "overflow", (2,), 300, dtype=Attribute("uint8"))],
    ),
    Entry("zeros_like", like(), SOME),
    Entry("ones_like", like(), SOME),
    Entry("full_like", like(2.5), SOME),
    Entry("Tensor.new_zeros", like((2, 4)), SOME),
    Entry("Tensor.new_ones", like((2, 4)), SOME),
    Entry("Tensor.new_full", like((2, 4), 2.5), SOME),
    Entry("empty", sized(), SOME, [NEGATIVE]),
    Entry("empty_like", like(), SOME),
    Entry("Tensor.new_empty", like((2, 4)), SOME),
    Entry(
        "arange",
        [
            typed(7),
            typed(2, 12, 3),
            typed(0, 1, 0.125, only=FLOATS),
            *(default(*x) for x in [(5,), (2.5,), (5, -2, -2), (0, 1, 0.1), (0,), (3, 3)]),
            default(2**53, 2**53 + 3),
        ],
        NUMBERS,
        [refuses(RuntimeError, "never lead", *x) for x in [(0, 3, 0), (3, 0), (0, inf)]],
    ),
    Entry(
        "linspace",
        [typed(-1, 2, 7), *(default(0.5, 2, steps) for steps in (0, 1, 2))],
        FLOATS,
        [refuses(RuntimeError, "negative", 0, 1, -1)],
    ),
    Entry("eye", [typed(3), typed(2, 4), default(0)], SOME),
    Entry(
        "tensor",
        DATA,
        refusals=[
            refuses(ValueError, "", [[1], [2, 3]]),
            refuses(TypeError, "numbers", "1"),
            refuses(RuntimeError, "overflow", [1, 300], dtype=Attribute("uint8")),
        ],
        waits=True,
    ),
    Entry("as_tensor", [Sample(t(3, 8)), typed(t(8, dtype="float64")), *DATA], SOME, waits=True),
]

BAD_VALUE = RuntimeError, IndexError  # a GPU raises the second, at its next wait
WEIGHTS = [
    refuses(BAD_VALUE, "`inf`, `nan` or an element < 0", exactly([1, x]), 1) for x in (-1, inf, nan)
]

RANDOM = [
    Entry("rand", sized(), FLOATS, [NEGATIVE], random=True),
    Entry("randn", [*sized(), typed(7)], FLOATS, [NEGATIVE], random=True),
    Entry("rand_like", like(), FLOATS, random=True),
    Entry(
        "randn_like",
        like(),
        FLOATS,
        [refuses(RuntimeError, "floating", t(3, dtype="int64"))],
        random=True,
    ),
    Entry(
        "randint",
        [typed(2, (3, 8)), default(-5, 2**40, (7,)), default(9, size=())],
        ALL,
        [
            refuses(RuntimeError, "empty", 3, 3, (2,)),
            refuses(TypeError, "whole numbers", 0.5, 1.5, (2,)),
            refuses(TypeError, "tuple of sizes", 0, 5, 3),
            refuses(RuntimeError, "fewer than", -(2**62), 2**62, (2,), own=True),
            refuses(RuntimeError, "does not fit", 300, (2,), dtype=Attribute("uint8")),
        ],
        random=True,
    ),
    Entry(
        "randperm",
        [typed(9), default(0), default(1)],
        SOME,
        [
            refuses(RuntimeError, "negative", -1),
            refuses(RuntimeError, "holds only", 300, dtype=Attribute("uint8"), own=True),
        ],
        random=True,
    ),
    Entry(
        "Tensor.uniform_",
        [Sample(t(3, 8, constant=True), -1, 3)],
        FLOATS,
        [refuses(RuntimeError, "range", t(3), 2, 1)],
        call=lambda x, *bounds: x.clone().uniform_(*bounds),
        random=True,
    ),
    Entry(
        "Tensor.normal_",
        [Sample(t(3, 8, constant=True), 1, 0.5)],
        FLOATS,
        [refuses(RuntimeError, "std", t(3), 0, -1)],
        call=lambda x, *moments: x.clone().normal_(*moments),
        random=True,
    ),
    Entry(
        "bernoulli",
        [Sample(t(3, 8, low=0, high=1, constant=True))],
        FLOATS,
        [refuses(BAD_VALUE, "between 0 and 1", exactly([0.5, x])) for x in (-0.1, 1.1, nan)],
        random=True,
    ),
    Entry(
        "multinomial",
        [Sample(positive(3, 7), 1), Sample(positive(7), 4), Sample(positive(3, 7), 9, True)],
        FLOATS,
        [
            *WEIGHTS,
            refuses(BAD_VALUE, "at least 1 above", exactly([[1, 1], [0, 0]]), 2, True),
            refuses(RuntimeError, "at least 3 above", positive(2), 3),
            refuses(BAD_VALUE, "at least 2 above", exactly([1, 0]), 2, own=True),
            refuses(RuntimeError, "positive", positive(2), 0),
            refuses(RuntimeError, "1 or 2 dimensions", positive(2, 2, 2), 1),
            refuses(RuntimeError, "floating", positive(2, dtype="int64"), 1),
        ],
        random=True,
    ),
]

ENTRIES = CONSTANTS + RANDOM
