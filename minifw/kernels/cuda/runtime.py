"""The few calls that minifw makes to a real GPU: CuPy's memory pool, and the driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from minifw.core.backend import OutOfMemoryError
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.backend import Launcher, Runtime, Task
from minifw.kernels.cuda.events import SUCCESS, Marker, OwnedStream, checked
from minifw.kernels.cuda.nvrtc import compile_cubin
from minifw.kernels.cuda.probe import Gpu

ARGUMENT_BYTES = 4096  # the most that every supported card takes


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.runtime: Runtime | None = None  # whose device is current
        self.stream = 0  # the default one, except in a user's block or a capture
        self.streams: dict[Runtime | None, int] = {}  # those of its other devices
        self.is_capturing = False
        self.arguments = ctypes.create_string_buffer(ARGUMENT_BYTES)
        self.argument_list = ctypes.c_void_p(ctypes.addressof(self.arguments))
        self.argument_list_address = ctypes.addressof(self.argument_list)


_thread = _PerThread()


def _launch_early(function: Any, shape: Sequence[int], stream: int, arguments: int) -> None:
    """Let a captured kernel start before those that it follows have ended: see `take_turn`."""
    early, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = shape[3:]
    config.hStream, config.attrs, config.numAttrs = stream, [early], 1
    checked(driver.cuLaunchKernelEx(config, function, arguments, 0))


class _Branches:
    """A capture over several streams, whose events become the edges of the graph."""

    def __init__(self) -> None:
        self._origin = self._new_stream()
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuStreamBeginCapture(self._origin, mode))
        self._start = self._mark(self._origin)
        self._done: list[Any] = []  # an event per task
        self._tips: dict[int, Any] = {}  # each stream, by the last task on it

    @staticmethod
    def _new_stream() -> Any:
        return checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @staticmethod
    def _mark(stream: Any) -> Any:
        event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        checked(driver.cuEventRecord(event, stream))
        return event

    @contextlib.contextmanager
    def after(self, earlier: Sequence[int]) -> Iterator[int]:
        """A stream for the next task, which waits for the `earlier` ones and for nothing else."""
        tip = next((task for task in earlier if task in self._tips), None)
        stream = self._new_stream() if tip is None else self._tips.pop(tip)
        self._tips[len(self._done)] = stream
        for event in [self._done[task] for task in earlier] or [self._start]:
            checked(driver.cuStreamWaitEvent(stream, event, 0))
        yield int(stream)
        self._done.append(self._mark(stream))

    def end(self) -> Any:
        """The driver's status and the graph. Raising here could hide a task's own error."""
        for task in self._tips.keys() - {len(self._done)}:
            driver.cuStreamWaitEvent(self._origin, self._done[task], 0)
        ending = driver.cuStreamEndCapture(self._origin)
        for stream in (self._origin, *self._tips.values()):
            driver.cuStreamDestroy(stream)
        for event in (self._start, *self._done):
            driver.cuEventDestroy(event)
        return ending


class DriverRuntime(Runtime):
    has_libraries = True

    def __init__(self, index: int, gpu: Gpu) -> None:
        self.name, self.capability, self.capacity = gpu
        self._device = cupy.cuda.Device(index)
        self._pool = cupy.cuda.MemoryPool()
        self._compilers = ThreadPoolExecutor(thread_name_prefix="minifw-nvrtc")
        self._unloaded: list[Callable[[], Any]] = []
        self._pinned_pool = cupy.cuda.PinnedMemoryPool()
        self._being_read: deque[tuple[Marker, Array]] = deque()  # pinned sources of uploads
        self._being_read_lock = threading.Lock()
        self.peak_bytes = self.peak_reserved_bytes = 0
        self.multiprocessors = self._device.attributes["MultiProcessorCount"]

    @property
    def card(self) -> object:
        return platform.node(), self._device.pci_bus_id

    @property
    def stream(self) -> int:
        """Where this thread's work goes. Asking also makes this runtime's device current."""
        if _thread.runtime is not self:
            self._device.use()
            cupy.cuda.runtime.free(0)  # binds the device's context to this thread
            _thread.streams[_thread.runtime] = _thread.stream
            _thread.runtime, _thread.stream = self, _thread.streams.get(self, 0)
        return _thread.stream

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        if _thread.runtime is not self:
            _ = self.stream
        if process.unshared_memory:
            memory = cupy.cuda.Memory(nbytes or 1)
            return memory, memory.ptr
        try:
            memory = self._pool.malloc(nbytes or 1)
        except cupy.cuda.memory.OutOfMemoryError:
            raise OutOfMemoryError(
                f"CUDA out of memory: asked for {nbytes / 2**20:,.0f} MiB while minifw holds "
                f"{self.used_bytes() / 2**20:,.0f} MiB of the card's "
                f"{self.capacity / 2**20:,.0f}. Try a smaller batch."
            ) from None
        if (used := self._pool.used_bytes()) > self.peak_bytes:
            self.peak_bytes = used
        return memory, memory.ptr

    def used_bytes(self) -> int:
        _ = self.stream  # the pool answers for the current device
        return int(self._pool.used_bytes())

    def reserved_bytes(self) -> int:
        _ = self.stream
        return int(self._pool.total_bytes())

    def free_bytes(self) -> int:
        return int(self._device.mem_info[0])

    def release_unused(self) -> None:
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes())
        self._pool.free_all_blocks()

    def allocate_pinned(self, nbytes: int) -> Array:
        _ = self.stream
        return np.frombuffer(self._pinned_pool.malloc(nbytes or 1), np.uint8, nbytes or 1)

    def settle_upload(self, array: Array, *, non_blocking: bool) -> None:
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        if driver.cuPointerGetAttribute(attribute, array.ctypes.data)[0] != SUCCESS:
            return  # the driver knows no pageable memory
        if not non_blocking:
            self.mark().wait()
            return
        with self._being_read_lock:
            while self._being_read and self._being_read[0][0].is_reached():
                self._being_read.popleft()
            self._being_read.append((self.mark(), array))

    def upload(self, pointer: int, array: Array) -> None:
        # From pageable memory, the driver has staged the bytes by the time it returns.
        checked(driver.cuMemcpyHtoDAsync(pointer, array.ctypes.data, array.nbytes, self.stream))

    def download(self, pointer: int, array: Array) -> None:
        checked(driver.cuMemcpyDtoHAsync(array.ctypes.data, pointer, array.nbytes, self.stream))
        checked(driver.cuStreamSynchronize(self.stream))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        checked(driver.cuMemcpyDtoDAsync(target, source, nbytes, self.stream))

    def zero(self, pointer: int, nbytes: int) -> None:
        checked(driver.cuMemsetD8Async(pointer, 0, nbytes, self.stream))

    def load(self, name: str, source: str, shared_bytes: int) -> Launcher:
        """Compilation starts now, beside that of other kernels. The first launch waits for it."""
        cubin: Future[bytes] = self._compilers.submit(compile_cubin, source, self.capability)
        function = None

        def loaded() -> Any:
            nonlocal function
            if function is None:
                _ = self.stream
                module = checked(driver.cuModuleLoadData(cubin.result()))
                function = checked(driver.cuModuleGetFunction(module, name.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
            return function

        def launch(grid: tuple[int, int], threads: int, arguments: bytes) -> None:
            stream = _thread.stream if _thread.runtime is self else self.stream
            ready = loaded() if function is None else function
            _thread.arguments.raw = arguments
            addresses, (x, y) = _thread.argument_list_address, grid
            if stream and _thread.is_capturing and self.capability >= (9, 0):
                _launch_early(ready, (x, y, 1, threads, 1, 1, shared_bytes), stream, addresses)
                return
            ending = driver.cuLaunchKernel(
                ready, x, y, 1, threads, 1, 1, shared_bytes, stream, addresses, 0
            )
            if ending[0] != SUCCESS:
                checked(ending)

        self._unloaded.append(loaded)
        return launch

    def tensor_map(self, x: Layout, rows: int, pointer: int) -> list[int]:
        box = 64, rows, *[1] * (x.ndim - 2)
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                x.ndim,
                pointer,
                [driver.cuuint64_t(size) for size in reversed(x.shape)],
                [driver.cuuint64_t(2 * stride) for stride in reversed(x.strides[:-1])],
                [driver.cuuint32_t(size) for size in box],
                [driver.cuuint32_t(1)] * x.ndim,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        return list((ctypes.c_int64 * 16).from_address(encoded.getPtr()))

    def capture(self, tasks: Sequence[Task]) -> Callable[[], None]:
        while self._unloaded:
            self._unloaded.pop()()
        ordinary = self.stream
        branches = _Branches()
        try:
            _thread.is_capturing = True
            for task in tasks:
                with branches.after(task.after) as _thread.stream:
                    task.work()
        finally:
            _thread.stream, _thread.is_capturing = ordinary, False
            ending = branches.end()
        graph = checked(ending)
        executable = checked(driver.cuGraphInstantiate(graph, 0))
        driver.cuGraphDestroy(graph)

        def replay() -> None:
            checked(driver.cuGraphLaunch(executable, self.stream))

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable).atexit = False
        return replay

    def milliseconds(self, work: Callable[[], None]) -> float:
        """The GPU's time for `work`."""
        start = self.mark(timed=True)
        work()
        return start.milliseconds_until(self.mark(timed=True))

    def mark(self, stream: int | None = None, *, timed: bool = False) -> Marker:
        own = self.stream
        return Marker(own if stream is None else stream, timed=timed)

    def order_before(self, stream: int) -> None:
        if stream != self.stream:
            self.mark().precede(stream)

    @functools.cached_property
    def _side_stream(self) -> OwnedStream:
        return self.new_stream(priority=-1)  # urgent: other cards may be waiting for its work

    @property
    def is_capturing(self) -> bool:
        return _thread.is_capturing

    def fork(self) -> int:
        if _thread.is_capturing:  # each task is a branch already
            return self.stream
        self.order_before(self._side_stream.handle)
        return self._side_stream.handle

    def rejoin(self) -> None:
        if not _thread.is_capturing:
            self.mark(self._side_stream.handle).precede(self.stream)

    def new_stream(self, priority: int) -> OwnedStream:
        _ = self.stream
        return OwnedStream(priority)

    def switch_stream(self, stream: int) -> int:
        """Go on in another stream, after all that was launched so far. Return the old one."""
        self.order_before(stream)
        old, _thread.stream = self.stream, stream
        return old

    def is_idle(self, stream: int) -> bool:
        _ = self.stream
        return bool(driver.cuStreamQuery(stream)[0] == SUCCESS)
