"""Streams and events.

minifw's own work keeps one order: on entering or leaving a stream's block, the new stream waits for
the old. So no tensor is freed or read too early, and streams serve to order work with other
libraries, and to time it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from minifw.core.device import DeviceLike
from minifw.core.state import interrupt_trace
from minifw.cuda._runtime import gpu_backend, runtime_of


class Stream:
    """A queue of work on a GPU. In a `with` block, minifw launches there."""

    def __init__(self, device: DeviceLike | None = None, priority: int = 0) -> None:
        self._owned = runtime_of(device).new_stream(priority)
        self._adopt(self._owned.handle, device)

    def _adopt(self, handle: int, device: DeviceLike | None) -> None:
        self.cuda_stream, self.device = handle, gpu_backend(device).device
        self._outer: list[int] = []

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        """Whether all of its work is done."""
        interrupt_trace("it asks after a stream")
        return bool(runtime_of(self.device).is_idle(self.cuda_stream))

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def __enter__(self) -> Stream:
        interrupt_trace("it changes the stream")
        self._outer.append(runtime_of(self.device).switch_stream(self.cuda_stream))
        return self

    def __exit__(self, *exception: object) -> None:
        runtime_of(self.device).switch_stream(self._outer.pop())

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.cuda_stream)

    def __repr__(self) -> str:
        return f"<minifw.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class ExternalStream(Stream):
    """Another library's stream, by its handle. That library must keep it alive."""

    def __init__(self, stream_ptr: int, device: DeviceLike | None = None) -> None:
        self._adopt(stream_ptr, device)


class Event:
    """A point in a stream's work, to wait for or to measure from."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._timed = enable_timing
        self._marker: Any = None

    def record(self, stream: Stream | None = None) -> None:
        interrupt_trace("it records an event")
        stream = stream or current_stream()
        self._marker = runtime_of(stream.device).mark(stream.cuda_stream, timed=self._timed)

    def wait(self, stream: Stream | None = None) -> None:
        """Have the stream's later work wait for this event."""
        interrupt_trace("it waits for an event")
        if self._marker is not None:
            self._marker.precede((stream or current_stream()).cuda_stream)

    def query(self) -> bool:
        interrupt_trace("it asks after an event")
        return self._marker is None or bool(self._marker.is_reached())

    def synchronize(self) -> None:
        interrupt_trace("it waits for an event")
        if self._marker is not None:
            self._marker.wait()

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds from this event to `end_event`. It waits for both."""
        if not all(event._timed and event._marker for event in (self, end_event)):
            raise ValueError("elapsed_time: both events need enable_timing=True, and a record().")
        return float(self._marker.milliseconds_until(end_event._marker))


def current_stream(device: DeviceLike | None = None) -> Stream:
    """The stream that this thread launches on."""
    return ExternalStream(runtime_of(device).stream, device)


def default_stream(device: DeviceLike | None = None) -> Stream:
    return ExternalStream(0, device)


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Launch on `stream` within a `with` block. None changes nothing."""
    with stream or contextlib.nullcontext():
        yield
