"""Random tensors. Element i's bits depend only on the seed, the call number and i."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.bad_indices import BAD_CHANCE
from minifw.core.dtypes import Array
from minifw.core.generator import Generator, default_generator
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.ops import philox
from minifw.ops.creation import LikeOptions, Options, blank, blank_like, filled
from minifw.ops.requiring import check_all
from minifw.ops.views import view_as_complex
from minifw.ops.writes import is_recorded

if TYPE_CHECKING:
    from minifw._tensor import Tensor

# Fractions of this many bits are exact in the type, so none rounds up to 1.
PRECISION = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


def _fractions(key: Array, call: int, count: int, element: dtypes.dtype) -> Array:
    bits, precision = 8 * dtypes.widened(element).itemsize, PRECISION[element]
    numerators = philox.draws(key, call, count, bits) >> (bits - precision)
    fractions: Array = numerators.astype(dtypes.widened(element).numpy) * 2.0**-precision
    return fractions


def _open_fractions(key: Array, call: int, layout: Layout, wide: np.dtype[Any]) -> Array:
    numbers = philox.draws(key, call, layout.numel, 8 * wide.itemsize)
    return philox.open_fractions(numbers, wide).reshape(layout.shape)


def _high_product(x: Array, y: int) -> Any:
    """The upper half of a 128-bit product."""
    (x_high, x_low), (y_high, y_low) = (x >> 32, x & 0xFFFFFFFF), divmod(y, 2**32)
    middle = x_high * y_low + (x_low * y_low >> 32)
    carry = (middle & 0xFFFFFFFF) + x_low * y_high
    return x_high * y_high + (middle >> 32) + (carry >> 32)


class Sampler(Op):
    """Fills a contiguous `layout`. `key` and `call` come from `Generator._draw`."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = "random"

    def infer(self, key: Layout, call: type, *parameters: type, layout: Layout) -> Layout:
        return layout

    def kernel_settings(self, signature: Signature) -> dict[str, Any]:
        precision = PRECISION.get(signature.outputs[0].dtype, 0)
        return {"distribution": self.name, "precision": precision}


class Uniform(Sampler):
    def reference(self, key: Array, call: int, low: float, span: float, *, layout: Layout) -> Any:
        return _fractions(key, call, layout.numel, layout.dtype).reshape(layout.shape) * span + low


class Normal(Sampler):
    """Box-Muller: elements 2i and 2i + 1 share a radius and an angle."""

    def reference(self, key: Array, call: int, mean: float, std: float, *, layout: Layout) -> Any:
        count = layout.numel
        pairs = _fractions(key, call, count + count % 2, dtypes.widened(layout.dtype))
        radius, angle = np.sqrt(-2 * np.log(1 - pairs[0::2])), 2 * math.pi * pairs[1::2]
        pairs[0::2], pairs[1::2] = radius * np.cos(angle), radius * np.sin(angle)
        return pairs[:count].reshape(layout.shape) * std + mean


class Exponential(Sampler):
    def reference(self, key: Array, call: int, mean: float, least: float, *, layout: Layout) -> Any:
        fractions = _open_fractions(key, call, layout, dtypes.widened(layout.dtype).numpy)
        return np.maximum(-np.log1p(-fractions) * mean, least)


class Bernoulli(Sampler):
    """`chance` is a float, or a contiguous tensor of the result's shape."""

    checks_indices = True
    blamed = BAD_CHANCE.format("bernoulli")

    def kernel_settings(self, signature: Signature) -> dict[str, Any]:
        return {**super().kernel_settings(signature), "blamed": self.blamed}

    def reference(self, key: Array, call: int, chance: Any, *, layout: Layout) -> Any:
        if isinstance(chance, float):
            chance = np.asarray(chance, "f8" if layout.dtype is dtypes.float64 else "f4")
        check_all((chance >= 0) & (chance <= 1), self.blamed)
        return _open_fractions(key, call, layout, chance.dtype) < chance


class Integers(Sampler):
    """The span times a fraction of 64 bits, so that the bias is negligible."""

    def reference(self, key: Array, call: int, low: int, span: int, *, layout: Layout) -> Any:
        offsets = _high_product(philox.draws(key, call, layout.numel, 64), span)
        return (offsets.astype(np.int64) + low).reshape(layout.shape)


class Keep(Sampler):
    """Dropout's mask: true where a 16-bit draw reaches the threshold."""

    def reference(self, key: Array, call: int, threshold: int, *, layout: Layout) -> Any:
        return (philox.draws(key, call, layout.numel, 16) >= threshold).reshape(layout.shape)


UNIFORM, NORMAL, INTEGERS, KEEP = Uniform(), Normal(), Integers(), Keep()
EXPONENTIAL, BERNOULLI = Exponential(), Bernoulli()


def draw(like: Tensor, generator: Generator | None = None) -> tuple[Tensor, int]:
    """The key and call number for one random op on `like`'s device."""
    return (generator or default_generator)._draw(like._storage.backend)


def _sample(op: Sampler, like: Tensor, generator: Generator | None, *parameters: Any) -> Tensor:
    """A new tensor. A complex one has the parameters in each part."""
    is_complex = like.dtype.is_complex
    element, shape = dtypes.real_of(like.dtype), (*like.shape, 2) if is_complex else like.shape
    drawn = op(*draw(like, generator), *parameters, layout=Layout.dense(element, shape))
    return view_as_complex(drawn) if is_complex else drawn


def sample_into(
    op: Sampler, target: Tensor, generator: Generator | None, *parameters: Any
) -> Tensor:
    """Give a blank tensor its values, in one kernel if it is contiguous and real."""
    if target.dtype.is_complex or not target._layout.is_contiguous:
        return filled(target, _sample(op, target, generator, *parameters))
    return op(*draw(target, generator), *parameters, layout=target._layout, out=target)


def resample(op: Sampler, target: Tensor, generator: Generator | None, *parameters: Any) -> Tensor:
    """`sample_into` a user's tensor, which may have history."""
    if is_recorded(f"{op.name}_", target, []):
        return target.copy_(_sample(op, target, generator, *parameters))
    return sample_into(op, target, generator, *parameters)


def _fractional(op: str, tensor: Tensor) -> Tensor:
    if not tensor.dtype.is_differentiable:
        raise RuntimeError(f"{op}: expected a floating point dtype, not {tensor.dtype}.")
    return tensor


def moments(op: str, like: Tensor, mean: float, std: float) -> tuple[float, float]:
    """`Normal`'s parameters. The two parts of a complex number share the variance."""
    if not (0 <= std < math.inf and math.isfinite(mean)):
        raise RuntimeError(
            f"{op}: std must be at least 0, and it and the mean finite, not {std} and {mean}."
        )
    return float(mean), float(std) * math.sqrt(0.5 if _fractional(op, like).dtype.is_complex else 1)


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, which serves every device."""
    return default_generator.manual_seed(seed)


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


def rand(*size: Any, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Uniform in [0, 1)."""
    tensor = blank(size, dtypes.float32, **options)
    return sample_into(UNIFORM, _fractional("rand", tensor), generator, 0.0, 1.0)


def randn(*size: Any, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    tensor = blank(size, dtypes.float32, **options)
    return sample_into(NORMAL, tensor, generator, *moments("randn", tensor, 0, 1))


def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[LikeOptions]
) -> Tensor:
    tensor = blank_like(input, **options)
    return sample_into(UNIFORM, _fractional("rand", tensor), generator, 0.0, 1.0)


def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[LikeOptions]
) -> Tensor:
    tensor = blank_like(input, **options)
    return sample_into(NORMAL, tensor, generator, *moments("randn", tensor, 0, 1))


@functools.cache
def whole_numbers(element: dtypes.dtype) -> tuple[int, int]:
    """The ends of the range in which a type holds every integer."""
    if element.category == dtypes.INTEGER:
        return int(np.iinfo(element.numpy).min), int(np.iinfo(element.numpy).max)
    most = 2 ** PRECISION.get(element, 0)
    return -most if element.is_floating_point else 0, most


def randint(
    low: int = 0,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers in [low, high). `randint(high, size)` starts at 0."""
    if high is None or isinstance(high, Sequence):
        size = size if high is None else high
        low, high = 0, low
    if not isinstance(size, Sequence):
        raise TypeError("randint: a tuple of sizes is required, as in randint(10, (3,)).")
    return integers_into(blank(size, dtypes.int64, **options), low, high, generator)


def integers_into(tensor: Tensor, low: int, high: int, generator: Generator | None) -> Tensor:
    if int(low) != low or int(high) != high:
        raise TypeError(f"randint: the bounds must be whole numbers, not {low} and {high}.")
    low, high, element = int(low), int(high), tensor.dtype
    if high - low >= 2**63:
        raise RuntimeError(f"randint: [{low}, {high}) must hold fewer than 2**63 numbers.")
    least, most = whole_numbers(element)
    if element.is_complex or not least <= low < high <= most + 1:
        raise RuntimeError(f"randint: [{low}, {high}) is empty or does not fit in {element}.")
    return sample_into(INTEGERS, tensor, generator, low, high - low)


def uniform_(
    input: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    if not (a <= b and math.isfinite(b - a)):
        raise RuntimeError(f"uniform_: expected a finite range, but got [{a}, {b}).")
    return resample(UNIFORM, _fractional("uniform_", input), generator, float(a), float(b - a))


def normal_(
    input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    return resample(NORMAL, input, generator, *moments("normal_", input, mean, std))
