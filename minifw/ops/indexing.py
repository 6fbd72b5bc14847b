"""`x[key]` and `x[key] = value`. Numbers and slices give views. Index tensors and masks gather."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from minifw.core import dtypes
from minifw.core.layout import broadcast_shapes
from minifw.core.tensor_base import TensorBase
from minifw.ops.creation import tensor
from minifw.ops.elementwise import TensorLike, as_operand, check_representable
from minifw.ops.gathering import apart_from, can_scatter_in_place
from minifw.ops.picking import PUT, PUT_INTO, TAKE, picked
from minifw.ops.views import SLICE

if TYPE_CHECKING:
    from minifw._tensor import Tensor

LONGEST_LIST_KEY = 31
LISTED = list, tuple, range, np.ndarray, bool, np.bool_  # what stands for a tensor in a key


def _is_mask(item: Any) -> bool:
    return isinstance(item, TensorBase) and item._layout.dtype is dtypes.bool


def _as_index(input: Tensor, item: Any) -> Any:
    """A key's item as None, an Ellipsis, a slice, an int or a tensor on the input's device."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if not isinstance(item, TensorBase) and isinstance(item, LISTED):
        if isinstance(item, np.ndarray) and item.dtype.kind in "iu" and item.dtype != np.uint8:
            item = item.astype(np.int64)  # PyTorch reads uint8 as a mask, so that stays refused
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
    element, shape, _ = index._layout
    if not shape and element.category == dtypes.INTEGER and element is not dtypes.uint8:
        return int(index)  # it acts as a number, so that the result is a view
    if element not in (dtypes.int64, dtypes.int32, dtypes.bool):
        raise IndexError(f"tensors used as indices must be int64, int32 or bool, not {element}.")
    return index if index._storage.backend is input._storage.backend else index.to(input.device)


def _items_of(key: Any) -> Sequence[Any]:
    """As in PyTorch, a short list that holds more than numbers stands for a tuple."""
    if isinstance(key, list) and len(key) <= LONGEST_LIST_KEY:
        parts = TensorBase, list, tuple, range, np.ndarray, slice, type(None), type(Ellipsis)
        return key if any(isinstance(item, parts) for item in key) else (key,)
    return key if isinstance(key, tuple) else (key,)


def _apply_basic(input: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the key's numbers and slices give, and its dimensions that tensors index."""
    items, ellipses, used = [], 0, 0
    for given in _items_of(key):
        items.append(item := _as_index(input, given))
        if item is Ellipsis:
            ellipses += 1
        elif item is not None:
            used += item.ndim if _is_mask(item) else 1
    if ellipses > 1:
        raise IndexError("an index can hold only one ellipsis (...).")
    if used > input.ndim:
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
    if item.start is item.stop is item.step is None:
        return input
    size = input._layout.shape[dim]
    start, stop, step = item.indices(size)
    if step < 0:
        raise ValueError("a slice's step must be greater than zero. Use flip().")
    length = len(range(start, stop, step))
    return input if length == size else SLICE(input, dim=dim, start=start, length=length, step=step)


def _of_one_type(indices: dict[int, Tensor]) -> list[Tensor]:
    tensors = list(indices.values())
    is_mixed = len({index._layout.dtype for index in tensors}) > 1
    return [index.long() for index in tensors] if is_mixed else tensors


def getitem(input: Tensor, key: Any) -> Tensor:
    view, indices = _apply_basic(input, key)
    if not indices:
        return input.view(input.shape) if view is input else view
    return TAKE(view, *_of_one_type(indices), dims=tuple(indices))


def setitem(input: Tensor, key: Any, value: TensorLike) -> None:
    if isinstance(value, (list, tuple, np.ndarray)):
        value = tensor(value, dtype=input.dtype, device=input.device)
    elif isinstance(value, float) and input.is_floating_point():
        with np.errstate(over="ignore"):  # unlike a fill, an assignment may round to infinity
            value = float(input.dtype.numpy.type(value))
    if not isinstance(value, TensorBase):
        check_representable("index", as_operand("index", value), input.dtype)
    is_scalar = not isinstance(value, TensorBase) or not value._layout.shape
    if is_scalar and _is_mask(key) and key.shape == input.shape[: key.ndim]:
        mask = key.to(input.device).view([*key.shape] + [1] * (input.ndim - key.ndim))
        input.masked_fill_(mask, value)  # no need to wait for the mask's count
        return
    _put(input, key, value, add=False)


def _put(input: Tensor, key: Any, value: TensorLike, add: bool) -> None:
    view, indices = _apply_basic(input, key)
    if not indices:
        (view.add_ if add else view.copy_)(_without_leading_ones(value, view.ndim))
        return
    dims, tensors = tuple(indices), _of_one_type(indices)
    shape = picked(view._layout, tuple([index._layout for index in tensors]), dims).shape
    source = _without_leading_ones(value, len(shape))
    if not isinstance(source, TensorBase):
        source = view.new_full((), source)
    if source._storage.backend is not view._storage.backend or source.dtype is not view.dtype:
        if source.dtype.category > view.dtype.category:
            raise RuntimeError(f"index: the values are {source.dtype}, but must be {view.dtype}.")
        source = source.to(view)
    if source._layout.shape != shape:
        if broadcast_shapes("index", source.shape, shape) != shape:
            raise RuntimeError(f"index: values of {tuple(source.shape)} do not fit in {shape}.")
        source = source.expand(shape)
    if not can_scatter_in_place("index_put_", view, source, add):
        view.copy_(PUT(view, source, *tensors, dims=dims, add=add))
    elif source.numel():
        PUT_INTO(view, *apart_from(view, source, *tensors), dims=dims, add=add, out=view)


def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`input[indices] = values`. With `accumulate` it adds, once for each duplicate too."""
    is_listed = isinstance(indices, list | tuple) and len(indices) > 0
    if not is_listed or not all(isinstance(each, TensorBase) for each in (*indices, values)):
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
