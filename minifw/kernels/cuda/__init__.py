"""The CUDA back end. Importing this package imports no CUDA library: `open_backend` does."""

from __future__ import annotations

from minifw.core.backend import Backend
from minifw.core.device import device
from minifw.kernels.cuda import probe


def open_backend(where: device) -> Backend:
    found = probe.probe()
    if found.problem is not None:
        raise RuntimeError(f"Cannot use {where}: {found.problem}. Run `minifw doctor` for help.")
    index = where.index or 0
    if index >= len(found.gpus):
        raise RuntimeError(f"Cannot use {where}: this machine has {len(found.gpus)} GPU(s).")

    from minifw.kernels.cuda.backend import CudaBackend
    from minifw.kernels.cuda.runtime import DriverRuntime

    return CudaBackend(where, DriverRuntime(index, found.gpus[index]))
