"""The `meta` device: tensors with layouts and history, but no values. Ops there cost nothing."""

from __future__ import annotations

from typing import Any

from minifw.core.backend import Backend
from minifw.core.device import device
from minifw.core.dtypes import Array


class MetaBackend(Backend):
    device = device("meta")
    holds_values = False

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        return object(), 0

    def upload(self, pointer: int, array: Array) -> None:
        pass

    def download(self, pointer: int, array: Array) -> None:
        raise NotImplementedError(
            "a meta tensor has no values to read or move. Give a Module memory with "
            "to_empty(device=...), or weights with load_state_dict(..., assign=True)."
        )

    def copy(self, target: int, source: int, nbytes: int) -> None:
        pass

    def synchronize(self) -> None:
        pass


def open_backend(where: device) -> Backend:
    return MetaBackend()
