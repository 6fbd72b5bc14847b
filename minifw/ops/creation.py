"""New tensors: from data, from a constant, or counting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

import numpy as np

from minifw.core import dtypes, host
from minifw.core.backend import backend_for
from minifw.core.device import DeviceLike
from minifw.core.dtypes import Array, Number
from minifw.core.layout import Layout, MemoryFormat, as_ints
from minifw.core.op import Op
from minifw.core.state import interrupt_trace, state
from minifw.core.storage import BorrowedStorage
from minifw.core.tensor_base import TensorBase, allocate, wrap
from minifw.ops.elementwise import (
    COPY,
    TensorLike,
    as_operand,
    check_keeps_imaginary_part,
    check_representable,
)
from minifw.ops.sharing import shared_if_foreign

if TYPE_CHECKING:
    from minifw._tensor import Tensor

_SINGLE_PRECISION = {dtypes.float64: dtypes.float32, dtypes.complex128: dtypes.complex64}


class Options(TypedDict, total=False):
    """The keywords that every function making a new tensor takes."""

    dtype: dtypes.dtype | None
    device: DeviceLike | None
    requires_grad: bool
    pin_memory: bool


class LikeOptions(Options, total=False):
    memory_format: MemoryFormat | None


def _checked(dtype: Any) -> dtypes.dtype | None:
    if isinstance(dtype, dtypes.dtype | None):
        return dtype
    if dtype not in (bool, int, float, complex) or not isinstance(dtype, type):
        raise TypeError(f"dtype must be a minifw dtype such as minifw.float32, not {dtype!r}.")
    return dtypes.from_numpy(np.dtype(dtype))


def blank(
    sizes: Sequence[Any],
    default: dtypes.dtype,
    like: Tensor | None = None,
    *,
    dtype: dtypes.dtype | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    size: Sequence[int] = (),
) -> Tensor:
    """Unwritten memory. What the options leave open is taken from `like`."""
    shape = as_ints(sizes or size)
    if min(shape, default=0) < 0:
        raise RuntimeError(f"cannot create a tensor with a negative dimension: {shape}.")
    backend = like._storage.backend if like is not None and device is None else backend_for(device)
    tensor = allocate(backend, Layout.dense(_checked(dtype) or default, shape))
    tensor = tensor.pin_memory() if pin_memory else tensor
    return tensor.requires_grad_() if requires_grad else tensor


def blank_like(
    input: Tensor, *, memory_format: MemoryFormat | None = None, **options: Unpack[Options]
) -> Tensor:
    tensor = blank(input.shape, input.dtype, input, **options)
    tensor._layout = input._layout.in_format("empty_like", memory_format)._replace(
        dtype=tensor.dtype
    )
    tensor._refit_leaf()
    return tensor


def filled(tensor: Tensor, value: TensorLike) -> Tensor:
    """Give a blank tensor its values. That is no write, as far as autograd can tell."""
    return COPY(value, out=tensor)


def _full(op: str, tensor: Tensor, value: TensorLike) -> Tensor:
    check_representable(op, as_operand(op, value), tensor.dtype)
    return filled(tensor, value)


def empty(*size: Any, **options: Unpack[Options]) -> Tensor:
    return blank(size, dtypes.float32, **options)


def zeros(*size: Any, **options: Unpack[Options]) -> Tensor:
    return filled(empty(*size, **options), 0)


def ones(*size: Any, **options: Unpack[Options]) -> Tensor:
    return filled(empty(*size, **options), 1)


def full(size: Sequence[int], fill_value: TensorLike, **options: Unpack[Options]) -> Tensor:
    value = as_operand("full", fill_value)
    if isinstance(value, TensorBase):
        value = value.item()
    return _full("full", blank(size, dtypes.OF_NUMBER[type(value)], **options), value)


def empty_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    return blank_like(input, **options)


def zeros_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    return filled(blank_like(input, **options), 0)


def ones_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    return filled(blank_like(input, **options), 1)


def full_like(input: Tensor, fill_value: complex, **options: Unpack[LikeOptions]) -> Tensor:
    return _full("full_like", blank_like(input, **options), fill_value)


def new_empty(input: Tensor, *size: Any, **options: Unpack[Options]) -> Tensor:
    return blank(size, input.dtype, input, **options)


def new_zeros(input: Tensor, *size: Any, **options: Unpack[Options]) -> Tensor:
    return filled(new_empty(input, *size, **options), 0)


def new_ones(input: Tensor, *size: Any, **options: Unpack[Options]) -> Tensor:
    return filled(new_empty(input, *size, **options), 1)


def new_full(
    input: Tensor, size: Sequence[int], fill_value: complex, **options: Unpack[Options]
) -> Tensor:
    return _full("new_full", new_empty(input, size, **options), fill_value)


class Arange(Op):
    """start + i * step, computed in the numbers' own 64-bit type."""

    def infer(self, start: type, step: type, *, count: int) -> Layout:
        return Layout.dense(dtypes.OF_NUMBER[start], (count,))

    def reference(self, start: Number, step: Number, *, count: int) -> Any:
        return start + np.arange(count) * step


ARANGE = Arange()


def _counting(tensor: Tensor, start: Number, step: Number) -> Tensor:
    return ARANGE(start, step, out=tensor, count=tensor.numel())


def _as_number(op: str, value: TensorLike) -> Number:
    operand = as_operand(op, value)
    number: Number | complex = operand.item() if isinstance(operand, TensorBase) else operand
    if isinstance(number, complex):
        raise TypeError(f"{op}: expected real numbers, but got {number}.")
    return number


def arange(
    start: Number = 0, end: Number | None = None, step: Number = 1, **options: Unpack[Options]
) -> Tensor:
    given = (0, start, step) if end is None else (start, end, step)
    start, end, step = (_as_number("arange", value) for value in given)
    if step == 0 or not math.isfinite(end - start) or (end - start) * step < 0:
        raise RuntimeError(f"arange: steps of {step} never lead from {start} to {end}.")
    if any(isinstance(value, float) for value in (start, end, step)):
        count = math.ceil((end - start) / step)
        return _counting(blank([count], dtypes.float32, **options), float(start), float(step))
    return _counting(blank([-((start - end) // step)], dtypes.int64, **options), start, step)


def linspace(start: Number, end: Number, steps: int, **options: Unpack[Options]) -> Tensor:
    start, end = float(start), float(end)
    tensor = _counting(empty(steps, **options), start, (end - start) / max(steps - 1, 1))
    if steps > 1:
        filled(tensor.detach()[-1], end)
    return tensor


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    tensor = empty(n, n if m is None else m, **options)
    rows, columns = (arange(size, device=tensor.device) for size in tensor.shape)
    return filled(tensor, rows[:, None] == columns)


def from_numpy(ndarray: Array) -> Tensor:
    """A CPU tensor that shares the array's memory. A read-only array is copied."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, but got {type(ndarray).__name__}.")
    interrupt_trace("it makes a tensor from a NumPy array")
    element = dtypes.from_numpy(ndarray.dtype)
    if any(stride < 0 or stride % element.itemsize for stride in ndarray.strides):
        raise ValueError(
            f"from_numpy: strides {ndarray.strides} are negative or split elements. "
            "Pass array.copy()."
        )
    if not (ndarray.flags.writeable and ndarray.flags.aligned and ndarray.size):
        return host.upload(backend_for("cpu"), ndarray)
    layout = Layout(element, ndarray.shape, tuple(s // element.itemsize for s in ndarray.strides))
    first_byte = ndarray[(slice(0, 1),) * ndarray.ndim + (...,)].reshape(1).view(np.uint8)
    memory = np.lib.stride_tricks.as_strided(first_byte, (layout.nbytes,), (1,))
    return wrap(
        BorrowedStorage(backend_for("cpu"), layout.nbytes, memory, memory.ctypes.data), layout
    )


def _flat_items(data: Any) -> list[Any]:
    """One item of each kind in nested lists."""
    if not isinstance(data, list | tuple | range):
        return [data]
    kinds = {type(item): item for item in data}
    if kinds.keys() <= dtypes.OF_NUMBER.keys():
        return list(kinds.values())
    return [leaf for item in data for leaf in _flat_items(item)]


def _plain(data: Any) -> Any:
    if isinstance(data, TensorBase):
        array = host.to_array(cast("Tensor", data))
        return array.reshape(()) if array.size == 1 else array
    return [_plain(item) for item in data] if isinstance(data, list | tuple) else data


def _array_of(data: Any, element: dtypes.dtype | None) -> Array:
    """Python floats give float32. NumPy values and tensors keep their types."""
    items = _flat_items(data)
    plain = all(type(item) in dtypes.OF_NUMBER for item in items)
    if not plain:
        interrupt_trace("it makes a tensor from NumPy data or from other tensors' values")
    array = np.array(data if plain else _plain(data))
    if array.dtype.kind in "OSU":
        raise TypeError(f"tensor: expected numbers that fit in 64 bits, but got {items[0]!r}.")
    if element is None:
        names = [str(getattr(item, "dtype", "")) for item in items]
        element = dtypes.from_numpy(array.dtype)
        if not any(name.endswith(("float64", "complex128")) for name in names):
            element = _SINGLE_PRECISION.get(element, element)
    elif array.dtype.kind == "c":
        check_keeps_imaginary_part("tensor", dtypes.from_numpy(array.dtype), element)
    elif plain and array.size and not element.is_differentiable:
        for extreme in (array.min(), array.max()):
            check_representable("tensor", extreme.item(), element)
    with np.errstate(all="ignore"):
        return array.astype(element.numpy, copy=False)


def tensor(
    data: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of a number, nested lists, an array or a tensor, with no history."""
    data, dtype = shared_if_foreign(data), _checked(dtype)
    if isinstance(data, TensorBase):
        result = data._alias().to(device, dtype, copy=True)
    else:
        array = _array_of(data, dtype)
        result = host.feed(backend_for(device), lambda: array)
        if state.tracer is not None:
            result = result.clone()  # a feed is read-only
    result = result.pin_memory() if pin_memory else result
    return result.requires_grad_() if requires_grad else result


def as_tensor(
    data: Any, dtype: dtypes.dtype | None = None, device: DeviceLike | None = None
) -> Tensor:
    """Like `tensor`, but shares memory and history where it can."""
    data, dtype = shared_if_foreign(data), _checked(dtype)
    if isinstance(data, np.ndarray) and (dtype is None or dtype.numpy == data.dtype):
        return from_numpy(data).to(backend_for(device).device)
    if isinstance(data, TensorBase):
        return cast("Tensor", data).to(device, dtype)
    return tensor(data, dtype=dtype, device=device)
