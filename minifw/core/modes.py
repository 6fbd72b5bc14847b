"""The switches that users set: gradient recording and autocast."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from minifw.core import dtypes
from minifw.core.device import device
from minifw.core.layout import Layout
from minifw.core.state import Function, Mode, state

if TYPE_CHECKING:
    from minifw._tensor import Tensor

MaybeTensor = TypeVar("MaybeTensor", bound="Tensor | None")
_CAST_DOWN = dtypes.float32, *dtypes.HALVES


class _GradMode(Mode):
    def __new__(cls, function: Callable[..., Any] | bool | None = None, **kwargs: bool) -> Any:
        """Allow `@no_grad` as well as `@no_grad()`."""
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_GradMode):
    """Stop recording history, in a `with` block or a decorated function."""

    def __init__(self) -> None:
        super().__init__(grad_enabled=False)


class enable_grad(_GradMode):
    """Record history again inside `no_grad`."""

    def __init__(self) -> None:
        super().__init__(grad_enabled=True)


class inference_mode(_GradMode):
    """The same as `no_grad`."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(grad_enabled=not mode)


class set_grad_enabled(Mode):
    """Turn recording on or off: at once if just called, or for a block or a function."""

    def __init__(self, mode: bool) -> None:
        super().__init__(grad_enabled=bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        if threading.get_ident() not in self._previous:
            super().__enter__()

    def __call__(self, function: Function) -> Function:
        self.__exit__()
        return super().__call__(function)


def is_grad_enabled() -> bool:
    return state.grad_enabled


class autocast(Mode):
    """Run matrix products and attention in a half type, and keep delicate ops in float32."""

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        super().__init__()
        self._device_type = device(device_type).type
        half = dtype or (dtypes.bfloat16 if self._device_type == "cpu" else dtypes.float16)
        if enabled and half not in (*dtypes.HALVES, dtypes.float32):
            raise ValueError(f"autocast: dtype must be bfloat16 or float16, not {half}.")
        self._half = half if enabled and half in dtypes.HALVES else None

    def _values(self) -> dict[str, Any]:
        halves = {**state.autocast, self._device_type: self._half}
        return {"autocast": {kind: half for kind, half in halves.items() if half is not None}}


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return device_type in state.autocast


def cast_down(layout: Layout, half: dtypes.dtype | None) -> Layout | None:
    """What autocast to `half` makes of a product's operand, unless it leaves that as it is."""
    is_cast = half and layout.dtype is not half and layout.dtype in _CAST_DOWN
    return layout.like(half) if is_cast else None


def autocast_down(tensor: MaybeTensor) -> MaybeTensor | Tensor:
    """Under autocast, an operand of a product in the half type."""
    if state.autocast and tensor is not None:
        half = state.autocast.get(tensor._storage.backend.device.type)
        if cast := cast_down(tensor._layout, half):
            return tensor._copied_as(cast)
    return tensor


def autocast_up_dtype(tensor: Tensor, *, on_cpu: bool = False) -> dtypes.dtype:
    """Under autocast, float32 for a half operand. As in PyTorch, fewer ops ask it on the CPU."""
    if tensor.dtype in dtypes.HALVES:
        kind = tensor.device.type
        if kind in state.autocast and (on_cpu or kind != "cpu"):
            return dtypes.float32
    return tensor.dtype


def autocast_up(tensor: MaybeTensor, *, on_cpu: bool = False) -> MaybeTensor | Tensor:
    if state.autocast and tensor is not None and tensor._layout.dtype in dtypes.HALVES:
        return tensor.to(autocast_up_dtype(tensor, on_cpu=on_cpu))
    return tensor
