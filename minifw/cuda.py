"""The GPU: whether there is one, waiting for it, and its memory."""

from __future__ import annotations

import importlib
from typing import Any

from minifw.core.backend import backend_for, open_backends
from minifw.core.device import DeviceLike
from minifw.core.missing import module_getattr
from minifw.core.state import interrupt_trace
from minifw.ops.random import manual_seed as _seed_default_generator

__all__ = [
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "memory_allocated",
    "reset_peak_memory_stats",
    "synchronize",
]
__getattr__ = module_getattr(__name__)


def _probe() -> Any:
    return importlib.import_module("minifw.kernels.cuda.probe").probe()


def _runtime(device: DeviceLike | None) -> Any:
    backend: Any = backend_for("cuda" if device is None else device)
    if backend.device.type != "cuda":
        raise ValueError(f"expected a CUDA device, but got {backend.device}.")
    return backend.runtime


def is_available() -> bool:
    """Whether there is a GPU that minifw can use. `minifw doctor` says why not."""
    return _probe().problem is None


def device_count() -> int:
    return len(_probe().gpus) if is_available() else 0


def get_device_name(device: DeviceLike | None = None) -> str:
    return str(_runtime(device).name)


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    major, minor = _runtime(device).capability
    return major, minor


def is_bf16_supported() -> bool:
    return is_available() and get_device_capability() >= (8, 0)


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for all work on the device. Raises IndexError if a kernel met a bad index."""
    interrupt_trace("it waits for the GPU")
    backend_for("cuda" if device is None else device).synchronize()


def manual_seed(seed: int) -> None:
    """The same as `minifw.manual_seed`: one generator serves every device."""
    _seed_default_generator(seed)


manual_seed_all = manual_seed


def memory_allocated(device: DeviceLike | None = None) -> int:
    """Bytes in use, compiled steps' arenas and workspaces included."""
    return int(_runtime(device).used_bytes())


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    return int(_runtime(device).peak_bytes)


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    _runtime(device).peak_bytes = memory_allocated(device)


def empty_cache() -> None:
    """Give unused pooled memory back to the driver."""
    for backend in open_backends():
        if backend.device.type == "cuda":
            _runtime(backend.device).release_unused()
