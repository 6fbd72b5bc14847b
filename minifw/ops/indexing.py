"""`x[key]` and `x[key] = value`. Numbers and slices give views. Index tensors and masks gather."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from minifw.core import dtypes
from minifw.core.layout import Shape, broadcast_shapes
from minifw.core.tensor_base import TensorBase
from minifw.ops.comparison import where
from minifw.ops.creation import tensor
from minifw.ops.elementwise import TensorLike, as_operand, check_representable
from minifw.ops.gathering import GATHER, SCATTER, spread
from minifw.ops.views import SLICE

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _is_mask(item: Any) -> bool:
    return isinstance(item, TensorBase) and item._layout.dtype is dtypes.bool


def _as_index(input: Tensor, item: Any) -> Any:
    """A key's item as None, an Ellipsis, a slice, an int or a tensor on the input's device."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
        item = tensor(item, device=input.device)
        item = item if item.numel() or _is_mask(item) else item.long()
    if not isinstance(item, TensorBase):
        if not hasattr(item, "__index__"):
            raise IndexError(
                "only integers, slices, ..., None, and integer or bool tensors are valid "
                f"indices, not {type(item).__name__}."
            )
        return operator.index(item)
    index = cast("Tensor", item)
    if index.ndim == 0 and index.dtype.category == dtypes.INTEGER:
        return int(index)  # it acts as a number, so that the result is a view
    if index.dtype not in (dtypes.int64, dtypes.int32, dtypes.bool):
        raise IndexError(
            f"tensors used as indices must be int64, int32 or bool, not {index.dtype}."
        )
    return index.to(input.device)


def _apply_basic(input: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the key's numbers and slices give, and its dimensions that tensors index."""
    items = [_as_index(input, item) for item in (key if type(key) is tuple else (key,))]
    ellipses = sum(item is Ellipsis for item in items)
    used = sum(x.ndim if _is_mask(x) else x is not None for x in items) - ellipses
    if used > input.ndim or ellipses > 1:
        raise IndexError(f"too many indices for a tensor of shape {tuple(input.shape)}.")
    view, dim = input, 0
    indices: dict[int, Tensor] = {}
    for item in items:
        if item is Ellipsis:
            dim += input.ndim - used
        elif type(item) is int:
            view = view.select(dim, item)
        elif type(item) is slice:
            view = _sliced(view, dim, item)
            dim += 1
        elif item is None:
            view = view.unsqueeze(dim)
            dim += 1
        elif _is_mask(item):
            if item.ndim == 0:
                view, item = view.unsqueeze(dim), item.view(1)
            if item.shape != view.shape[dim : dim + item.ndim]:
                raise IndexError(
                    f"the mask's shape {tuple(item.shape)} does not match the indexed tensor's "
                    f"{tuple(view.shape)} at dimension {dim}."
                )
            indices.update(enumerate(item.nonzero(as_tuple=True), dim))
            dim += item.ndim
        else:
            indices[dim] = item
            dim += 1
    return view, indices


def _sliced(input: Tensor, dim: int, item: slice) -> Tensor:
    size = input._layout.shape[dim]
    start, stop, step = item.indices(size)
    if step < 0:
        raise ValueError("a slice's step must be greater than zero. Use flip().")
    length = len(range(start, stop, step))
    return input if length == size else SLICE(input, dim=dim, start=start, length=length, step=step)


class _Rows(NamedTuple):
    """Indexing by tensors, restated as picking rows from a table."""

    front: Tensor  # the indexed tensor, with the indexed dimensions first
    table: Tensor  # the same, with those dimensions as one
    places: Tensor  # the row of each picked element
    shape: Shape  # of the picked elements, index dimensions first
    moves: tuple[range, range]  # from there to where the result has its index dimensions


def _as_rows(view: Tensor, indices: dict[int, Tensor]) -> _Rows:
    dims = list(indices)
    try:
        picked = broadcast_shapes("index", *(index.shape for index in indices.values()))
    except RuntimeError as mismatch:
        raise IndexError(str(mismatch)) from None
    row: Any = None
    for dim, index in indices.items():
        size = view.shape[dim]
        wrapped = where((index < 0) & (index >= -size), index + size, index).long()
        if row is None:
            row = wrapped
        else:  # -1 stays out of range, whatever the other indices are
            row = where((row < 0) | (wrapped < 0) | (wrapped >= size), -1, row * size + wrapped)
    front = view.movedim(dims, range(len(dims)))
    rest = front.shape[len(dims) :]
    table = front.reshape(math.prod(front.shape[: len(dims)]), *rest)
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    moves = range(len(picked)), range(start, start + len(picked))
    return _Rows(front, table, spread(row, table.shape, 0), (*picked, *rest), moves)


def getitem(input: Tensor, key: Any) -> Tensor:
    view, indices = _apply_basic(input, key)
    if not indices:
        return input.view(input.shape) if view is input else view
    rows = _as_rows(view, indices)
    picked = GATHER(rows.table, rows.places, dim=0, caller="index")
    return picked.view(rows.shape).movedim(*rows.moves)


def setitem(input: Tensor, key: Any, value: TensorLike) -> None:
    if isinstance(value, list | tuple | np.ndarray):
        value = tensor(value, dtype=input.dtype, device=input.device)
    elif isinstance(value, float) and input.is_floating_point():
        with np.errstate(over="ignore"):  # unlike a fill, an assignment may round to infinity
            value = float(input.dtype.numpy.type(value))
    check_representable("index", as_operand("index", value), input.dtype)
    is_scalar = not isinstance(value, TensorBase) or value.ndim == 0
    if _is_mask(key) and is_scalar and key.shape == input.shape[: key.ndim]:
        mask = key.to(input.device).view([*key.shape] + [1] * (input.ndim - key.ndim))
        input.masked_fill_(mask, value)  # no need to wait for the mask's count
        return
    view, indices = _apply_basic(input, key)
    if not indices:
        view.copy_(_without_leading_ones(value, view.ndim))
        return
    rows = _as_rows(view, indices)
    values = _without_leading_ones(value, len(rows.shape))
    source = values if isinstance(values, TensorBase) else view.new_full((), values)
    target_shape = view.new_empty(()).expand(rows.shape).movedim(*rows.moves).shape
    source = source.to(view).expand(target_shape).movedim(*rows.moves[::-1])
    table = SCATTER(
        rows.table, rows.places, source.reshape(rows.places.shape), dim=0, add=False, caller="index"
    )
    rows.front.copy_(table.view(rows.front.shape))


def _without_leading_ones(value: TensorLike, ndim: int) -> TensorLike:
    while isinstance(value, TensorBase) and value.ndim > ndim and value.shape[0] == 1:
        value = value.squeeze(0)
    return value
