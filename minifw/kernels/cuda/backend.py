"""The CUDA back end, over a Runtime: the real driver's, or the tests' simulator."""

from __future__ import annotations

import functools
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minifw.core.backend import Backend, HostMark, Launch, Mark
from minifw.core.bad_indices import bad_index_message
from minifw.core.device import device
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.joint_replay import JointReplay
from minifw.kernels.source import declaration

Launcher: TypeAlias = Callable[[tuple[int, int], int, bytes], None]  # grid, threads, arguments


class Task(NamedTuple):
    work: Callable[[], None]
    after: Sequence[int] = ()  # the earlier tasks that it waits for; others may run beside it


class Runtime(ABC):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    has_libraries = False  # cuBLASLt and cuDNN

    @property
    def card(self) -> object:
        """Equal in two processes that use the same GPU."""
        return self.name

    @property
    def stream(self) -> int:
        return 0

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[Any, int]: ...

    @abstractmethod
    def upload(self, pointer: int, array: Array) -> None: ...

    @abstractmethod
    def download(self, pointer: int, array: Array) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def zero(self, pointer: int, nbytes: int) -> None: ...

    @abstractmethod
    def load(self, name: str, source: str, shared_bytes: int) -> Launcher:
        """Compile the kernel `name` in `source`."""

    def release_unused(self) -> None:
        """Give back the memory that a pool holds for later."""
        return

    def allocate_pinned(self, nbytes: int) -> Array:
        """Page-locked bytes on the host."""
        return np.empty(nbytes, np.uint8)

    def settle_upload(self, array: Array, *, non_blocking: bool) -> None:
        return

    def order_before(self, stream: int) -> None:
        """Have another stream wait for what this thread has launched."""
        return

    @property
    def is_capturing(self) -> bool:
        """Whether this thread's launches go into a graph."""
        return False

    def fork(self) -> int:
        """A stream for work that follows all launches so far, and runs beside later ones."""
        return self.stream

    def rejoin(self) -> None:
        """Have later launches wait for the work on that stream."""
        return

    def mark(self, *, timed: bool = False) -> Mark:
        return HostMark()

    def tensor_map(self, x: Layout, rows: int, pointer: int) -> list[int]:
        """On Hopper: the fields of a `TensorMap` for swizzled boxes of `rows` by 64 halves."""
        raise NotImplementedError

    @abstractmethod
    def capture(self, tasks: Sequence[Task]) -> Callable[[], None]:
        """Record the tasks' launches as a graph, without running them."""


class Kernel:
    """One .cu file under one set of constants.

    A constant is a type (a dtype, a Layout, or None for Absent), a bool, an int, or C++ text.
    """

    def __init__(
        self, backend: CudaBackend, file: str, threads: int, shared_bytes: int = 0, **constants: Any
    ) -> None:
        lines = [
            f"#define KERNEL_NAME minifw_{file}",
            '#include "common.cuh"',
            *(declaration(*entry) for entry in {"THREADS": threads, **constants}.items()),
            f'#include "{file}.cu"\n',
        ]
        self._backend, self.file, self.threads = backend, file, threads
        self._launch = backend.load(f"minifw_{file}", "\n".join(lines), shared_bytes)
        self._packer: struct.Struct | None = None

    def __call__(self, grid: int | tuple[int, int], *fields: float) -> None:
        """Launch with the fields of the kernel's `Args`: floats as float64, the rest as int64."""
        if self._packer is None:
            self._packer = struct.Struct("".join("d" if type(x) is float else "q" for x in fields))
        shape = (grid, 1) if isinstance(grid, int) else grid
        if process.observer is None:
            self._launch(shape, self.threads, self._packer.pack(*fields))
            return
        with process.observer.span("kernel", f"minifw_{self.file}", self._backend):
            self._launch(shape, self.threads, self._packer.pack(*fields))


class CudaBackend(Backend):
    raises_late = True
    arena_slack = 16 << 20

    def __init__(self, where: device, runtime: Runtime) -> None:
        from minifw.kernels.cuda.planners import PLANNERS  # they are written against this class

        self.device, self.runtime, self.planners = where, runtime, PLANNERS
        self.load = functools.cache(runtime.load)
        vars(self)["allocate"] = runtime.allocate  # spares each eager op the call below
        self._callers = [""]  # the ops that check indices; the flag holds a position here
        self._flag_memory, self.flag = runtime.allocate(24)
        runtime.zero(self.flag, 24)

    def index_check(self, caller: str) -> tuple[int, int]:
        """The fields of an `IndexCheck` that blames `caller`."""
        if caller not in self._callers:
            self._callers.append(caller)
        return self.flag, self._callers.index(caller)

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        return self.runtime.allocate(nbytes)

    def release_unused(self) -> None:
        self.runtime.release_unused()

    def upload(self, pointer: int, array: Array) -> None:
        if array.size:
            self.runtime.upload(pointer, array)

    def settle_upload(self, array: Array, *, non_blocking: bool) -> None:
        self.runtime.settle_upload(array, non_blocking=non_blocking)

    def download(self, pointer: int, array: Array) -> None:
        self.synchronize()
        if array.size:
            self.runtime.download(pointer, array)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.runtime.copy(target, source, nbytes)

    def synchronize(self) -> None:
        flag = np.empty(3, np.int64)
        self.runtime.download(self.flag, flag)
        caller, index, size = flag.tolist()
        if caller:
            self.runtime.zero(self.flag, flag.nbytes)
            raise IndexError(
                f"{bad_index_message(self._callers[caller], index, size)} "
                f"It was met on {self.device} since the last wait for that device."
            )

    def mark(self) -> Mark:
        return self.runtime.mark(timed=True)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        for plan, arguments, _ in launches:
            if plan.tune is not None and not process.numerics.deterministic:
                plan.tune(arguments)
        if calls := [launch.plan.call for launch in launches if launch.plan.call]:
            return JointReplay(calls, functools.partial(self._in_graphs, launches))
        return self._in_graphs(launches, holds_calls=False)

    def _in_graphs(self, launches: Sequence[Launch], holds_calls: bool) -> Callable[[], None]:
        def stays_outside(launch: Launch) -> bool:
            return launch.plan.waits and not (holds_calls and launch.plan.call)

        parts: list[Callable[[], None]] = []
        first = 0
        for waits, group in itertools.groupby(launches, stays_outside):
            tasks = [
                Task(
                    functools.partial(plan.launch, given), [i - first for i in after if i >= first]
                )
                for plan, given, after in group
            ]
            parts += [task.work for task in tasks] if waits else [self.runtime.capture(tasks)]
            first += len(tasks)

        def replay() -> None:
            for part in parts:
                part()

        return replay
