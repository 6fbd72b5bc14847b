"""Fourier transforms through cuFFT, in a workspace of ours so that a graph can hold them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS
from minifw.kernels.shaping import ceil_div

WORK_AREA_ALIGNMENT = 256
# cuFFT's names, in single and in double precision.
TYPES = {
    "fft": ("C2C", "Z2Z"),
    "ifft": ("C2C", "Z2Z"),
    "rfft": ("R2C", "D2Z"),
    "irfft": ("C2R", "Z2D"),
}
DIRECTIONS = {"fft": (-1,), "ifft": (1,), "rfft": (), "irfft": ()}


class Transform:
    """cuFFT's plan for contiguous rows, out of place."""

    def __init__(self, runtime: Any, kind: str, n: int, rows: int, part: dtypes.dtype) -> None:
        from nvmath.bindings import cufft

        _ = runtime.stream
        self.runtime, self.cufft, self.direction = runtime, cufft, DIRECTIONS[kind]
        self.lock = threading.Lock()  # the stream and the work area live in the shared handle
        self.handle = cufft.create()
        weakref.finalize(self, cufft.destroy, self.handle).atexit = False
        cufft.set_auto_allocation(self.handle, 0)
        name, packed = TYPES[kind][part is dtypes.float64], (0, 1, 0)  # a null embedding
        self.execute = getattr(cufft, f"exec_{name.lower()}")
        self.workspace: int = cufft.make_plan_many64(
            self.handle, 1, [n], *packed, *packed, cufft.Type[name], rows
        )

    def __call__(self, source: int, target: int, workspace: int) -> None:
        with self.lock:
            self.cufft.set_stream(self.handle, self.runtime.stream)
            if self.workspace:
                self.cufft.set_work_area(self.handle, workspace)
            self.execute(self.handle, source, target, *self.direction)


def plan_fourier(backend: CudaBackend, signature: Signature, library: Any = Transform) -> Plan:
    (x,), kind, n = signature.inputs, signature.settings["kind"], signature.settings["n"]
    bins = x.shape[-1]
    transform = library(backend.runtime, kind, n, x.numel // bins, dtypes.real_of(x.dtype))
    # cuFFT spoils irfft's input, and wants even a real input aligned as a complex one is.
    if kind != "irfft" and (signature.aligned or x.dtype.is_complex):
        return Plan(lambda arguments: transform(*arguments), transform.workspace, library="cuFFT")
    start = ceil_div(transform.workspace, WORK_AREA_ALIGNMENT) * WORK_AREA_ALIGNMENT
    hermitian = Kernel(backend, "hermitian", THREADS, T=x) if kind == "irfft" else None

    def launch(arguments: Sequence[Any]) -> None:
        source, target, workspace = arguments
        if hermitian is None:
            backend.copy(workspace + start, source, x.nbytes)
        else:
            hermitian(ceil_div(x.numel, THREADS), source, workspace + start, x.numel, bins, n)
        transform(workspace + start, target, workspace)

    return Plan(launch, start + x.nbytes, kernels=2)


PLANNERS = {"fourier": plan_fourier}
