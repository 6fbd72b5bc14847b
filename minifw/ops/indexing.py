"""`x[key]` and `x[key] = value`. Numbers and slices give views. Index tensors and masks gather."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import broadcast_shapes
from minifw.core.tensor_base import TensorBase
from minifw.ops.creation import tensor
from minifw.ops.elementwise import Elementwise, TensorLike, as_operand, check_representable
from minifw.ops.gathering import GATHER, SCATTER, can_scatter_in_place, scatter_in_place, spread
from minifw.ops.views import SLICE

if TYPE_CHECKING:
    from minifw._tensor import Tensor

LONGEST_LIST_KEY = 31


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


def _items_of(key: Any) -> Sequence[Any]:
    """As in PyTorch, a short list that holds more than numbers stands for a tuple."""
    if isinstance(key, list) and len(key) <= LONGEST_LIST_KEY:
        parts = TensorBase, list, tuple, range, np.ndarray, slice, type(None), type(Ellipsis)
        return key if any(isinstance(item, parts) for item in key) else (key,)
    return key if isinstance(key, tuple) else (key,)


def _apply_basic(input: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the key's numbers and slices give, and its dimensions that tensors index."""
    items = [_as_index(input, item) for item in _items_of(key)]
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


def _all_int64(inputs: Sequence[Any]) -> tuple[Sequence[dtypes.dtype], dtypes.dtype]:
    return [dtypes.int64] * len(inputs), dtypes.int64


def _wrapped(index: Array, size: Array) -> Any:
    return np.where((index < 0) & (index >= -size), index + size, index)


def _further(row: Array, index: Array, size: Array, step: Array) -> Any:
    is_bad = (row < 0) | (index < -size) | (index >= size)
    return np.where(is_bad, -1, row + _wrapped(index, size) * step)


WRAPPED = Elementwise(
    "wrapped_index",
    _wrapped,
    "index < 0 && index >= -size ? index + size : index",
    _all_int64,
    "index size",
)
# A row of -1 stays out of range, whatever the other indices are.
FURTHER = Elementwise(
    "further_row",
    _further,
    "row < 0 || index < -size || index >= size ? -1 "
    ": row + (index < 0 ? index + size : index) * step",
    _all_int64,
    "row index size step",
)


class _Rows:
    """Indexing by tensors, restated as picking rows from a table."""

    def __init__(self, view: Tensor, indices: dict[int, Tensor]) -> None:
        dims, self.indices = list(indices), list(indices.values())
        try:
            picked = broadcast_shapes("index", *(index.shape for index in self.indices))
        except RuntimeError as mismatch:
            raise IndexError(str(mismatch)) from None
        self.front = view.movedim(dims, range(len(dims)))  # with the indexed dimensions first
        self.sizes, self.rest = self.front.shape[: len(dims)], self.front.shape[len(dims) :]
        self.shape = (*picked, *self.rest)  # of the picked elements, index dimensions first
        start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
        # From there to where the result has its index dimensions.
        self.moves = range(len(picked)), range(start, start + len(picked))

    def packed(self) -> tuple[Tensor, Tensor]:
        """A table, which may be a copy, and the row in it of each picked element."""
        table = self.front.reshape(math.prod(self.sizes), *self.rest)
        steps = [math.prod(self.sizes[dim + 1 :]) for dim in range(len(self.sizes))]
        return table, self._places(table, steps)

    def in_memory(self) -> tuple[Tensor, Tensor]:
        """The same, but always a view: the table also has rows between the tensor's own."""
        if len(self.sizes) == 1:
            return self.packed()
        strides, count = self.front.stride(), len(self.sizes)
        pitch = math.gcd(*strides[:count]) or 1
        steps = [stride // pitch for stride in strides[:count]]
        last = sum((size - 1) * step for size, step in zip(self.sizes, steps, strict=True))
        table = self.front.as_strided((last + 1, *self.rest), (pitch, *strides[count:]))
        return table, self._places(table, steps)

    def _places(self, table: Tensor, steps: Sequence[int]) -> Tensor:
        row: Any = 0
        if len(steps) == 1:  # a bad index is kept, for the error to show
            row = WRAPPED(self.indices[0], self.sizes[0])
        else:
            for along in zip(self.indices, self.sizes, steps, strict=True):
                row = FURTHER(row, *along)
        return spread(row, table.shape, 0)


def getitem(input: Tensor, key: Any) -> Tensor:
    view, indices = _apply_basic(input, key)
    if not indices:
        return input.view(input.shape) if view is input else view
    rows = _Rows(view, indices)
    return GATHER(*rows.packed(), dim=0, caller="index").view(rows.shape).movedim(*rows.moves)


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
    _put(input, key, value, add=False)


def _put(input: Tensor, key: Any, value: TensorLike, add: bool) -> None:
    view, indices = _apply_basic(input, key)
    if not indices:
        (view.add_ if add else view.copy_)(_without_leading_ones(value, view.ndim))
        return
    rows = _Rows(view, indices)
    values = _without_leading_ones(value, len(rows.shape))
    source = values.to(view) if isinstance(values, TensorBase) else view.new_full((), values)
    target_shape = view.new_empty(()).expand(rows.shape).movedim(*rows.moves).shape
    source = source.expand(target_shape).movedim(*rows.moves[::-1])
    settings: dict[str, Any] = {"dim": 0, "add": add, "caller": "index"}
    if can_scatter_in_place("index_put_", view, source, add):
        table, places = rows.in_memory()
        scatter_in_place(table, places, source.reshape(places.shape), **settings)
    else:
        table, places = rows.packed()
        table = SCATTER(table, places, source.reshape(places.shape), **settings)
        rows.front.copy_(table.view(rows.front.shape))


def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`input[indices] = values`. With `accumulate` it adds, once for each duplicate too."""
    if not isinstance(indices, list | tuple) or not isinstance(values, TensorBase):
        raise TypeError("index_put: expected a tuple of index tensors, and a tensor of values.")
    if values.dtype is not input.dtype:
        raise RuntimeError(f"index_put: the values are {values.dtype}, but must be {input.dtype}.")
    _put(input, tuple(indices), values, accumulate)
    return input


def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`index_put_` on a copy."""
    return index_put_(input.clone(), indices, values, accumulate)


def _without_leading_ones(value: TensorLike, ndim: int) -> TensorLike:
    while isinstance(value, TensorBase) and value.ndim > ndim and value.shape[0] == 1:
        value = value.squeeze(0)
    return value
