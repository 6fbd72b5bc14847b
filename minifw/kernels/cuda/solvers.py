"""Runs an op's solver in CuPy, which calls cuSOLVER. Small inverses go to invert.cu.

These launches wait, unlike all others, so their ops end a trace.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, WARP
from minifw.kernels.shaping import all_contiguous, ceil_div


class CupyLinalg:
    """`cupy.linalg`, but for one matrix its SVD is Jacobi's, which takes a third of the time."""

    def __init__(self, cupy: Any) -> None:
        self._linalg = cupy.linalg
        self.inv, self.eigh = cupy.linalg.inv, cupy.linalg.eigh

    def svd(self, x: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
        if x.ndim == 2:
            jacobi = importlib.import_module("cupyx.cusolver").gesvdj
            with contextlib.suppress(np.linalg.LinAlgError):  # QR steps converge more often
                found = jacobi(x, full_matrices, compute_uv)
                return (found[0], found[1], found[2].T) if compute_uv else found
        return self._linalg.svd(x, full_matrices, compute_uv)


@contextlib.contextmanager
def in_cupy(device: int) -> Iterator[tuple[Any, Callable[[int, Layout], Any]]]:
    """CuPy's `linalg`, and a function that views memory as its arrays. Leaving waits for them."""
    import cupy
    import cupyx  # type: ignore[import-not-found, unused-ignore]

    def array_at(pointer: int, layout: Layout) -> Any:
        memory = cupy.cuda.UnownedMemory(pointer, layout.nbytes, None, device)
        strides = tuple(stride * layout.dtype.itemsize for stride in layout.strides)
        start = cupy.cuda.MemoryPointer(memory, 0)
        return cupy.ndarray(tuple(layout.shape), layout.dtype.numpy, start, strides)

    with cupy.cuda.Device(device), cupyx.errstate(linalg="raise"):  # else a failure is silent
        yield CupyLinalg(cupy), array_at
        cupy.cuda.get_current_stream().synchronize()


def _plan_small_inverses(backend: CudaBackend, signature: Signature) -> Plan:
    (x,), size = signature.inputs, signature.inputs[0].shape[-1]
    kernel = Kernel(backend, "invert", THREADS, T=x, SIZE=size, ROW_THREADS=WARP)
    count = x.numel // size**2

    def launch(arguments: Sequence[Any]) -> None:
        is_singular = np.empty(1, np.int64)
        backend.runtime.zero(arguments[2], is_singular.nbytes)
        kernel(ceil_div(count * WARP, THREADS), *arguments, count)
        backend.download(arguments[2], is_singular)
        if is_singular[0]:
            raise signature.settings["error"]()

    return Plan(launch, workspace=8)


def plan_solver(backend: CudaBackend, signature: Signature, library: Any = in_cupy) -> Plan:
    is_small = signature.inputs[0].shape[-1] <= WARP
    if signature.settings["solver"] == "inv" and is_small and all_contiguous(signature):
        return _plan_small_inverses(backend, signature)
    layouts = signature.inputs + signature.outputs

    def launch(arguments: Sequence[Any]) -> None:
        backend.synchronize()  # CuPy works on a stream of its own choice
        with library(backend.device.index) as (linalg, array_at):
            x, *outputs = map(array_at, arguments, layouts)
            for output, result in zip(outputs, signature.settings["solve"](linalg, x), strict=True):
                output[...] = result

    return Plan(launch, library="cuSOLVER")


PLANNERS = {"solver": plan_solver}
