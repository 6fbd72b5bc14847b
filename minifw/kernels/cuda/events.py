"""The driver's events and streams."""

from __future__ import annotations

import weakref
from typing import Any

from cuda.bindings import driver

SUCCESS = driver.CUresult.CUDA_SUCCESS


def checked(results: Any) -> Any:
    if results[0] != SUCCESS:
        raise RuntimeError(f"CUDA error: {results[0].name}")
    return results[1] if len(results) > 1 else None


class Marker:
    """An event: the point that a stream's queue had reached when this was made."""

    def __init__(self, stream: int, *, timed: bool = False) -> None:
        flags = 0 if timed else driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._event = checked(driver.cuEventCreate(flags))
        weakref.finalize(self, driver.cuEventDestroy, self._event).atexit = False
        checked(driver.cuEventRecord(self._event, stream))

    def precede(self, stream: int) -> None:
        """Have the stream's later work wait for this point."""
        checked(driver.cuStreamWaitEvent(stream, self._event, 0))

    def is_reached(self) -> bool:
        results = driver.cuEventQuery(self._event)
        if results[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            return False
        checked(results)
        return True

    def wait(self) -> None:
        checked(driver.cuEventSynchronize(self._event))

    def milliseconds_until(self, end: Marker) -> float:
        self.wait()
        end.wait()
        return float(checked(driver.cuEventElapsedTime(self._event, end._event)))


class OwnedStream:
    """A stream that does not wait for the default one. It is destroyed with this object."""

    def __init__(self, priority: int = 0) -> None:
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = int(checked(driver.cuStreamCreateWithPriority(flags, priority)))
        weakref.finalize(self, driver.cuStreamDestroy, self.handle).atexit = False
