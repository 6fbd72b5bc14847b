"""What an entry of the table is made of."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from tests.oracle import numpy_type

FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int64", "uint8", "int32", "int8", "int16")
NUMBERS = FLOATS + INTEGERS
EXACT = (*INTEGERS, "bool")
ALL = FLOATS + EXACT
COMPLEX = ("complex64", "complex128")
ONCE = ("float32",)  # for samples whose own arguments decide the dtype

inf, nan = math.inf, math.nan


@dataclasses.dataclass(frozen=True)
class Input:
    """A tensor argument. Without a `dtype` of its own, it takes the one under test."""

    shape: tuple[int, ...]
    dtype: str | None = None
    low: float = -2
    high: float = 2
    literal: object = None
    constant: bool = False  # it never requires grad

    def array(self, dtype, random):
        element = numpy_type(self.dtype or dtype)
        if self.literal is not None:
            return np.array(self.literal).astype(element)
        if element.kind == "c":
            real, imag = (
                dataclasses.replace(self, dtype="float64").array(dtype, random) for _ in range(2)
            )
            return np.asarray(real + 1j * imag).astype(element)
        if element.kind == "b":
            return np.asarray(random.random(self.shape) < 0.5)
        if element.kind in "iu":
            low = math.ceil(max(self.low, 0) if element.kind == "u" else self.low)
            return np.asarray(random.integers(low, self.high, self.shape, element, endpoint=True))
        # Spread evenly and then shuffled, so that no two elements tie, even in a half type.
        count = math.prod(self.shape)
        fractions = (random.permutation(count) + random.uniform(0.3, 0.7, count)) / max(count, 1)
        return (self.low + (self.high - self.low) * fractions).reshape(self.shape).astype(element)


def t(*shape, **options):
    return Input(shape, **options)


def positive(*shape, **options):
    return Input(shape, low=0.5, high=3, **options)


def mask(*shape):
    return Input(shape, "bool")


def index(size, *shape, dtype="int64", low=0):
    """Indices below `size`. There are usually duplicates."""
    return Input(shape, dtype, low, size - 1)


def exactly(literal, dtype=None, **options):
    """Given values, such as ties and infinities. Finite differences are not taken at them."""
    return Input(np.shape(literal), dtype, literal=literal, **options)


@dataclasses.dataclass(frozen=True)
class Attribute:
    """An argument that each library has its own object for, such as `float64`."""

    name: str


DTYPE, DEVICE = Attribute("the dtype under test"), Attribute("the device under test")


def _mapped(function, value):
    is_nested = type(value) in (list, tuple)
    return type(value)(_mapped(function, x) for x in value) if is_nested else function(value)


class Sample:
    """The arguments of one call. `only` narrows the entry's dtypes.

    Without `smooth`, finite differences would not give the gradient, so only PyTorch judges it.
    """

    def __init__(self, *args, only=ALL + COMPLEX, smooth=True, **kwargs):
        self.args, self.kwargs, self.only, self.smooth = args, kwargs, only, smooth

    def map(self, function):
        """The same call with `function` applied to each argument, inside lists and tuples too."""
        kwargs = {name: _mapped(function, value) for name, value in self.kwargs.items()}
        return Sample(*_mapped(function, self.args), only=self.only, smooth=self.smooth, **kwargs)

    def inputs(self):
        found = []
        self.map(found.append)
        return [value for value in found if isinstance(value, Input)]

    def __repr__(self):
        return f"{self.args} {self.kwargs}"


@dataclasses.dataclass
class Refusal:
    """A call that must fail. PyTorch refuses it with the same type of error, unless `own`."""

    error: type
    match: str
    sample: Sample
    own: bool = False


def refuses(error, match, *args, own=False, **kwargs):
    return Refusal(error, match, Sample(*args, **kwargs), own)


@dataclasses.dataclass
class Entry:
    """One op. Its first sample is the typical one, from which layouts and sizes are varied.

    `name` is "add", "F.linear", "linalg.eigh" or "Tensor.view". The entry also covers the same
    function under its other paths, and the in-place method if there is one.
    """

    name: str
    samples: Sequence[Sample]
    dtypes: Sequence[str] = ALL
    refusals: Sequence[Refusal] = ()
    call: Callable | None = None  # for both libraries, where the name cannot simply be called
    oracle: Callable | None = None  # a formula in PyTorch, where that lacks the op
    also: Sequence[str] = ()  # further names that `call` exercises
    random: bool = False  # PyTorch judges shape and dtype, and the CPU judges other devices' values
    waits: bool = False  # it reads a value, so a compiled call finishes eagerly
    composite: bool = False  # of ops that the table covers, so the simulator checks values alone
    takes_0d: bool = True  # False where 0-d inputs mean nothing, though the oracle accepts them
