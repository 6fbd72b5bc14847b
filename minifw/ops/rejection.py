"""Gamma, beta and Poisson draws, by rejection. `rejection.cu` takes the same steps.

Each element has Philox blocks of its own, one for each attempt, so no call can reach another's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.bad_indices import BAD_PARAMETERS, BAD_RATE
from minifw.core.dtypes import Array
from minifw.core.generator import Generator
from minifw.core.layout import Layout, as_ints, broadcast_shapes
from minifw.core.op import Op
from minifw.core.tensor_base import TensorBase
from minifw.ops import philox
from minifw.ops.checks import check_floating
from minifw.ops.creation import Options, empty
from minifw.ops.elementwise import common_dtype
from minifw.ops.limits import finfo
from minifw.ops.random import draw
from minifw.ops.requiring import check_all

if TYPE_CHECKING:
    from minifw._tensor import Tensor

ATTEMPTS = 64  # over 70% are accepted, so that all fail less than once in 1e33 draws
Blocks = Callable[[Array, int], Array]  # from elements and a number to four words for each


def _gamma_parts(shape: Array, blocks: Blocks, lane: int) -> tuple[Array, Array]:
    """Marsaglia and Tsang's method. A draw is body * exp(log_boost / shape)."""
    body, log_boost = np.where(shape < 1, shape + 1, shape) - 1 / 3, np.zeros_like(shape)
    waiting = np.arange(len(shape))
    for attempt in range(ATTEMPTS):
        if not len(waiting):
            break
        u = philox.open_fractions(blocks(waiting, 2 * attempt + lane).T, shape.dtype)
        d = body[waiting]
        x = np.sqrt(-2 * np.log(u[0])) * np.cos(2 * math.pi * u[1])
        t = x / (3 * np.sqrt(d))
        # x²/2 + d(1 - v + ln v) for v = (1 + t)³, in forms that do not cancel when d is huge.
        is_near = np.abs(t) < 0.02
        series = -t * t * t * t * (0.25 - t * (0.2 - t / 6))
        bound = d * np.where(is_near, series, np.log1p(t) - t * (1 - t * (0.5 - t / 3))) * 3
        accepted = (t > -1) & ((u[2] < 1 - 0.0331 * np.square(x * x)) | (np.log(u[2]) < bound))
        drawn = np.where(is_near, d + d * (t * (3 + t * (3 + t))), d * (1 + t) ** 3)
        done, waiting = waiting[accepted], waiting[~accepted]
        body[done], log_boost[done] = drawn[accepted], np.log(u[3][accepted])
    return body, np.where(shape < 1, log_boost, 0)


def _wide_fractions(words: Array) -> Array:
    return philox.open_fractions(words.view(np.uint64).T, np.dtype(np.float64))


def _poisson_by_inversion(rate: Array, fractions: Array) -> Array:
    """`left` is k! times what the fraction exceeds the distribution function at k by."""
    term, counts = np.exp(-rate), np.zeros_like(rate)
    left = fractions - term
    for k in range(1, ATTEMPTS + 1):
        if not (goes_on := left >= 0).any():
            break
        counts += goes_on
        term = term * rate
        left = left * k - term
    return counts


def _log_poisson_mass(k: Array, rate: Array) -> Any:
    """For large counts by Stirling's series, since the plain terms cancel."""
    from scipy.special import gammaln  # slow to import

    stirling = (1 / 12 - 1 / (360 * k * k)) / k + np.log(2 * math.pi * k) / 2
    large = (k - rate) - k * np.log1p((k - rate) / rate) - stirling
    return np.where(k < 16, k * np.log(rate) - rate - gammaln(k + 1), large)


class Rejection(Op):
    """Fills a contiguous tensor. Two parameters, tensors or floats, broadcast to it."""

    checks_indices = True
    blamed: str
    sample: Callable[..., Array]

    def __init__(self) -> None:
        super().__init__()
        self.kernel = "rejection"

    def infer(self, key: Layout, call: type, a: Any, b: Any, *, layout: Layout) -> Layout:
        return layout

    def kernel_settings(self, signature: Signature) -> dict[str, Any]:
        least = float(finfo(signature.outputs[0].dtype).tiny)
        return {"distribution": self.name, "blamed": self.blamed.format(self.name), "least": least}

    def allows(self, a: Array, b: Array) -> Any:
        return (np.minimum(a, b) > 0) & (np.maximum(a, b) < math.inf)

    def reference(self, key: Array, call: int, a: Any, b: Any, *, layout: Layout) -> Any:
        wide = dtypes.widened(layout.dtype).numpy
        a, b = (np.broadcast_to(np.asarray(x, wide), layout.shape).ravel() for x in (a, b))
        check_all(self.allows(a, b), self.blamed.format(self.name))

        def blocks(elements: Array, number: int) -> Array:
            return philox.blocks(key, call, elements | number << 48)

        return self.sample(a, b, blocks, layout.dtype).reshape(layout.shape)


class Gamma(Rejection):
    blamed = BAD_PARAMETERS

    def sample(self, shape: Array, scale: Array, blocks: Blocks, element: dtypes.dtype) -> Any:
        body, log_boost = _gamma_parts(shape, blocks, 0)
        root = np.exp(log_boost / shape / 2)  # the whole boost could underflow before the scale
        return np.maximum((body * root) * (scale * root), finfo(element).tiny)


class Beta(Rejection):
    """A / (A + B) for two gamma draws, from their logarithms: both may be too small to hold."""

    blamed = BAD_PARAMETERS

    def sample(self, alpha: Array, beta: Array, blocks: Blocks, element: dtypes.dtype) -> Any:
        (a, a_boost), (b, b_boost) = _gamma_parts(alpha, blocks, 0), _gamma_parts(beta, blocks, 1)
        smaller = np.minimum(alpha, beta)
        gap = (b_boost * (smaller / beta) - a_boost * (smaller / alpha)) / smaller
        return 1 / (1 + np.where(smaller >= 1, b / a, np.exp(np.log(b) - np.log(a) + gap)))


class Poisson(Rejection):
    """Inversion for rates below 10, else Hörmann's PTRS. The second parameter is unused."""

    blamed = BAD_RATE

    def allows(self, a: Array, b: Array) -> Any:
        return (a >= 0) & (a < math.inf)

    def sample(self, rates: Array, _: Array, blocks: Blocks, element: dtypes.dtype) -> Any:
        rates = rates.astype(np.float64)
        counts, (small,), (waiting,) = np.floor(rates), np.where(rates < 10), np.where(rates >= 10)
        counts[small] = _poisson_by_inversion(rates[small], _wide_fractions(blocks(small, 0))[0])
        for attempt in range(ATTEMPTS):
            if not len(waiting):
                break
            rate, (u, v) = rates[waiting], _wide_fractions(blocks(waiting, attempt))
            b = 0.931 + 2.53 * np.sqrt(rate)
            a, s = 0.02483 * b - 0.059, 0.5 - np.abs(u - 0.5)
            k = np.floor((2 * a / s + b) * (u - 0.5) + rate + 0.43)
            height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (s * s) + b)
            is_possible = (k >= 0) & ((s >= 0.013) | (v <= s))
            accepted = (s >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
            accepted |= is_possible & (np.log(height) <= _log_poisson_mass(k, rate))
            counts[waiting[accepted]] = k[accepted]
            waiting = waiting[~accepted]
        return counts


GAMMA, BETA, POISSON = Gamma(), Beta(), Poisson()


def _drawn(
    op: Rejection,
    size: Sequence[int] | None,
    generator: Generator | None,
    options: Options,
    **parameters: Any,
) -> Tensor:
    tensors: dict[str, Any] = {n: x for n, x in parameters.items() if isinstance(x, TensorBase)}
    check_floating(op.name, **tensors)
    shape = broadcast_shapes(op.name, (), *(x.shape for x in tensors.values()))
    size = shape if size is None else as_ints([size])
    if broadcast_shapes(op.name, shape, size) != size:
        raise RuntimeError(f"{op.name}: parameters of shape {shape} do not broadcast to {size}.")
    if tensors:
        element = common_dtype([x._layout for x in tensors.values()])
        device = max(tensors.values(), key=lambda x: (x.ndim > 0, not x.is_cpu)).device
        options["dtype"] = options.get("dtype") or element
        options["device"] = options.get("device") or device
    result = empty(size, **options)
    check_floating(op.name, dtype=result)
    limits = finfo(dtypes.widened(result.dtype))
    operands = []
    for name, x in parameters.items():
        if name in tensors:
            operands.append(x.detach() if x.ndim else x.detach().to(result.device))
        elif limits.tiny <= x <= limits.max:
            operands.append(float(x))
        else:
            raise RuntimeError(
                f"{op.name}: {name} must be above 0 and finite as {limits.dtype}, not {x}."
            )
    return op(*draw(result, generator), *operands, layout=result._layout, out=result)


def gamma(
    shape: Tensor | float,
    scale: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws with density proportional to `x^(shape - 1) exp(-x / scale)`, and no history.

    The parameters broadcast together, and to `size` if given. No draw is below the smallest
    normal number of its type.
    """
    return _drawn(GAMMA, size, generator, options, shape=shape, scale=scale)


def beta(
    alpha: Tensor | float,
    beta: Tensor | float,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws with density proportional to `x^(alpha - 1) (1 - x)^(beta - 1)`, and no history.

    The parameters broadcast together, and to `size` if given. A draw may round to 0 or 1.
    """
    return _drawn(BETA, size, generator, options, alpha=alpha, beta=beta)


def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """A count at each element's rate, in the rates' own type and with no history."""
    check_floating("poisson", input=input)
    return _drawn(POISSON, None, generator, {}, input=input, unused=1.0)
