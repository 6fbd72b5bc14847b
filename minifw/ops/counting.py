"""Counting values. Most of these read a value to decide a shape, and so wait."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw.core import dtypes
from minifw.ops.checks import check_floating
from minifw.ops.creation import arange, linspace
from minifw.ops.keywords import numpy_keywords
from minifw.ops.padding import pad
from minifw.ops.reductions import Dims
from minifw.ops.scans import first_above

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


def numel(input: Tensor) -> int:
    """The number of elements."""
    return input.numel()


@numpy_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements along `dim` are not zero."""
    return (input != 0).sum(dim)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in order whatever `sorted` says."""
    items = input.detach().flatten() if dim is None else input.detach().movedim(dim, 0)
    rows = items.reshape(len(items), math.prod(items.shape[1:]))
    order = arange(len(rows), device=input.device)
    for column in reversed(rows.unbind(1)):  # stable sorts, so the first column decides last
        order = order[column[order].argsort()]
    rows = rows[order]
    is_first = (rows != rows.roll(1, 0)).any(1).bool()
    is_first[:1] = True
    starts = is_first.nonzero().squeeze(1)
    results = [items[order[starts]].movedim(0, dim or 0).contiguous()]
    if return_inverse:
        inverse = order.scatter(0, order, is_first.cumsum(0) - 1)
        results.append(inverse.view(input.shape) if dim is None else inverse)
    if return_counts:
        results.append(pad(starts, (0, 1), value=len(rows))[1:] - starts)
    return tuple(results) if results[1:] else results[0]


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2 and so on occurs, or the sum of its occurrences' weights."""
    is_vector = input.ndim == 1 and input.dtype.category == dtypes.INTEGER
    if not is_vector or minlength < 0 or (len(input) and input.amin() < 0):
        raise RuntimeError(
            "bincount: expected a vector of non-negative integers and a minlength of at least 0, "
            f"but got {tuple(input.shape)}, {input.dtype}, and {minlength}."
        )
    if weights is not None and weights.shape != input.shape:
        raise RuntimeError(f"bincount: {tuple(weights.shape)} weights for {len(input)} values.")
    size = max(int(input.amax()) + 1 if len(input) else 0, minlength)
    if weights is None or not len(input):
        terms = input.new_ones(input.shape, dtype=dtypes.int64)
    else:
        terms = weights.detach() if weights.dtype is dtypes.float32 else weights.detach().double()
    return terms.new_zeros(size).scatter_add(0, input.long(), terms)


def _even_edges(x: Tensor, bins: int, limits: Sequence[float] | None) -> Tensor:
    if limits is None:
        limits = (x.amin().item(), x.amax().item()) if len(x) else (0, 1)
    low, high = limits
    if bins < 1 or not (low <= high and math.isfinite(high - low)):
        raise RuntimeError(
            f"histogram: expected at least one bin and a finite range, but got {bins} and "
            f"[{low}, {high}]."
        )
    margin = 0.5 * (low == high)
    return linspace(low - margin, high + margin, bins + 1, dtype=x.dtype, device=x.device)


def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """Counts in `bins` even bins, or between given edges. The last bin includes its upper edge."""
    check_floating("histogram", input=input, weight=weight)
    x: Tensor = input.detach().flatten()
    given: Any = bins
    if not getattr(bins, "ndim", 0):
        edges = _even_edges(x, operator.index(bins), range)
    elif given.ndim == 1 and len(given) > 1 and given.dtype is x.dtype and range is None:
        edges = given.detach().clone()
    else:
        raise RuntimeError(f"histogram: edges must be two or more {x.dtype} values, and no range.")
    if weight is not None and weight.shape != input.shape:
        raise RuntimeError(f"histogram: weight {weight.shape} must be shaped like {input.shape}.")
    count = len(edges) - 1
    places = first_above(edges[1:], x)
    terms = x.new_ones(x.shape) if weight is None else weight.detach().flatten()
    terms = terms.double().where((x >= edges[0]) & (x <= edges[-1]), 0)  # float32 counts to 2^24
    totals = terms.new_zeros(count).scatter_add(0, places, terms)
    if density:
        totals = totals / totals.sum() / (edges[1:] - edges[:-1])
    return Histogram(totals.to(x.dtype), edges)
