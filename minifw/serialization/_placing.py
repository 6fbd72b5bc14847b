"""`map_location`: the device that a loaded tensor goes to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from minifw._tensor import Tensor
from minifw.core.backend import backend_for
from minifw.core.device import DeviceLike
from minifw.serialization._source import Unreadable

MapLocation: TypeAlias = (
    DeviceLike | Mapping[str, DeviceLike] | Callable[[Tensor, str], Tensor | None] | None
)


def placed(tensor: Tensor, saved: str, target: MapLocation) -> Tensor:
    if callable(target):
        if (moved := target(tensor, saved)) is not None:
            return moved
        target = None
    elif isinstance(target, Mapping):
        target = target.get(saved)
    if target is not None:
        return tensor.to(target)
    try:
        backend_for(saved)
    except RuntimeError as error:
        cause = f"it holds tensors from {saved}, so pass map_location='cpu' ({error})"
        raise Unreadable(cause) from None
    return tensor.to(saved)
