"""Sharing memory with other libraries: DLPack, and the CUDA array interface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dlpack, dtypes
from minifw.core.device import DeviceLike
from minifw.core.layout import Layout
from minifw.core.state import interrupt_trace
from minifw.core.storage import BorrowedStorage, Storage
from minifw.core.tensor_base import TensorBase, wrap

if TYPE_CHECKING:
    from minifw._tensor import Tensor

# Both protocols call the default stream 1, since 0 would be ambiguous. The driver takes either.
DEFAULT_STREAM, NO_STREAM = 1, -1


def _lent(tensor: Tensor) -> dlpack.Span:
    interrupt_trace("it shares a tensor's memory")
    tensor._storage.writes.may_be_unseen = True
    return dlpack.Span(tensor._storage.owner, tensor._pointer, tensor._layout)


def _stream_of(backend: Any) -> int:
    return backend.runtime.stream or DEFAULT_STREAM


def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    return dlpack.device_fields(tensor.device)


def to_dlpack(
    tensor: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule that shares the tensor's memory. `stream` will wait until the values are there."""
    if tensor.requires_grad:
        raise BufferError("DLPack carries no history, and the tensor requires grad. Detach it.")
    own_device = dlpack_device(tensor)
    if tuple(dl_device or own_device) != own_device:
        if copy is False:
            raise BufferError(f"the tensor is on {tensor.device}, and moving it takes a copy.")
        tensor = tensor.to(dlpack.backend_of(*dl_device or own_device).device)
    elif copy:
        tensor = tensor.clone()
    span = _lent(tensor)
    if tensor.is_cuda and stream != NO_STREAM:
        gpu: Any = tensor._storage.backend
        gpu.runtime.order_before(0 if stream in (None, DEFAULT_STREAM) else stream)
    return dlpack.packed(span, tensor.dtype, tensor.device, max_version)


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    if not tensor.is_cuda:
        raise AttributeError(f"a tensor on {tensor.device} has no __cuda_array_interface__.")
    if tensor.requires_grad:
        raise RuntimeError("the CUDA array interface carries no history. Detach the tensor.")
    if tensor.dtype is dtypes.bfloat16:
        raise TypeError("the CUDA array interface has no bfloat16. Use DLPack, or .float().")
    interface = _lent(tensor).__array_interface__
    address = tensor._pointer if tensor.numel() else 0
    return interface | {"data": (address, False), "stream": _stream_of(tensor._storage.backend)}


def _capsule_of(source: Any) -> Any:
    if not hasattr(source, "__dlpack__"):
        if type(source).__name__ != "PyCapsule":
            raise TypeError(f"from_dlpack: a {type(source).__name__} does not support DLPack.")
        return source
    backend = dlpack.backend_of(*source.__dlpack_device__())
    stream = {"stream": _stream_of(backend)} if backend.device.type == "cuda" else {}
    try:
        return source.__dlpack__(max_version=dlpack.VERSION, **stream)
    except TypeError:  # the protocol's way to find a producer from before version 1
        return source.__dlpack__(**stream)


def _borrowed(source: Any, copy: bool | None) -> Tensor:
    backend, owner, pointer, layout, is_read_only = dlpack.unpacked(_capsule_of(source))
    if not layout.numel:
        return wrap(Storage(backend, 0, *backend.allocate(0)), layout)
    if backend.device.type == "cpu":  # its memory is always an array of bytes
        span = dlpack.Span(owner, pointer, Layout.dense(dtypes.uint8, (layout.nbytes,)))
        owner = np.asarray(span)  # type: ignore[assignment]
    storage = BorrowedStorage(backend, layout.nbytes, owner, pointer)
    if is_read_only or pointer % layout.dtype.itemsize:
        if copy is False:
            raise BufferError("from_dlpack: read-only or misaligned memory takes a copy.")
        own = Storage(backend, layout.nbytes, *backend.allocate(layout.nbytes))
        backend.copy(own.pointer, pointer, layout.nbytes)
        backend.synchronize()  # the source may go once this returns
        return wrap(own, layout)
    storage.writes.may_be_unseen = True
    return wrap(storage, layout)


def from_dlpack(
    ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor that shares the memory of a NumPy, CuPy, PyTorch or JAX array, or of a capsule.

    Later ops wait for the work that the other library has queued. Read-only memory is copied.
    """
    interrupt_trace("it makes a tensor from another library's array")
    is_own = isinstance(ext_tensor, TensorBase)
    shared: Tensor = ext_tensor.detach() if is_own else _borrowed(ext_tensor, copy)
    result = shared.to(device, copy=bool(copy))
    if copy is False and result is not shared:
        raise BufferError(f"from_dlpack: moving from {shared.device} to {device} takes a copy.")
    return result


def shared_if_foreign(data: Any) -> Any:
    """Another library's array as a tensor. NumPy's arrays and everything else stay as they are."""
    if isinstance(data, np.ndarray | np.generic | TensorBase):
        return data
    if hasattr(data, "__dlpack__"):
        return from_dlpack(data)
    if hasattr(data, "__cuda_array_interface__"):
        return from_dlpack(importlib.import_module("cupy").asarray(data))
    return data
