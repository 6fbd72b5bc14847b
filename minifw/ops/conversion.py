"""The same values in another type, layout or device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes, host
from minifw.core.backend import Backend, Signature, backend_for, is_usable
from minifw.core.device import DeviceLike
from minifw.core.layout import Layout, MemoryFormat, contiguous_format, preserve_format
from minifw.core.op import Op
from minifw.core.state import interrupt_trace, state
from minifw.core.storage import PinnedStorage
from minifw.core.tape import Gradients, Record
from minifw.core.tensor_base import TensorBase, wrap
from minifw.ops.elementwise import COPY

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Transfer(Record):
    """History across devices: the gradient goes back where the value came from."""

    __slots__ = ("source",)
    source: Backend

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        return [grad if grad is None else _transfer(grad, self.source) for grad in grads]


class FreshCopy(Op):
    """A copy that the compiler keeps, and takes for a value unlike any other."""

    takes_complex = True

    def __init__(self) -> None:
        super().__init__()
        self.kernel = COPY.kernel
        self.reference = lambda x, layout: x

    def infer(self, x: Layout, *, layout: Layout) -> Layout:
        return layout

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        return COPY.kernel_settings(signature)


FRESH_COPY = FreshCopy()


def _transfer(input: Tensor, backend: Backend, non_blocking: bool = False) -> Tensor:
    interrupt_trace(f"it moves a tensor from {input.device} to {backend.device}")
    source = input.detach()
    packed = source if source._layout.is_dense else source.clone()
    flat = packed.as_strided([packed.numel()], [1])
    result = host.upload(backend, host.to_array(flat), non_blocking=non_blocking)
    result._layout = packed._layout
    if state.grad_enabled and input.requires_grad:
        record = Transfer([input._current_edge()], [input._layout])
        record.source = input._storage.backend
        result._edge = (record, 0)
    return result


def pin_memory(input: Tensor) -> Tensor:
    """A copy that moves to a GPU faster, and with `non_blocking` while the program goes on.

    Without a GPU, it is the tensor itself.
    """
    if input.device.type != "cpu":
        raise RuntimeError(f"pin_memory: only CPU tensors can be pinned, not {input.device} ones.")
    if input.is_pinned() or not is_usable("cuda"):
        return input
    interrupt_trace("it pins memory")
    gpu: Any = backend_for("cuda")
    layout = input._layout.like()
    memory = gpu.runtime.allocate_pinned(layout.nbytes)
    storage = PinnedStorage(input._storage.backend, layout.nbytes, memory, memory.ctypes.data)
    return wrap(storage, layout).copy_(input)


def copied_as(input: Tensor, layout: Layout) -> Tensor:
    result: Tensor = COPY.apply((input,), {"layout": layout})[0]
    return result


def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    return copied_as(input, input._layout.in_format("clone", memory_format))


def contiguous(input: Tensor, *, memory_format: MemoryFormat = contiguous_format) -> Tensor:
    if input._layout.has_format("contiguous", memory_format):
        return input
    if memory_format is preserve_format:
        raise RuntimeError("contiguous: preserve_format names no order to copy into. Use .clone().")
    return copied_as(input, input._layout.in_format("contiguous", memory_format))


def destination(
    *args: Any, device: DeviceLike | None = None, dtype: dtypes.dtype | None = None
) -> tuple[DeviceLike | None, dtypes.dtype | None]:
    """The device and dtype among the arguments of `to`."""
    for value in args:
        if isinstance(value, dtypes.dtype):
            dtype = value
        elif isinstance(value, TensorBase):
            device, dtype = value._storage.backend.device, value._layout.dtype
        elif isinstance(value, DeviceLike) and not isinstance(value, bool):
            device = value
        elif not isinstance(value, bool | None):
            raise TypeError(f"to: expected a device, a dtype or a Tensor, but got {value!r}.")
    return device, dtype


def to(
    input: Tensor,
    *args: Any,
    device: DeviceLike | None = None,
    dtype: dtypes.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """Move, cast and reorder. The input itself is returned if none of these is needed."""
    device, dtype = destination(*args, device=device, dtype=dtype)
    result = input
    if device is not None and backend_for(device) is not input._storage.backend:
        result = _transfer(input, backend_for(device), non_blocking)
    layout = result._layout
    casts = dtype is not None and dtype is not layout.dtype
    reorders = memory_format is not preserve_format and not (
        memory_format is None or layout.has_format("to", memory_format)
    )
    if casts or reorders or (copy and result is input):
        wanted = layout.in_format("to", memory_format)
        return copied_as(result, Layout(dtype or layout.dtype, wanted.shape, wanted.strides))
    return result
