"""From a user's name for a GPU to the runtime behind it."""

from __future__ import annotations

from typing import Any

from minifw.core.backend import backend_for
from minifw.core.device import DeviceLike


def gpu_backend(device: DeviceLike | None) -> Any:
    backend = backend_for("cuda" if device is None else device)
    if backend.device.type != "cuda":
        raise ValueError(f"expected a CUDA device, but got {backend.device}.")
    return backend


def runtime_of(device: DeviceLike | None) -> Any:
    return gpu_backend(device).runtime
