"""The small interface between core and a device's memory and kernels."""

from __future__ import annotations

import functools
import importlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from minifw.core.device import DeviceLike, device
from minifw.core.dtypes import Array
from minifw.core.layout import Layout

ALIGNMENT = 16  # bytes: the widest load that a kernel makes


class Signature(NamedTuple):
    """What a kernel is planned for. It holds no value and no address."""

    inputs: tuple[Any, ...]  # each a Layout, the type of a Python number, or None
    outputs: tuple[Any, ...]  # each a Layout or None
    settings: Mapping[str, Any]
    aligned: bool  # every pointer is a multiple of ALIGNMENT


class Plan(NamedTuple):
    """A kernel ready to run.

    `launch` takes a pointer or number per input (0 for None), a pointer per output, and last the
    workspace's pointer. It neither allocates nor waits, so it can be captured in a graph.
    """

    launch: Callable[[Sequence[Any]], None]
    workspace: int = 0
    kernels: int = 1  # how many kernels a launch starts
    draws_own_mask: bool = False  # its dropout is not Philox's, so no definition can repeat it
    # Picks the fastest variant by running them on a launch's arguments, so it spoils the outputs.
    tune: Callable[[Sequence[Any]], None] | None = None


class Launch(NamedTuple):
    plan: Plan
    arguments: Sequence[Any]
    after: Sequence[int]  # the earlier launches that it must wait for


class Backend(ABC):
    """One device."""

    device: device
    runs_references = False  # whether NumPy can read this device's pointers
    raises_late = False  # whether a bad index is only raised at the next wait
    arena_slack = 0  # bytes worth spending so that independent launches can overlap
    planners: Mapping[str, Callable[[Any, Signature], Plan | None]] = {}

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[Any, int]:
        """An object that owns aligned memory until it is dropped, and the memory's address."""

    @abstractmethod
    def upload(self, pointer: int, array: Array) -> None:
        """Write a contiguous array, which the caller may change as soon as this returns."""

    @abstractmethod
    def download(self, pointer: int, array: Array) -> None:
        """Wait for the device and fill a contiguous array."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copy bytes within the device."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all launches, and raise any error that a kernel flagged."""

    def can_fuse(self, tensors: Sequence[Layout]) -> bool:
        """Whether the `map` kernel takes any formula over these inputs and outputs."""
        return True

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that repeats `launches`."""

        def replay() -> None:
            for plan, arguments, _ in launches:
                plan.launch(arguments)

        return replay


_backends: dict[device, Backend] = {}
_opening = threading.Lock()


@functools.cache
def backend_for(where: DeviceLike | None) -> Backend:
    """The back end of a device, opened on first use."""
    named = device("cpu" if where is None else where)
    exact = device("cpu") if named.type == "cpu" else device(named.type, named.index or 0)
    with _opening:
        if exact not in _backends:
            module = importlib.import_module(f"minifw.kernels.{exact.type}")
            _backends[exact] = module.open_backend(exact)
    return _backends[exact]


def open_backends() -> list[Backend]:
    return list(_backends.values())
