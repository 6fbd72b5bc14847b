"""The same values in another type, layout or device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes, host
from minifw.core.backend import Backend, backend_for
from minifw.core.device import DeviceLike
from minifw.core.layout import Layout
from minifw.core.state import interrupt_trace, state
from minifw.core.tape import Gradients, Record
from minifw.core.tensor_base import TensorBase
from minifw.ops.elementwise import COPY

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Transfer(Record):
    """History across devices: the gradient goes back where the value came from."""

    __slots__ = ("source",)
    source: Backend

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        return [grad if grad is None else _transfer(grad, self.source) for grad in grads]


def _transfer(input: Tensor, backend: Backend) -> Tensor:
    interrupt_trace(f"it moves a tensor from {input.device} to {backend.device}")
    source = input.detach()
    packed = source if source._layout.is_dense else source.clone()
    flat = packed.as_strided([packed.numel()], [1])
    result = host.upload(backend, host.to_array(flat))
    result._layout = packed._layout
    if state.grad_enabled and input.requires_grad:
        record = Transfer([input._current_edge()], [input._layout])
        record.source = input._storage.backend
        result._edge = (record, 0)
    return result


def copied_as(input: Tensor, layout: Layout) -> Tensor:
    return COPY(input, layout=layout)


def clone(input: Tensor) -> Tensor:
    return copied_as(input, input._layout.like())


def contiguous(input: Tensor) -> Tensor:
    layout = input._layout
    return (
        input
        if layout.is_contiguous
        else copied_as(input, Layout.dense(layout.dtype, layout.shape))
    )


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
) -> Tensor:
    """Move and cast. The input itself is returned if neither is needed."""
    device, dtype = destination(*args, device=device, dtype=dtype)
    result = input
    if device is not None and backend_for(device) is not input._storage.backend:
        result = _transfer(input, backend_for(device))
    if dtype is not None and dtype is not input._layout.dtype:
        result = copied_as(result, result._layout.like(dtype))
    return clone(input) if copy and result is input else result
