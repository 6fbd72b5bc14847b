"""Chooses attention's kernels. Forward and backward must choose alike: they share statistics."""

from __future__ import annotations

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.kernels.cuda import cudnn_attention
from minifw.kernels.cuda.backend import CudaBackend


def _suits_tensor_cores(backend: CudaBackend, signature: Signature) -> bool:
    q, k, _, mask = signature.inputs[:4]
    if not backend.runtime.has_libraries or backend.runtime.capability < (8, 0):
        return False
    if q.dtype not in dtypes.HALVES or q.ndim != 4 or mask is not None:
        return False
    return bool(q.shape[3] % 8 == 0 and q.numel and k.numel)


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not _suits_tensor_cores(backend, signature):
        return None
    return cudnn_attention.plan_forward(backend, signature)


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not _suits_tensor_cores(backend, signature):
        return None
    return cudnn_attention.plan_backward(backend, signature)
