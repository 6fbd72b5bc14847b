"""The small interface between core and a device's memory and kernels."""

from __future__ import annotations

import functools
import importlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from minifw.core.device import BUILT_IN, DeviceLike, device, installed_devices
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.state import process, state

ALIGNMENT = 16  # bytes: the widest load that a kernel makes


class OutOfMemoryError(MemoryError, RuntimeError):
    """A device has no room for a tensor. It stays usable."""


class Signature(NamedTuple):
    """What a kernel is planned for. It holds no value and no address."""

    inputs: tuple[Any, ...]  # each a Layout, the type of a Python number, or None
    outputs: tuple[Any, ...]  # each a Layout or None
    settings: Mapping[str, Any]
    aligned: bool  # every pointer is a multiple of ALIGNMENT


class Plan(NamedTuple):
    """A kernel ready to run.

    `launch` takes a pointer or number per input (0 for None), a pointer per output, and last the
    workspace's pointer. Unless it `waits`, it can be captured in a graph, so must not allocate.
    """

    launch: Callable[[Sequence[Any]], None]
    workspace: int = 0
    kernels: int = 1  # how many kernels a launch starts
    draws_own_mask: bool = False  # its dropout is not Philox's, so no definition can repeat it
    # Picks the fastest variant by running them on a launch's arguments, so it spoils the outputs.
    tune: Callable[[Sequence[Any]], None] | None = None
    library: str = ""  # whose code runs, if not a kernel of minifw's
    waits: bool = False  # for the host, so a replay runs it between two graphs
    call: str = ""  # names a collective that `waits`, unless all ranks capture it together


class Launch(NamedTuple):
    plan: Plan
    arguments: Sequence[Any]
    after: Sequence[int]  # the earlier launches that it must wait for


class Mark(Protocol):
    """A point in a device's work."""

    def milliseconds_until(self, end: Any) -> float: ...


class HostMark:
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def milliseconds_until(self, end: HostMark) -> float:
        return 1e3 * (end.seconds - self.seconds)


class Backend(ABC):
    """One device."""

    device: device
    runs_references = False  # whether NumPy can read this device's pointers
    holds_values = True  # false of `meta`, where no op needs a kernel
    raises_late = False  # whether a bad index is only raised at the next wait
    arena_slack = 0  # bytes worth spending so that independent launches can overlap
    planners: Mapping[str, Callable[[Any, Signature], Plan | None]] = {}

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[Any, int]:
        """An object that owns aligned memory until it is dropped, and the memory's address."""

    def release_unused(self) -> None:
        """Give back the memory that a pool holds for later."""
        return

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

    def settle_upload(self, array: Array, *, non_blocking: bool) -> None:
        """Finish the `upload` of a user's array, which the device may read late if it is pinned."""
        return

    def mark(self) -> Mark:
        """For the profiler. A device that works behind the host's back has a clock of its own."""
        return HostMark()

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
_opening = threading.RLock()  # one back end may stand on another


def backend_for(where: DeviceLike | None) -> Backend:
    """The back end of a device, or of the default one. It is opened on first use."""
    return _backend_named(state.default_devices[-1] if where is None else where, process.gpu_index)


@functools.cache
def _backend_named(where: DeviceLike, gpu_index: int) -> Backend:
    exact = device(where)
    if exact.type in ("cpu", "meta"):
        exact.index = None
    elif exact.index is None:
        exact.index = gpu_index if exact.type == "cuda" else 0
    with _opening:
        if exact not in _backends:
            _backends[exact] = _open(exact)
    return _backends[exact]


def _open(where: device) -> Backend:
    if where.type in BUILT_IN:
        opener = importlib.import_module(f"minifw.kernels.{where.type}").open_backend
    elif where.type in installed_devices():
        opener = installed_devices()[where.type].load()
    else:
        raise RuntimeError(f"Cannot use {where}: no installed package adds that device.")
    backend: Backend = opener(where)
    return backend


def is_usable(where: DeviceLike) -> bool:
    try:
        backend_for(where)
    except RuntimeError:
        return False
    return True


def open_backends() -> list[Backend]:
    return list(_backends.values())
