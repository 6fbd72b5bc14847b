"""Lengths of vectors and matrices, and what is scaled by them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from minifw.core import dtypes
from minifw.core.layout import as_ints, broadcast_shapes
from minifw.core.modes import autocast_up
from minifw.ops import reductions
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import common_dtype, widen
from minifw.ops.keywords import numpy_keywords
from minifw.ops.reductions import Dims

if TYPE_CHECKING:
    from minifw._tensor import Tensor


@numpy_keywords
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """The `ord`-norm of the elements along `dim`, or of all of them."""
    return reductions.norm(x, ord, dim, keepdim, dtype=dtype)


@numpy_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """A vector norm over one dimension, or a matrix norm over two: "fro", ±1 or ±inf."""
    dims = tuple(range(input.ndim)) if dim is None else as_ints([dim])
    if len(dims) not in (1, 2) and not (ord is None and dim is None):
        raise RuntimeError(f"norm: expected one or two dimensions, not {dims}. Use vector_norm.")
    if ord is None or (ord == "fro" if len(dims) == 2 else not isinstance(ord, str)):
        return reductions.norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)
    if len(dims) == 1 or isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise NotImplementedError(
            f"norm: order {ord!r} is not supported over dimensions {dims}. A matrix takes 'fro', "
            "±1 and ±inf. For its elements as one vector, use vector_norm."
        )
    summed, compared = dims if abs(ord) == 1 else dims[::-1]
    totals = reductions.norm(input, 1, summed, True, dtype=dtype)
    result = totals.amax(compared, True) if ord > 0 else totals.amin(compared, True)
    return result if keepdim else result.squeeze(dims)._as_own()


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`, or by `eps` if that is larger."""
    check_floating("normalize", input=input)
    x = widen(input)
    return (x / x.norm(p, dim, True).clamp_min(eps)).to(autocast_up(input).dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    shape = broadcast_shapes("cosine_similarity", x1.shape, x2.shape)
    x1, x2 = autocast_up(x1), autocast_up(x2)
    first, second = (normalize(widen(x).expand(shape), 2, dim, eps) for x in (x1, x2))
    return (first * second).sum(dim).to(common_dtype([x1._layout, x2._layout]))
