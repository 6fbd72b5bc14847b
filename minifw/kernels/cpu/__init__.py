"""The CPU back end: native kernels for large tensors, and NumPy for whatever they decline."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Backend
from minifw.core.device import device
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.kernels import collectives
from minifw.kernels.cpu import (
    accepting,
    elementwise,
    memory,
    multi_tensor,
    products,
    recurrent,
    rows,
    user,
)

PLANNERS = {
    "map": elementwise.plan_map,
    "matmul": products.plan_matmul,
    "attention": products.plan_attention,
    "attention_backward": products.plan_attention_backward,
    "epilogue": rows.plan_epilogue,
    "epilogue_backward": rows.plan_epilogue_backward,
    "norm": rows.plan_norm,
    "add_norm": rows.plan_add_norm,
    "norm_backward": rows.plan_norm_backward,
    "cross_entropy": rows.plan_cross_entropy,
    "cross_entropy_backward": rows.plan_cross_entropy_backward,
    "embedding": rows.plan_embedding,
    "embedding_backward": rows.plan_embedding_backward,
    "recurrence": recurrent.plan_forward,
    "recurrence_backward": recurrent.plan_backward,
    "sum_of_squares": multi_tensor.plan_sum_of_squares,
    "scale_all": multi_tensor.plan_scale_all,
    "adam_step": multi_tensor.plan_adam_step,
    "user": user.plan_user,
    **collectives.PLANNERS,
}


class CpuBackend(Backend):
    device = device("cpu")
    runs_references = True
    planners = PLANNERS

    def can_fuse(self, tensors: Sequence[Layout]) -> bool:
        return accepting.takes_map(tensors)

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        return memory.allocate(nbytes)

    def upload(self, pointer: int, array: Array) -> None:
        ctypes.memmove(pointer, array.ctypes.data, array.nbytes)

    def download(self, pointer: int, array: Array) -> None:
        ctypes.memmove(array.ctypes.data, pointer, array.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def synchronize(self) -> None:
        pass


def open_backend(where: device) -> Backend:
    return CpuBackend()
