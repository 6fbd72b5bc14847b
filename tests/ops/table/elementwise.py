"""Unary functions, arithmetic, comparisons and the operators."""

import operator

import numpy as np

from tests.ops.table.entry import (
    ALL,
    COMPLEX,
    EXACT,
    FLOATS,
    INTEGERS,
    NUMBERS,
    ONCE,
    Entry,
    Sample,
    exactly,
    inf,
    mask,
    nan,
    positive,
    refuses,
    t,
)

EXTREMES = exactly([0.0, -0.0, 1.0, -1.0, 0.5, -1.5, 2.5, 1e-4, 30.0, -30.0, inf, -inf, nan])
# Every pair of these, by broadcasting.
EDGES = [0.0, 1.0, -1.0, 2.0, -2.5, inf, -inf, nan]
PAIRS = Sample(exactly([[x] for x in EDGES]), exactly(EDGES), only=FLOATS)
CONSTANT_PAIRS = Sample(*(exactly(x.literal, constant=True) for x in PAIRS.args), only=FLOATS)
MISMATCH = refuses(RuntimeError, "do not broadcast", t(2, 3), t(2))
NO_BOOL = refuses(RuntimeError, "bool", mask(3), mask(3))


def unary(name, x=t, dtypes=ALL, refusals=(), extremes=EXTREMES):
    return Entry(name, [Sample(x(3, 8)), Sample(extremes, only=FLOATS)], dtypes, refusals)


def binary(name, *more, y=t, dtypes=ALL, refusals=(), pairs=PAIRS):
    samples = [Sample(t(3, 8), y(3, 8)), Sample(t(2, 1), y(2)), pairs, *more]
    return Entry(name, samples, dtypes, [MISMATCH, *refusals])


def with_numbers(only=NUMBERS):
    return Sample(t(3, 8), 2, only=only), Sample(t(3, 8), -0.75, only=only)


UNARY = [
    *(unary(name) for name in ("exp", "expm1", "sin", "cos", "tanh", "sigmoid", "erf", "sign")),
    *(unary(name, positive) for name in ("log", "log1p", "sqrt", "rsqrt", "reciprocal")),
    *(unary(name, dtypes=NUMBERS) for name in ("floor", "ceil", "round", "square", "relu")),
    *(unary(name) for name in ("isnan", "isinf", "isfinite")),
    unary("abs", dtypes=NUMBERS),
    unary("neg", dtypes=NUMBERS, refusals=[refuses(RuntimeError, "bool", mask(3))]),
    Entry("bitwise_not", [Sample(t(3, 8))], EXACT, [refuses(RuntimeError, "integer", t(3))]),
]

PROMOTIONS = [
    Sample(t(8), t(8, dtype="int64")),
    Sample(t(8), t(dtype="float64")),
    Sample(t(8), t(8, dtype="float16")),
    Sample(t(8), t(8, dtype="int8")),
    Sample(t(), t(dtype="int32")),
    Sample(t(8), True),
]

ARITHMETIC = [
    binary(
        "add",
        *with_numbers(ALL),
        *PROMOTIONS,
        Sample(t(8), t(8), alpha=3, only=NUMBERS),
        Sample(t(1), exactly([200], "uint8"), alpha=2, only=["int64"]),
    ),
    binary(
        "sub",
        *with_numbers(),
        Sample(t(8), t(8), alpha=0.5, only=FLOATS),
        dtypes=NUMBERS,
        refusals=[NO_BOOL],
    ),
    binary(
        "mul",
        *with_numbers(ALL),
        Sample(t(8), 1 / 7),
        Sample(t(8), inf, smooth=False),
        Sample(exactly([3e4]), exactly(1e-8, "float32", constant=True), only=["float16"]),
        Sample(t(8), np.float32(3)),
    ),
    binary(
        "div",
        *with_numbers(),
        Sample(t(8), positive(8), rounding_mode="floor", only=NUMBERS),
        Sample(t(8), positive(8), rounding_mode="trunc", only=NUMBERS),
        y=positive,
        refusals=[refuses(RuntimeError, "rounding_mode", t(3), t(3), rounding_mode="up")],
    ),
    Entry(
        "floor_divide",
        [
            Sample(t(3, 8, constant=True), positive(3, 8, constant=True)),
            Sample(t(8, constant=True, low=-7, high=7), -2, only=(*FLOATS, "int64", "int8")),
            CONSTANT_PAIRS,
        ],
        NUMBERS,
    ),
    binary(
        "remainder",
        Sample(t(8, low=-7, high=7), -2, only=(*FLOATS, "int64", "int8")),
        y=positive,
        dtypes=NUMBERS,
        pairs=CONSTANT_PAIRS,
    ),
    Entry(
        "pow",
        [
            Sample(positive(3, 8), positive(3, 8)),
            *(Sample(positive(8), power) for power in (0, 1, 2, 3, 2.0, 0.5, -0.5, -1.0, 1.7)),
            Sample(2, positive(8)),
            Sample(exactly([0.0, 0.0, 0.0, -2.0]), exactly([0.0, 1.0, 2.0, 3.0]), only=FLOATS),
            Sample(exactly([1, -1, -1, 2]), exactly([-2, -2, -3, -1]), only=["int64"]),
            CONSTANT_PAIRS,
        ],
        NUMBERS,
        [refuses(RuntimeError, "negative", t(3, dtype="int64"), -1)],
    ),
    binary("maximum"),
    binary("minimum"),
    binary("clamp_min", *with_numbers(), dtypes=NUMBERS),
    binary("clamp_max", *with_numbers(), dtypes=NUMBERS),
    Entry(
        "clamp",
        [
            Sample(t(3, 8), 0, 1),
            Sample(t(8), max=0.5),
            Sample(t(8), 1, 0),
            Sample(t(3, 8), t(8, high=0), positive(3, 1)),
            Sample(EXTREMES, -1, 1, only=FLOATS),
        ],
        NUMBERS,
        [
            refuses(RuntimeError, "at least one", t(3)),
            refuses(RuntimeError, "overflow", t(3, dtype="uint8"), 0, 300),
        ],
    ),
    Entry("lerp", [Sample(t(3, 8), t(3, 8), t(3, 8)), Sample(t(8), t(8), 0.3)], FLOATS),
    Entry("addcmul", [Sample(t(3, 8), t(3, 8), t(8), value=2)], NUMBERS),
    Entry("addcdiv", [Sample(t(3, 8), t(3, 8), positive(8), value=-0.5)], FLOATS),
]


def truths(*shape, **options):
    """Constant: after an in-place logical op, PyTorch wrongly keeps the old history."""
    return t(*shape, constant=True, **options)


COMPLEX_TRUTHS = exactly([0j, 1, 1j, complex(0, nan), complex(-0.0, -0.0)], constant=True)
TRUTH_PAIRS = [
    Sample(truths(3, 8), truths(3, 8)),
    Sample(truths(2, 1), truths(2)),
    Sample(truths(8), mask(8)),
    Sample(exactly([[0], [1]], constant=True), exactly([0, 0.5, 1e-60], "float64", constant=True)),
    CONSTANT_PAIRS,
    Sample(COMPLEX_TRUTHS, exactly([[0j], [2j]], constant=True), only=COMPLEX),
]

COMPARISONS = [
    *(
        binary(name, *with_numbers(), Sample(exactly([0.1, 0.3]), 0.1, only=FLOATS))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    ),
    *(
        Entry(f"logical_{name}", TRUTH_PAIRS, ALL + COMPLEX, [MISMATCH])
        for name in ("and", "or", "xor")
    ),
    Entry(
        "logical_not",
        [
            Sample(truths(3, 8)),
            Sample(CONSTANT_PAIRS.args[1], only=FLOATS),
            Sample(COMPLEX_TRUTHS, only=COMPLEX),
        ],
        ALL + COMPLEX,
    ),
    *(
        Entry(
            f"bitwise_{name}",
            [Sample(t(3, 8), t(3, 8)), Sample(t(8), 3)],
            EXACT,
            [refuses(RuntimeError, "integer", t(3), t(3))],
        )
        for name in ("and", "or", "xor")
    ),
    Entry(
        "where",
        [
            Sample(mask(3, 8), t(3, 8), t(3, 8)),
            Sample(mask(3, 1), t(8), 0.5),
            Sample(mask(8), 1, 2.5, only=ONCE),
            Sample(mask(13), EXTREMES, -inf, only=FLOATS),
        ],
        refusals=[refuses(RuntimeError, "must be a bool", t(3), t(3), t(3))],
    ),
    Entry("Tensor.where", [Sample(t(3, 8), mask(3, 8), t(3, 8))], ONCE),
    Entry(
        "masked_fill",
        [
            Sample(t(3, 8), mask(3, 8), 1),
            Sample(t(3, 8), mask(8), -inf, only=FLOATS, smooth=False),
            Sample(t(3, 8), mask(3, 1), t()),
        ],
        refusals=[
            refuses(RuntimeError, "must be a bool", t(3), t(3), 0),
            refuses(RuntimeError, "0-d", t(3), mask(3), t(3)),
            refuses(RuntimeError, "overflow", t(3, dtype="float16"), mask(3), -1e9),
            refuses(RuntimeError, "overflow", t(3, dtype="int64"), mask(3), -inf),
        ],
    ),
    Entry(
        "isclose",
        [
            Sample(t(3, 8), t(3, 8), rtol=0.5, atol=0.25),
            PAIRS,
            Sample(EXTREMES, EXTREMES, equal_nan=True, only=FLOATS),
        ],
        ("float32", "float64", "int64"),
        [refuses(RuntimeError, "did not match", t(3), t(3, dtype="float64"))],
    ),
    Entry("allclose", [Sample(t(8), t(8)), Sample(t(8), t(8), atol=5)], ONCE, waits=True),
    Entry(
        "equal",
        [Sample(t(8), t(8)), Sample(exactly([1, 0]), exactly([1, 0])), Sample(t(2), t(1, 2))],
        ("float32", "int64"),
        waits=True,
    ),
]


def operators(name, dtypes=("float32", "int64"), reflects=True, in_place=True):
    """An operator between tensors, with a number on either side, and its augmented form."""
    plain = getattr(operator, f"__{name}__")

    def call(x, y):
        # PyTorch has no gradient for the remainder of a number.
        results = [plain(x, y), plain(x, 2), plain(3, y.detach() if name == "mod" else y)]
        if in_place:
            target = results[0].clone()
            assert getattr(operator, f"__i{name}__")(target, y) is target
            results.append(target)
        return results

    also = [f"Tensor.__r{name}__"] * reflects + [f"Tensor.__i{name}__"] * in_place
    constant = name == "floordiv"  # PyTorch has no gradient for it
    operand = t(3, 8, low=1, high=2, constant=constant)
    return Entry(f"Tensor.__{name}__", [Sample(operand, operand)], dtypes, call=call, also=also)


OPERATORS = [
    *map(operators, ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")),
    *(operators(name, INTEGERS[:1]) for name in ("and", "or", "xor")),
    *(operators(name, ONCE, False, False) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(Entry(f"Tensor.__{name}__", [Sample(t(3, 8))], ONCE) for name in ("neg", "pos", "abs")),
    Entry("Tensor.__invert__", [Sample(t(3, 8))], ["bool"]),
    Entry(
        "Tensor.__contains__",
        [Sample(t(3, 8), 7), Sample(exactly([1, 7]), 7)],
        ONCE,
        waits=True,
    ),
]

ENTRIES = UNARY + ARITHMETIC + COMPARISONS + OPERATORS
