"""Runs an op's solver in CuPy, which calls cuSOLVER.

These launches allocate and wait, unlike all others, so their ops end a trace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend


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
        yield cupy.linalg, array_at
        cupy.cuda.get_current_stream().synchronize()


def plan_solver(backend: CudaBackend, signature: Signature, library: Any = in_cupy) -> Plan:
    layouts = signature.inputs + signature.outputs

    def launch(arguments: Sequence[Any]) -> None:
        backend.synchronize()  # CuPy works on a stream of its own choice
        with library(backend.device.index) as (linalg, array_at):
            x, *outputs = map(array_at, arguments, layouts)
            for output, result in zip(outputs, signature.settings["solve"](linalg, x), strict=True):
                output[...] = result

    return Plan(launch, library="cuSOLVER")


PLANNERS = {"solver": plan_solver}
