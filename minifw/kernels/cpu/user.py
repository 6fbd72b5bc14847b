"""Launches user.cpp."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Backend, Plan, Signature
from minifw.kernels import user
from minifw.kernels.cpu.native import Kernel
from minifw.kernels.shaping import tensors_of


def plan_user(backend: Backend, signature: Signature) -> Plan | None:
    body = signature.settings["code"].c
    if body is None or any(x.dtype is dtypes.float16 for x in tensors_of(signature)):
        return None
    kernel = Kernel("user", "user", start="user.h", **user.constants(signature, body))

    def launch(arguments: Sequence[Any]) -> None:
        for pointer, nbytes in user.to_zero(signature, arguments):
            ctypes.memset(pointer, 0, nbytes)
        kernel(*user.fields(signature, arguments))

    return Plan(launch)
