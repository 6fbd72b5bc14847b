"""Indexed reads and writes along one dimension. Gather and scatter are each other's gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.bad_indices import bad_index_message
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, check_dim
from minifw.core.op import Op
from minifw.core.tensor_base import TensorBase
from minifw.ops.elementwise import TensorLike
from minifw.ops.keywords import aliases, numpy_keywords
from minifw.ops.writes import is_recorded, shares_memory

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def check_range(index: Array, least: int, size: int, caller: str) -> None:
    if index.size and not least <= index.min() <= index.max() < size:
        wrong = index[(index < least) | (index >= size)][0]
        raise IndexError(bad_index_message(caller, wrong, size))


def _coordinates(index: Array, dim: int, size: int, caller: str) -> tuple[Array, ...]:
    check_range(index, 0, size, caller)
    grid = np.indices(index.shape, sparse=True)
    return (*grid[:dim], index, *grid[dim + 1 :])


def write_at(x: Array, places: tuple[Array, ...], source: Array, add: bool) -> None:
    if x.flags.c_contiguous:  # NumPy's unbuffered add is fast only with one flat index
        places = (np.ravel_multi_index(places, x.shape).reshape(-1),)
        x, source = x.reshape(-1), source.reshape(-1)
    if add:
        np.add.at(x, places, source)
    else:
        x[places] = source


class Gather(Op):
    """out[i][j] = x[i][index[i][j]] for dim 1. `caller` is the name that a bad index blames."""

    checks_indices = takes_complex = True

    def infer(self, x: Layout, index: Layout, *, dim: int, caller: str) -> Layout:
        return Layout.dense(x.dtype, index.shape)

    def reference(self, x: Array, index: Array, *, dim: int, caller: str) -> Any:
        return x[_coordinates(index, dim, x.shape[dim], caller)]

    def grad_x(
        self, grad: Tensor, index: Tensor, layouts: Sequence[Layout], dim: int, caller: str
    ) -> Tensor:
        zeros = grad.new_zeros(()).expand(layouts[0].shape)
        return SCATTER(zeros, index, grad, dim=dim, add=True, caller=caller)


class ScatterInto(Op):
    """x[i][index[i][j]] = (or +=) source[i][j] for dim 1, in place."""

    checks_indices = takes_complex = True

    def infer(self, x: Layout, index: Layout, source: Layout, **settings: Any) -> Layout:
        return x

    def reference(
        self, x: Array, index: Array, source: Array, *, dim: int, add: bool, caller: str
    ) -> None:
        write_at(x, _coordinates(index, dim, x.shape[dim], caller), source, add)

    def evaluate(self, signature: Signature) -> Callable[[list[Any], list[Array]], None]:
        return lambda inputs, outputs: self.reference(*inputs, **signature.settings)


def summed_as(element: dtypes.dtype) -> dtypes.dtype:
    """A type that has atomic adds, and that does not drop small terms."""
    return dtypes.widened(element) if element.is_differentiable else dtypes.int64


class Scatter(Op):
    """`ScatterInto` a copy. `source` has the shape of `index`."""

    takes_complex = True

    def infer(self, x: Layout, index: Layout, source: Layout, **settings: Any) -> Layout:
        if index.numel and not x.numel:  # with nothing to write to, no kernel would look
            raise IndexError(f"{settings['caller']}: every index is out of range for size 0.")
        return Layout.dense(x.dtype, x.shape)

    def definition(
        self, x: Tensor, index: Tensor, source: Tensor, *, dim: int, add: bool, caller: str
    ) -> Tensor:
        element = summed_as(x.dtype) if add else x.dtype
        result = x._copied_as(Layout.dense(element, x.shape))
        if index.numel():
            settings = {"dim": dim, "add": add, "caller": caller}
            SCATTER_INTO.apply((result, index, source.to(element)), settings, out=(result,))
        return result

    def grad_x(self, grad: Tensor, index: Tensor, dim: int, add: bool, caller: str) -> Tensor:
        if add:
            return grad
        zeros = grad.new_zeros(()).expand(index.shape)
        return SCATTER(grad, index, zeros, dim=dim, add=False, caller=caller)

    def grad_source(self, grad: Tensor, index: Tensor, dim: int, caller: str) -> Tensor:
        return GATHER(grad, index, dim=dim, caller=caller)


GATHER, SCATTER_INTO, SCATTER = Gather(), ScatterInto(), Scatter()


def can_scatter_in_place(op: str, target: Tensor, source: Tensor, add: bool) -> bool:
    """If not, the write goes through a copy. Raises if it may not be made at all."""
    has_history = is_recorded(op, target, [source])
    keeps_type = not add or summed_as(target.dtype) is target.dtype
    return keeps_type and target.numel() > 0 and not has_history


def apart_from(target: Tensor, *operands: Tensor) -> list[Tensor]:
    """Operands that a write to `target` cannot change."""
    return [each.clone() if shares_memory(target, each) else each for each in operands]


def scattered(op: str, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Checked operands through the op `op`, whose name says whether it adds and is in place."""
    x, add = _at_least_1d(input), "add" in op
    settings: dict[str, Any] = {"dim": dim, "add": add, "caller": op.removesuffix("_")}
    if op.endswith("_") and can_scatter_in_place(op, input, source, add):
        if index.numel():
            SCATTER_INTO(x, *apart_from(x, index, source), **settings, out=x)
        return input
    result = SCATTER(x, index, source, **settings)
    result = result if input.ndim else result.view(())
    return input.copy_(result) if op.endswith("_") else result


def check_index_dtype(op: str, index: Tensor) -> None:
    if not isinstance(index, TensorBase):
        raise TypeError(f"{op}: indices must be a Tensor, not {type(index).__name__}.")
    if index.dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"{op}: indices must be int64 or int32, not {index.dtype}. Use .long().")


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x.view(1)


def _checked(op: str, input: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    check_index_dtype(op, index)
    x, places = _at_least_1d(input), _at_least_1d(index)
    dim = check_dim(op, dim, x.ndim)
    if x.ndim != places.ndim or any(
        places.shape[d] > x.shape[d] for d in range(x.ndim) if d != dim
    ):
        raise RuntimeError(
            f"{op}: index {tuple(index.shape)} must have as many dimensions as the input "
            f"{tuple(input.shape)}, and be no larger except in dimension {dim}."
        )
    return x, dim, places


@numpy_keywords
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    x, dim, places = _checked("gather", input, dim, index)
    result = GATHER(x, places, dim=dim, caller="gather")
    return result if index.ndim else result.view(())


def _scatter(op: str, input: Tensor, dim: int, index: Tensor, src: TensorLike) -> Tensor:
    x, dim, places = _checked(op, input, dim, index)
    source = _at_least_1d(src) if isinstance(src, TensorBase) else x.new_full(places.shape, src)
    covers = source.ndim == x.ndim and all(map(int.__le__, places.shape, source.shape))
    if source.dtype is not x.dtype or not covers:
        raise RuntimeError(
            f"{op}: src ({tuple(source.shape)}, {source.dtype}) must be {x.dtype} like the "
            f"input, and no smaller than the index {tuple(index.shape)}."
        )
    return scattered(op, input, dim, places, source[tuple(map(slice, places.shape))])


@aliases(value="src")
def scatter(input: Tensor, dim: int, index: Tensor, src: TensorLike) -> Tensor:
    return _scatter("scatter", input, dim, index, src)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter("scatter_add", input, dim, index, src)


@aliases(value="src")
def scatter_(input: Tensor, dim: int, index: Tensor, src: TensorLike) -> Tensor:
    return _scatter("scatter_", input, dim, index, src)


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter("scatter_add_", input, dim, index, src)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Without `num_classes`, the largest index decides a shape, so this waits."""
    check_index_dtype("one_hot", tensor)
    classes = int(tensor.amax()) + 1 if num_classes == -1 else num_classes
    zeros = tensor.new_zeros((), dtype=dtypes.int64).expand(*tensor.shape, max(classes, 0))
    return _scatter("one_hot", zeros, -1, tensor.unsqueeze(-1), 1)


def spread(index: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """A 1-d index repeated across the other dimensions of `shape`, without a copy."""
    alone = [index.numel() if d == dim else 1 for d in range(len(shape))]
    return index.reshape(alone).expand(*shape[:dim], -1, *shape[dim + 1 :])


@numpy_keywords
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    check_index_dtype("index_select", index)
    if index.ndim > 1:
        raise IndexError(f"index_select: the index must be a vector, not {tuple(index.shape)}.")
    x = _at_least_1d(input)
    dim = check_dim("index_select", dim, x.ndim)
    result = GATHER(x, spread(index, x.shape, dim), dim=dim, caller="index_select")
    return result if input.ndim else result.view(())
