"""The GPU: whether there is one, waiting for it, its streams and its memory."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from minifw.core.backend import OutOfMemoryError, open_backends
from minifw.core.device import DeviceLike
from minifw.core.missing import module_getattr
from minifw.core.state import interrupt_trace, process
from minifw.cuda._runtime import gpu_backend, runtime_of
from minifw.cuda.streams import (
    Event,
    ExternalStream,
    Stream,
    current_stream,
    default_stream,
    stream,
)
from minifw.ops import random
from minifw.ops.tensor_types import TYPES

__all__ = [
    "Event",
    "ExternalStream",
    "FloatTensor",
    "LongTensor",
    "OutOfMemoryError",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state",
    "stream",
    "synchronize",
]
__getattr__ = module_getattr(__name__)

FloatTensor, LongTensor = TYPES["torch.cuda.FloatTensor"], TYPES["torch.cuda.LongTensor"]


class DeviceProperties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int  # bytes
    multi_processor_count: int


def _probe() -> Any:
    return importlib.import_module("minifw.kernels.cuda.probe").probe()


def is_available() -> bool:
    """Whether there is a GPU that minifw can use. `minifw doctor` says why not."""
    return _probe().problem is None


def device_count() -> int:
    return len(_probe().gpus) if is_available() else 0


def current_device() -> int:
    return process.gpu_index


def set_device(device: DeviceLike) -> None:
    """Choose the card that plain "cuda" means, in every thread."""
    process.gpu_index = gpu_backend(device).device.index


def get_device_properties(device: DeviceLike | None = None) -> DeviceProperties:
    gpu = runtime_of(device)
    major, minor = gpu.capability
    return DeviceProperties(gpu.name, major, minor, gpu.capacity, gpu.multiprocessors)


def get_device_name(device: DeviceLike | None = None) -> str:
    return str(runtime_of(device).name)


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    major, minor = runtime_of(device).capability
    return major, minor


def is_bf16_supported() -> bool:
    return is_available() and get_device_capability() >= (8, 0)


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for all of minifw's work there. Raises IndexError if a kernel met a bad index."""
    interrupt_trace("it waits for the GPU")
    gpu_backend(device).synchronize()


def manual_seed(seed: int) -> None:
    """With a GPU, the same as `minifw.manual_seed`: one generator serves every device."""
    if is_available():
        random.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: DeviceLike = "cuda") -> Any:
    return random.get_rng_state()


def set_rng_state(new_state: Any, device: DeviceLike = "cuda") -> None:
    random.set_rng_state(new_state)


def _bytes(device: DeviceLike | None, count: Callable[[Any], int]) -> int:
    """Without a GPU, none are in use."""
    return int(count(runtime_of(device))) if is_available() else 0


def memory_allocated(device: DeviceLike | None = None) -> int:
    """Bytes in use, compiled steps' arenas and workspaces included."""
    return _bytes(device, lambda gpu: gpu.used_bytes())


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    return _bytes(device, lambda gpu: gpu.peak_bytes)


def memory_reserved(device: DeviceLike | None = None) -> int:
    """Bytes that the pool holds, in use or not."""
    return _bytes(device, lambda gpu: gpu.reserved_bytes())


def max_memory_reserved(device: DeviceLike | None = None) -> int:
    return _bytes(device, lambda gpu: max(gpu.peak_reserved_bytes, gpu.reserved_bytes()))


def memory_stats(device: DeviceLike | None = None) -> dict[str, int]:
    """The four figures above, under PyTorch's keys."""
    return {
        "allocated_bytes.all.current": memory_allocated(device),
        "allocated_bytes.all.peak": max_memory_allocated(device),
        "reserved_bytes.all.current": memory_reserved(device),
        "reserved_bytes.all.peak": max_memory_reserved(device),
    }


def mem_get_info(device: DeviceLike | None = None) -> tuple[int, int]:
    """The card's free and total bytes, as the driver counts them."""
    return runtime_of(device).free_bytes(), runtime_of(device).capacity


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    runtime = runtime_of(device)
    runtime.peak_bytes, runtime.peak_reserved_bytes = runtime.used_bytes(), 0


def empty_cache() -> None:
    """Give unused pooled memory back to the driver."""
    for backend in open_backends():
        backend.release_unused()
