"""Sums, extremes, and the statistics built on them."""

from __future__ import annotations

import builtins
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, Shape, as_ints, broadcast_shapes, check_dim
from minifw.core.modes import autocast_up
from minifw.core.op import Op
from minifw.core.tensor_base import TensorBase
from minifw.ops.arithmetic import maximum, minimum
from minifw.ops.comparison import where
from minifw.ops.creation import arange
from minifw.ops.elementwise import widen
from minifw.ops.keywords import numpy_keywords

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Dims: TypeAlias = int | Sequence[int] | None

LONG_SUM = 1024  # terms


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


class Reduction(Op):
    """Fold `dims` down to size 1 with an associative scalar function."""

    function: np.ufunc
    expression: str  # C++, of x and y
    identity: str  # C++, of the accumulator type T
    reads_any_float = ("x",)

    def __init__(self) -> None:
        super().__init__()
        self.kernel = "reduce"

    def infer(self, x: Layout, *, dims: Shape, dtype: dtypes.dtype) -> Layout:
        return Layout.dense(dtype, [1 if d in dims else size for d, size in enumerate(x.shape)])

    def reference(self, x: Array, *, dims: Shape, dtype: dtypes.dtype) -> Any:
        return self.function.reduce(x, dims, dtypes.widened(dtype).numpy, keepdims=True)

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        return {**signature.settings, "expression": self.expression, "identity": self.identity}


class Sum(Reduction):
    function, expression, identity = np.add, "x + y", "0"
    writes_any_float = ("out",)
    takes_complex = True

    def reference(self, x: Array, *, dims: Shape, dtype: dtypes.dtype) -> Any:
        # NumPy sums pairwise only along a row. Down a long column, float32 would drift.
        is_long = math.prod(x.shape[dim] for dim in dims) > LONG_SUM
        if is_long and dtype.is_differentiable:
            dtype = dtypes.promote_types(dtype, dtypes.float64)
        return super().reference(x, dims=dims, dtype=dtype)

    def grad_x(self, grad: Tensor, layouts: Sequence[Layout]) -> Tensor:
        return grad.to(layouts[0].dtype).expand(layouts[0].shape)


class Prod(Reduction):
    function, expression, identity = np.multiply, "x * y", "1"

    def grad_x(self, grad: Tensor, x: Tensor, dims: Shape) -> Tensor:
        """The product of the other elements. Zeros are kept apart, since they cannot be divided."""
        is_zero = x == 0
        factors, zeros = where(is_zero, 1, widen(x)), where(is_zero, x, 0)
        others = PROD(factors, dims=dims, dtype=factors.dtype) / factors
        other_zeros = SUM(is_zero, dims=dims, dtype=dtypes.int64) - is_zero.long()
        lone_zero = SUM(zeros, dims=dims, dtype=x.dtype) - zeros  # 0, but with a derivative
        return grad * where(
            other_zeros == 0, others, where(other_zeros == 1, others * lone_zero, 0)
        )


class Extreme(Reduction):
    def infer(self, x: Layout, *, dims: Shape, dtype: dtypes.dtype) -> Layout:
        if builtins.any(x.shape[dim] == 0 for dim in dims):
            raise RuntimeError(f"{self.name}: shape {x.shape} has no elements along dims {dims}.")
        return super().infer(x, dims=dims, dtype=dtype)

    def grad_x(self, grad: Tensor, x: Tensor, out: Tensor, dims: Shape) -> Tensor:
        ties = (x == out) | x.isnan()
        return where(ties, grad / SUM(ties, dims=dims, dtype=dtypes.int64), 0)


class Amax(Extreme):
    function, expression, identity = np.maximum, "maximum(x, y)", "lowest<T>()"


class Amin(Extreme):
    function, expression, identity = np.minimum, "minimum(x, y)", "highest<T>()"


SUM, PROD, AMAX, AMIN = Sum(), Prod(), Amax(), Amin()


def _checked_dims(op: str, input: Tensor, dim: Dims) -> Shape:
    """Sorted dimensions. None and () both mean all."""
    given = [check_dim(op, each, input.ndim) for each in as_ints([() if dim is None else dim])]
    if len(set(given)) < len(given):
        raise RuntimeError(f"{op}: a dimension appears twice in {dim}.")
    return tuple(d for d in range(input.ndim) if d in given or not given)


def _reduce(
    op: Reduction, input: Tensor, dim: Dims, keepdim: bool, dtype: dtypes.dtype | None = None
) -> Tensor:
    dims = _checked_dims(op.name, input, dim)
    result = op(input, dims=dims, dtype=dtype or input.dtype)
    return result if keepdim else result.squeeze(dims)._as_own()


def _count(op: str, input: Tensor, dim: Dims) -> int:
    return math.prod(input.shape[d] for d in _checked_dims(op, input, dim))


def _check_floating(op: str, element: dtypes.dtype) -> None:
    if not element.is_floating_point:
        fix = ".real, .imag or .abs()" if element.is_complex else ".float()"
        raise RuntimeError(f"{op}: expected a floating point dtype, not {element}. Use {fix}.")


@numpy_keywords
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    if dtype is None:
        input = autocast_up(input)
        dtype = input.dtype if input.dtype.is_differentiable else dtypes.int64
    elif dtype.is_complex or dtypes.promote_types(input.dtype, dtype) is not dtype:
        input = input.to(dtype)
    return _reduce(SUM, input, dim, keepdim, dtype)


@numpy_keywords
def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The product of the elements along `dim`, or of all of them."""
    element = dtype or (autocast_up(input).dtype if input.dtype.is_differentiable else dtypes.int64)
    return _reduce(PROD, input.to(element), dim, keepdim)


def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """Undo a broadcast from `size`."""
    shape = as_ints(size)
    if broadcast_shapes("sum_to_size", input.shape, shape) != input.shape:
        raise RuntimeError(f"sum_to_size: {shape} does not broadcast to {input.shape}.")
    padded = (1,) * (input.ndim - len(shape)) + shape
    dims = tuple(d for d, size in enumerate(padded) if size != input.shape[d])
    if not dims:
        return input.reshape(shape)
    return sum(input, dims, True, dtype=input.dtype).reshape(shape)._as_own()


@numpy_keywords
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    element = dtype or input.dtype
    _check_floating("mean", dtypes.real_of(element))
    total = sum(input.to(element), dim, keepdim, dtype=dtypes.widened(element))
    return (total / _count("mean", input, dim)).to(element)


@numpy_keywords
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    if isinstance(dim, bool):  # PyTorch also has the form var(input, unbiased)
        return var(input, None, dim, keepdim, correction=correction)
    _check_floating("var", input.dtype)
    x = widen(input)
    gaps = x - mean(x, dim, True)
    gaps = gaps - mean(gaps, dim, True)  # takes out the mean's rounding, so a constant gives 0
    squares = sum(gaps**2, dim, keepdim)
    freedom = _count("var", x, dim) - (int(unbiased) if correction is None else correction)
    return (squares / builtins.max(freedom, 0)).to(input.dtype)


def _root(x: Tensor, degree: float) -> Tensor:
    """A root whose gradient at 0 is 0, not NaN."""
    zero = x == 0
    return where(zero, 0, where(zero, 1, x) ** (1 / degree))


@numpy_keywords
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    variance = var(widen(input), dim, unbiased, keepdim, correction=correction)
    return _root(variance, 2).to(input.dtype)


@numpy_keywords
def norm(
    input: Tensor,
    p: float | str | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """The vector p-norm over `dim`."""
    input = input.to(dtype)
    input = input.abs() if input.dtype.is_complex else input
    _check_floating("norm", input.dtype)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm: p must be a number or 'fro', not {p!r}.")
    degree = 2 if isinstance(p, str | None) else p
    input = autocast_up(input)
    sizes = widen(input).abs()
    if math.isinf(degree):
        result = _reduce(AMAX if degree > 0 else AMIN, sizes, dim, keepdim)
    elif degree == 0:
        result = sum(sizes.sign(), dim, keepdim)
    else:
        result = _root(sum(sizes**degree, dim, keepdim), degree)
    return result.to(input.dtype)


@numpy_keywords
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    input = autocast_up(input)
    element = input.dtype if input.dtype.is_differentiable else dtypes.float32
    x = widen(input.to(element))
    peak = amax(x.detach(), dim, True) if x.numel() else sum(x.detach(), dim, True)
    shift = peak.masked_fill(peak.isinf(), 0)
    result = (sum((x - shift).exp(), dim, True).log() + shift).to(element)
    return result if keepdim else result.squeeze(_checked_dims("logsumexp", x, dim))._as_own()


@numpy_keywords
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _reduce(AMAX, input, dim, keepdim)


@numpy_keywords
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _reduce(AMIN, input, dim, keepdim)


def _any(flags: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """A sum in bool is a logical or. Here, as in PyTorch, () means no dimension at all."""
    return flags.clone() if dim in ((), []) else _reduce(SUM, flags, dim, keepdim)


def _as_flags_for(input: Tensor, flags: Tensor) -> Tensor:
    return flags.to(dtypes.uint8) if input.dtype is dtypes.uint8 else flags


@numpy_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _as_flags_for(input, _any(input.bool(), dim, keepdim))


@numpy_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _as_flags_for(input, _any(input.logical_not(), dim, keepdim).logical_not())


def _first_extreme(op: Extreme, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """The first index of the extreme value. NaN wins."""
    if dim is None or input.ndim == 0:
        index = _first_extreme(op, input.flatten(), dim or 0, False)
        return index.view([1] * input.ndim) if keepdim else index
    x = input.detach()
    found = (x == _reduce(op, x, dim, True)) | x.isnan()
    size = x.shape[dim]
    places = arange(size, device=x.device).view([-1] + [1] * (x.ndim - 1 - dim % x.ndim))
    return amin(where(found, places, size), dim, keepdim)


@numpy_keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_extreme(AMAX, input, dim, keepdim)


@numpy_keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_extreme(AMIN, input, dim, keepdim)


def _extreme_along(op: Extreme, input: Tensor, dim: int | None, keepdim: bool) -> Any:
    if dim is None:
        return _reduce(op, input, None, False)
    indices = _first_extreme(op, input, dim, True)
    found = input.gather(dim, indices), indices
    return ValuesAndIndices(*(x if keepdim else x.squeeze(dim)._as_own() for x in found))


@numpy_keywords
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; `(values, indices)` along a `dim`; or `maximum` with a tensor."""
    if isinstance(dim, TensorBase):
        return maximum(input, dim)
    return _extreme_along(AMAX, input, dim, keepdim)


@numpy_keywords
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest element; `(values, indices)` along a `dim`; or `minimum` with a tensor."""
    if isinstance(dim, TensorBase):
        return minimum(input, dim)
    return _extreme_along(AMIN, input, dim, keepdim)
