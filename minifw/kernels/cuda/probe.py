"""Finding out whether a GPU can be used, and if not why, without importing anything heavy."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import importlib.util
import sys
from typing import NamedTuple

NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
COMPUTE_CAPABILITY = (75, 76)  # the CUdevice_attribute numbers of major and minor
MODULES = {
    "cupy": "CuPy",
    "cuda.bindings": "cuda-bindings",
    "nvmath": "nvmath-python",
    "cudnn": "nvidia-cudnn-frontend",
}


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # bytes


class Probe(NamedTuple):
    problem: str | None  # why no GPU can be used: a clause that starts in lower case
    gpus: tuple[Gpu, ...] = ()
    driver: tuple[int, int] | None = None  # the newest CUDA version that the driver supports
    remedy: str | None = None  # the command that mends the problem
    absent: bool = False  # nothing is wrong: this machine simply has no NVIDIA GPU


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    major, minor = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), index)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), index)
    for value, attribute in zip((major, minor), COMPUTE_CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, index)
    return Gpu(name.value.decode(), (major.value, minor.value), memory.value)


@functools.cache
def probe() -> Probe:
    if sys.platform != "linux":
        return Probe("minifw uses GPUs on Linux only", absent=True)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Probe("no NVIDIA driver is installed", absent=True)
    version, count, reason = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    driver.cuDriverGetVersion(ctypes.byref(version))
    supported = version.value // 1000, version.value % 1000 // 10
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status == NO_DEVICE or (status == 0 and count.value == 0):
        return Probe("the NVIDIA driver sees no GPU (is CUDA_VISIBLE_DEVICES set?)", (), supported)
    if status:
        driver.cuGetErrorString(status, ctypes.byref(reason))
        cause = (reason.value or b"unknown error").decode()
        return Probe(f"the NVIDIA driver failed to start ({cause})", (), supported, "nvidia-smi")
    gpus = tuple(_describe(driver, index) for index in range(count.value))
    if supported < (12, 0):
        return Probe("the NVIDIA driver is older than CUDA 12, so update it", gpus, supported)

    # CUDA 13 no longer compiles for cards before Turing.
    newest = 13 if supported >= (13, 0) and gpus[0].capability >= (7, 5) else 12
    remedy = f'pip install ".[cuda{newest}]"'
    if missing := [name for module, name in MODULES.items() if not _is_installed(module)]:
        return Probe(f"these packages are missing: {', '.join(missing)}", gpus, supported, remedy)
    installed = int(importlib.metadata.version("cuda-bindings").split(".")[0])
    if installed > newest:
        problem = f"the CUDA {installed} packages are too new for this driver or card"
        return Probe(problem, gpus, supported, f"pip uninstall cupy-cuda{installed}x && {remedy}")
    return Probe(None, gpus, supported)
