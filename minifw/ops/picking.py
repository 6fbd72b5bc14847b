"""Reads and writes by an index tensor for each of some `dims`, as in `x[i, :, j]`.

The indices broadcast together, and negative ones count from the end. Take and put are each
other's gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core.backend import Signature
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, Shape, broadcast_shapes, remembered
from minifw.core.op import Op
from minifw.ops.gathering import check_range, summed_as, write_at
from minifw.ops.variadic import Variadic

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Dims = tuple[int, ...]


class Picked(NamedTuple):
    shape: Shape
    along: range  # its dimensions that come from the indices


def _start(dims: Dims) -> int:
    """The indices' shape stands where they do if they are neighbours, and else first."""
    return dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0


@remembered
def picked(x: Layout, indices: tuple[Layout, ...], dims: Dims) -> Picked:
    try:
        shared = broadcast_shapes("index", *(index.shape for index in indices))
    except RuntimeError as mismatch:
        raise IndexError(str(mismatch)) from None
    rest = [size for dim, size in enumerate(x.shape) if dim not in dims]
    start = _start(dims)
    shape = (*rest[:start], *shared, *rest[start:])
    if math.prod(shape) and not x.numel:  # with nothing to write to, no kernel would look
        raise IndexError("index: every index is out of range for size 0.")
    return Picked(shape, range(start, start + len(shared)))


def _key(x: Array, indices: Sequence[Array], dims: Dims) -> tuple[Any, ...]:
    key: list[Any] = [slice(None)] * x.ndim
    for dim, index in zip(dims, indices, strict=True):
        check_range(index, -x.shape[dim], x.shape[dim], "index")
        key[dim] = index
    return tuple(key)


class Take(Variadic):
    checks_indices = takes_complex = True

    def infer(self, x: Layout, *indices: Layout, dims: Dims) -> Layout:
        return Layout.dense(x.dtype, picked(x, indices, dims).shape)

    def reference(self, x: Array, *indices: Array, dims: Dims) -> Any:
        return x[_key(x, indices, dims)]

    def evaluate(self, signature: Signature) -> Callable[[list[Any], list[Array]], None]:
        """Without widening all of a table of halves."""
        return lambda inputs, outputs: np.copyto(
            outputs[0], self.reference(*inputs, **signature.settings)
        )

    def kernel_settings(self, signature: Signature) -> dict[str, Any]:
        (x, *indices), settings = signature.inputs, signature.settings
        return {**settings, "along": picked(x, tuple(indices), settings["dims"]).along}

    def gradients(
        self, grad: Tensor, rest: Sequence[Tensor], layouts: Sequence[Layout], dims: Dims
    ) -> Any:
        zeros = grad.new_zeros(()).expand(layouts[0].shape)
        return (PUT(zeros, grad, *rest, dims=dims, add=True),)


class PutInto(Op):
    """x[key] = (or +=) source, in place. `source` has the shape that `Take` would give."""

    checks_indices = takes_complex = True

    def infer(self, x: Layout, source: Layout, *indices: Layout, **settings: Any) -> Layout:
        return x

    def reference(self, x: Array, source: Array, *indices: Array, dims: Dims, add: bool) -> None:
        key = _key(x, indices, dims)
        if not add:
            x[key] = source
            return
        start, after = _start(dims), x.ndim - len(dims) - _start(dims)
        places: list[Array] = list(np.indices(source.shape, sparse=True))
        del places[start : source.ndim - after]
        for dim, index in zip(dims, indices, strict=True):
            places.insert(dim, index.reshape(index.shape + (1,) * after) % x.shape[dim])
        write_at(x, tuple(places), source, add)

    def evaluate(self, signature: Signature) -> Callable[[list[Any], list[Array]], None]:
        return lambda inputs, outputs: self.reference(*inputs, **signature.settings)

    def kernel_settings(self, signature: Signature) -> dict[str, Any]:
        (x, _, *indices), settings = signature.inputs, signature.settings
        return {**settings, "along": picked(x, tuple(indices), settings["dims"]).along}


class Put(Variadic):
    """`PutInto` a copy."""

    takes_complex = True

    def infer(self, x: Layout, source: Layout, *indices: Layout, **settings: Any) -> Layout:
        return Layout.dense(x.dtype, x.shape)

    def definition(
        self, x: Tensor, source: Tensor, *indices: Tensor, dims: Dims, add: bool
    ) -> Tensor:
        element = summed_as(x.dtype) if add else x.dtype
        result = x._copied_as(Layout.dense(element, x.shape))
        if source.numel():
            PUT_INTO(result, source.to(element), *indices, dims=dims, add=add, out=result)
        return result

    def gradients(
        self,
        grad: Tensor,
        rest: Sequence[Tensor],
        layouts: Sequence[Layout],
        needs: Sequence[bool],
        dims: Dims,
        add: bool,
    ) -> Any:
        kept = grad if needs[0] else None
        if needs[0] and not add:
            zeros = grad.new_zeros(()).expand(layouts[1].shape)
            kept = PUT(grad, zeros, *rest, dims=dims, add=False)
        return kept, TAKE(grad, *rest, dims=dims) if needs[1] else None


TAKE, PUT_INTO, PUT = Take(), PutInto(), Put()
