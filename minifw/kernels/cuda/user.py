"""Launches user.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.kernels import user
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.shaping import ceil_div


def plan_user(backend: CudaBackend, signature: Signature) -> Plan | None:
    settings = signature.settings
    if settings["code"].cuda is None:
        return None
    constants = user.constants(signature, settings["code"].cuda)
    kernel = Kernel(backend, "user", settings["block"], **constants)
    blocks = ceil_div(settings["threads"], settings["block"])

    def launch(arguments: Sequence[Any]) -> None:
        for pointer, nbytes in user.to_zero(signature, arguments):
            backend.runtime.zero(pointer, nbytes)
        if blocks:
            kernel(blocks, *user.fields(signature, arguments))

    return Plan(launch)
