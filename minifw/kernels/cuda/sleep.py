"""Launches sleep.cu."""

from __future__ import annotations

from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda.backend import CudaBackend, Kernel


def plan_sleep(backend: CudaBackend, signature: Signature) -> Plan:
    kernel = Kernel(backend, "sleep", 1)
    return Plan(lambda arguments: kernel(1, arguments[0]))
