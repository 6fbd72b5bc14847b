"""When to record, and what becomes of a recording."""

from __future__ import annotations

import contextlib
import enum
import gzip
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from minifw.core.state import Observer, process, state
from minifw.cuda import nvtx
from minifw.profiler._events import Event, Recorder, chrome_trace
from minifw.profiler._table import Averages, averages


class ProfilerActivity(enum.Enum):
    CPU = enum.auto()
    CUDA = enum.auto()


class ProfilerAction(enum.Enum):
    NONE = enum.auto()
    WARMUP = enum.auto()
    RECORD = enum.auto()
    RECORD_AND_SAVE = enum.auto()


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps, `repeat` cycles (0 for endless) that each end in `active` steps."""
    if min(wait, warmup, active - 1, repeat, skip_first) < 0:
        raise ValueError("schedule: active must be at least 1, and no count may be negative.")

    def action(step: int) -> ProfilerAction:
        cycle, position = divmod(step - skip_first, wait + warmup + active)
        if cycle < 0 or 0 < repeat <= cycle or position < wait:
            return ProfilerAction.NONE
        if position < wait + warmup:
            return ProfilerAction.WARMUP
        is_last = position == wait + warmup + active - 1
        return ProfilerAction.RECORD_AND_SAVE if is_last else ProfilerAction.RECORD

    return action


def _observe(observer: Observer) -> None:
    if process.observer is not None:
        raise RuntimeError("a profile or emit_nvtx is active already. End that one first.")
    process.observer = observer


class profile:
    """Records every op and kernel within a `with` block, in all threads.

    With a `schedule`, call `step()` after each step; `on_trace_ready(profile)` is called at the end
    of each cycle. While it records, a compiled step launches its kernels one at a time.
    `profile_memory`, `with_stack`, `with_flops` and `with_modules` add nothing.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
    ) -> None:
        self._times_devices = activities is None or ProfilerActivity.CUDA in activities
        self._schedule = schedule or (lambda step: ProfilerAction.RECORD)
        self._on_trace_ready, self._keeps_shapes = on_trace_ready, record_shapes
        self._recorder: Recorder | None = None
        self.step_num = 0

    @property
    def _is_recording(self) -> bool:
        return self._recorder is not None and process.observer is self._recorder

    def start(self) -> None:
        wanted = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE
        if self._schedule(self.step_num) in wanted and not self._is_recording:
            recorder = Recorder(times_devices=self._times_devices, keeps_shapes=self._keeps_shapes)
            _observe(recorder)
            self._recorder = recorder

    def step(self) -> None:
        if self._schedule(self.step_num) is not ProfilerAction.RECORD:
            self.stop()
        self.step_num += 1
        self.start()

    def stop(self) -> None:
        if self._is_recording:
            process.observer = None
            if self._on_trace_ready is not None:
                self._on_trace_ready(self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def events(self) -> list[Event]:
        """The latest recording's ranges, ops and kernels, in the order that they began."""
        return [] if self._recorder is None else self._recorder.events()

    def key_averages(self, group_by_input_shape: bool = False) -> Averages:
        """The events summed by name. Its `table()` shows them."""
        return averages(self.events(), group_by_input_shape)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that Perfetto and chrome://tracing open, compressed if `path` ends in .gz."""
        text = json.dumps(chrome_trace(self.events())).encode()
        Path(path).write_bytes(gzip.compress(text) if Path(path).suffix == ".gz" else text)


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[profile], None]:
    """An `on_trace_ready` that writes each cycle's Chrome trace into a folder."""

    def export(finished: profile) -> None:
        Path(dir_name).mkdir(parents=True, exist_ok=True)
        name = f"{worker_name or os.getpid()}.{time.time_ns()}.pt.trace.json{'.gz' * use_gzip}"
        finished.export_chrome_trace(Path(dir_name, name))

    return export


@contextlib.contextmanager
def record_function(name: str) -> Iterator[None]:
    """Name a `with` block or a decorated function in the profile, or in NVTX.

    Inside a compiled step it does nothing, since a replay runs no Python.
    """
    observer = None if state.tracer else process.observer
    with observer.span("range", name) if observer else contextlib.nullcontext():
        yield


class _Nvtx:
    def span(self, kind: str, name: str, *facts: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if kind == "kernel" else nvtx.range(name)


@contextlib.contextmanager
def emit_nvtx(enabled: bool = True) -> Iterator[None]:
    """Within a `with` block, put an NVTX range around every op, for Nsight Systems."""
    if enabled:
        _observe(_Nvtx())
    try:
        yield
    finally:
        if enabled:
            process.observer = None
