"""Spans of work, timed on the host and on their device."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from minifw.core.backend import Backend, Mark
from minifw.core.layout import Layout


@dataclass(eq=False)
class Event:
    """One range, op or kernel. Times are in microseconds from the start of the recording."""

    kind: str
    name: str
    input_shapes: list[list[int]]
    thread: int
    start: float
    cpu_time_total: float = 0
    device: str | None = None  # unless it ran on the host
    device_start: float = 0
    own_device_time: float = 0
    children: list[Event] = field(default_factory=list, repr=False)

    @property
    def self_cpu_time_total(self) -> float:
        return self.cpu_time_total - sum(child.cpu_time_total for child in self.children)

    @property
    def self_device_time_total(self) -> float:
        return 0 if self.children else self.own_device_time

    @property
    def device_time_total(self) -> float:
        return self.self_device_time_total + sum(x.device_time_total for x in self.children)


class Recorder:
    """A `core.state.Observer` that keeps what it is told."""

    def __init__(self, *, times_devices: bool, keeps_shapes: bool) -> None:
        self._times_devices, self._keeps_shapes = times_devices, keeps_shapes
        self._events: list[Event] = []
        self._open: dict[int, list[Event]] = {}  # by thread, the outermost first
        self._marks: list[tuple[Event, Backend, Mark, Mark]] = []
        self._origins: dict[Backend, tuple[float, Mark]] = {}  # one moment on both clocks
        self._started = time.perf_counter()

    def _now(self) -> float:
        return 1e6 * (time.perf_counter() - self._started)

    def _first_mark(self, backend: Backend) -> Mark:
        if backend not in self._origins:
            origin = backend.mark()
            origin.milliseconds_until(origin)  # waits for the device
            self._origins[backend] = self._now(), origin
        return backend.mark()

    @contextlib.contextmanager
    def span(
        self, kind: str, name: str, backend: Backend | None = None, inputs: Sequence[Any] = ()
    ) -> Iterator[None]:
        thread = threading.get_native_id()
        enclosing = self._open.setdefault(thread, [])
        shapes = [list(x.shape) for x in inputs if self._keeps_shapes and isinstance(x, Layout)]
        if backend is not None and (backend.device.type == "cpu" or not self._times_devices):
            backend = None
        event = Event(kind, name, shapes, thread, self._now())
        self._events.append(event)
        if enclosing:
            enclosing[-1].children.append(event)
        enclosing.append(event)
        begun = backend and self._first_mark(backend)
        try:
            yield
        finally:
            if backend and begun and not event.children:
                self._marks.append((event, backend, begun, backend.mark()))
            enclosing.pop()
            event.cpu_time_total = self._now() - event.start

    def events(self) -> list[Event]:
        """All so far. It waits for their devices."""
        while self._marks:
            event, backend, begun, ended = self._marks.pop()
            moment, origin = self._origins[backend]
            event.device = str(backend.device)
            event.device_start = moment + 1e3 * origin.milliseconds_until(begun)
            event.own_device_time = 1e3 * begun.milliseconds_until(ended)
        return self._events


def chrome_trace(events: Sequence[Event]) -> dict[str, Any]:
    """The Trace Event format: a track per thread, and one per device."""
    entries: list[dict[str, Any]] = []
    tracks: dict[str, int] = {}

    def add(event: Event, process: str, thread: int, start: float, duration: float) -> None:
        if process not in tracks:
            tracks[process] = len(tracks) + 1
            naming = {"name": "process_name", "ph": "M", "args": {"name": process}}
            entries.append({**naming, "pid": tracks[process]})
        place = {"pid": tracks[process], "tid": thread, "ts": start, "dur": duration}
        details = {"Input Dims": event.input_shapes} if event.input_shapes else {}
        entries.append({"name": event.name, "cat": event.kind, "ph": "X", **place, "args": details})

    for event in events:
        add(event, "host", event.thread, event.start, event.cpu_time_total)
        if event.device is not None:
            add(event, event.device, 0, event.device_start, event.own_device_time)
    return {"traceEvents": entries, "displayTimeUnit": "ms"}
