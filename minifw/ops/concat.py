"""`transpose_flatten_concat`: how a detector joins its heads' outputs, as one copy each way."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.layout import Layout, Shape, as_ints, check_dim
from minifw.core.op import Op
from minifw.ops.joining import cat, check_list

if TYPE_CHECKING:
    from minifw._tensor import Tensor

NAME = "transpose_flatten_concat"


class Axes(NamedTuple):
    dims: Shape
    flatten_dim: int
    cat_dim: int

    def matrix(self, part: Layout) -> Shape:
        shape = part.permuted(self.dims).shape
        return math.prod(shape[: self.flatten_dim]), math.prod(shape[self.flatten_dim :])

    def places(self, parts: Sequence[Layout], whole: Layout) -> list[tuple[Layout, int]]:
        """Where each part lies in the whole: a layout of the part's own shape, and an offset."""
        places, start = [], 0
        for part in parts:
            shape, cut = part.permuted(self.dims).shape, self.flatten_dim
            strides = tuple(
                step * stride
                for sizes, stride in zip((shape[:cut], shape[cut:]), whole.strides, strict=True)
                for step in Layout.dense(whole.dtype, sizes).strides
            )
            places.append((Layout(whole.dtype, shape, strides).permuted(self.undoing), start))
            start += self.matrix(part)[self.cat_dim] * whole.strides[self.cat_dim]
        return places

    @property
    def undoing(self) -> Shape:
        return tuple(map(self.dims.index, range(len(self.dims))))


class TransposeFlattenConcat(Op):
    takes_complex = True

    def __init__(self) -> None:
        super().__init__()
        self.kernel = "join_pieces"

    def infer(self, *parts: Layout, axes: Axes) -> Layout:
        matrices, kept = list(map(axes.matrix, parts)), 1 - axes.cat_dim
        if len({matrix[kept] for matrix in matrices}) > 1:
            raise RuntimeError(
                f"{NAME}: the tensors flatten to {', '.join(map(str, matrices))}, which must "
                f"agree in dimension {kept} to be joined along {axes.cat_dim}. "
                "flatten_dim counts the dimensions after they are permuted."
            )
        shape = list(matrices[0])
        shape[axes.cat_dim] = sum(matrix[axes.cat_dim] for matrix in matrices)
        return Layout.dense(parts[0].dtype, shape)

    def definition(self, *parts: Tensor, axes: Axes) -> Tensor:
        matrices = [x.permute(axes.dims).reshape(axes.matrix(x._layout)) for x in parts]
        return cat(matrices, axes.cat_dim)

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        return {"places": signature.settings["axes"].places(signature.inputs, *signature.outputs)}

    def gradients(
        self, grad: Tensor, layouts: Sequence[Layout], needs: Sequence[bool], axes: Axes
    ) -> Sequence[Tensor | None]:
        settings = {"parts": tuple(layouts), "needs": tuple(needs), "axes": axes}
        found = iter(TRANSPOSE_FLATTEN_CONCAT_BACKWARD.all_outputs(grad, **settings))
        return [next(found) if need else None for need in needs]


class TransposeFlattenConcatBackward(Op):
    """An output for each part that `needs` one, stored in that part's order of dimensions."""

    takes_complex = True

    def __init__(self) -> None:
        super().__init__()
        self.kernel = "split_pieces"

    def infer(
        self, grad: Layout, *, parts: Sequence[Layout], needs: Sequence[bool], axes: Axes
    ) -> list[Layout]:
        return [x.like() for x in itertools.compress(parts, needs)]

    def definition(
        self, grad: Tensor, *, parts: Sequence[Layout], needs: Sequence[bool], axes: Axes
    ) -> list[Tensor]:
        pieces = grad.split([axes.matrix(x)[axes.cat_dim] for x in parts], axes.cat_dim)
        return [
            piece.reshape(x.permuted(axes.dims).shape).permute(axes.undoing)
            for piece, x in itertools.compress(zip(pieces, parts, strict=True), needs)
        ]

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        settings = signature.settings
        places = settings["axes"].places(settings["parts"], *signature.inputs)
        return {"places": list(itertools.compress(places, settings["needs"]))}


TRANSPOSE_FLATTEN_CONCAT = TransposeFlattenConcat()
TRANSPOSE_FLATTEN_CONCAT_BACKWARD = TransposeFlattenConcatBackward()


def transpose_flatten_concat(
    tensors: Sequence[Tensor], dims: Sequence[int], flatten_dim: int, cat_dim: int
) -> Tensor:
    """Permute each tensor by `dims`, make it a matrix, and join the matrices along `cat_dim`.

    The permuted dimensions before `flatten_dim` become the rows, and the rest the columns.
    """
    check_list(NAME, tensors)
    if not tensors:
        raise ValueError(f"{NAME}: expected a non-empty list of tensors.")
    given = as_ints(dims)
    rank = len(given)
    order = tuple(check_dim(NAME, dim, rank) for dim in given)
    if len(set(order)) < rank or any(x.ndim != rank for x in tensors):
        listed = ", ".join(str(tuple(x.shape)) for x in tensors)
        raise RuntimeError(f"{NAME}: dims {given} must name each dimension of {listed} once.")
    cut = rank if flatten_dim == rank else check_dim(NAME, flatten_dim, rank)
    element = functools.reduce(dtypes.promote_types, (x.dtype for x in tensors))
    axes = Axes(order, cut, check_dim(NAME, cat_dim, 2))
    return TRANSPOSE_FLATTEN_CONCAT(*(x.to(element) for x in tensors), axes=axes)
