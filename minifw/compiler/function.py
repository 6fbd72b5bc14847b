"""A compiled function: its recordings, and when to trace, replay or run eagerly."""

from __future__ import annotations

import functools
import os
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from minifw.compiler.arguments import Arguments
from minifw.compiler.recording import Recording
from minifw.compiler.tracing import Trace
from minifw.core.state import state
from minifw.core.storage import Storage

CACHED_RECORDINGS = 8
DISCARDS_BEFORE_GIVING_UP = 3
MISSES_BEFORE_BACKING_OFF = 8
LONGEST_PAUSE = 256  # eager calls between traces, while no recording ever fits


class _Cache:
    def __init__(self) -> None:
        self.recordings: list[Recording] = []  # the latest used first
        self.pinned: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.traces = self.eager_calls = 0
        self.misses = self.discards = 0  # in a row
        self.pause = 0
        self.eager_because: str | None = None
        self.last_cause: str | None = None
        self.warned: set[str] = set()


class CompiledFunction:
    """What `minifw.compile` returns for a function."""

    _unguarded = ("_cache",)

    def __init__(
        self, function: Callable[..., Any], *, fullgraph: bool = False, closed: bool = False
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._fullgraph, self._closed = function, fullgraph, closed
        self._cache = _Cache()
        if os.environ.get("MINIFW_COMPILE") == "0":
            self._cache.eager_because = "MINIFW_COMPILE=0 is set"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache = self._cache
        if state.tracer is not None:  # part of an enclosing step
            return self._function(*args, **kwargs)
        arguments = Arguments(args, kwargs, cache.pinned)
        recording = self._fitting_recording(arguments)
        if recording is not None and not recording.would_alias(arguments.tensors):
            cache.misses = cache.pause = 0
            return recording.replay(arguments.tensors)
        if recording is None and cache.eager_because is None and self._may_trace():
            return self._trace(arguments)
        cache.eager_calls += 1
        return self._function(*args, **kwargs)

    def _fitting_recording(self, arguments: Arguments) -> Recording | None:
        recordings, cause = self._cache.recordings, None
        for index, recording in enumerate(recordings):
            if recording.key == arguments.key:
                objection = recording.objection(arguments.tensors)
                if objection is None:
                    recordings.insert(0, recordings.pop(index))
                    return recording
                cause = cause or objection
        if recordings:
            self._cache.last_cause = cause or arguments.difference(recordings[0].key)
        return None

    def _may_trace(self) -> bool:
        """Tracing is slower than running eagerly, so back off while it never pays."""
        cache = self._cache
        if cache.pause:
            cache.pause -= 1
            return False
        cache.misses += 1
        if cache.misses > MISSES_BEFORE_BACKING_OFF:
            self._warn("retracing", f"keeps being traced again, because {cache.last_cause}.")
            cache.pause = min(2 ** (cache.misses - MISSES_BEFORE_BACKING_OFF), LONGEST_PAUSE)
        return True

    def _trace(self, arguments: Arguments) -> Any:
        cache = self._cache
        cache.traces += 1
        trace = Trace(
            self._function, arguments, cache.pinned, fullgraph=self._fullgraph, closed=self._closed
        )
        if trace.obstacle is not None:
            self._discard(trace.obstacle, was_interrupted=trace.tracer.interruption is not None)
            return trace.result
        cache.discards = 0
        del cache.recordings[CACHED_RECORDINGS - 1 :]
        recording = trace.record(functools.partial(CompiledFunction, closed=True))
        del trace  # its tensors have no memory, and it holds the gradients from before the call
        cache.recordings.insert(0, recording)
        return recording.replay(arguments.tensors)

    def _discard(self, obstacle: str, *, was_interrupted: bool) -> None:
        cache = self._cache
        cache.eager_calls += 1
        cache.discards += 1
        cache.last_cause = obstacle
        if cache.discards == DISCARDS_BEFORE_GIVING_UP:
            if self._fullgraph:
                raise RuntimeError(f"compile(fullgraph=True) cannot replay the step: {obstacle}.")
            cache.eager_because = obstacle
        if was_interrupted:
            advice = " If that is `return loss.item()`, return the tensor instead." * (
                "value" in obstacle
            )
            self._warn("eager", f"finished the call eagerly, because {obstacle}.{advice}")
        elif cache.eager_because is not None:
            self._warn("eager", f"stays eager, because {obstacle}.")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._cache.warned:
            self._cache.warned.add(topic)
            warnings.warn(f"minifw.compile: {self._label} {message}", stacklevel=5)

    @property
    def _label(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    @property
    def fusion_stats(self) -> dict[str, int]:
        """How many places each pass rewrote, in the trace that was used last."""
        recordings = self._cache.recordings
        return dict(recordings[0].report.counts) if recordings else {}

    def explain(self) -> str:
        """A report on the trace that was used last: passes, near misses, launches and memory."""
        cache = self._cache
        lines = [f"{self._label}: {cache.traces} traces, {cache.eager_calls} eager calls"]
        if cache.eager_because is not None:
            lines.append(f"It runs eagerly, because {cache.eager_because}.")
        elif cache.last_cause is not None:
            lines.append(f"It was last traced again, or not replayed, because {cache.last_cause}.")
        if cache.recordings:
            lines += _described(cache.recordings[0])
        return "\n".join(lines)


def _described(recording: Recording) -> list[str]:
    report, program = recording.report, recording.program
    return [
        f"Replays: {recording.replays} on {program.backend.device}, {len(recording.guards)} guards",
        "Passes:",
        *(f"  {name:<24}{count:>5}" for name, count in report.counts.items()),
        f"Near misses: {len(set(report.near_misses))}",
        *(f"  {miss}" for miss in dict.fromkeys(report.near_misses)),
        f"Launches: {program.kernels.total()}",
        *(f"  {name:<24}{count:>5}" for name, count in program.kernels.most_common()),
        f"Memory: {program.arena_bytes / 2**20:.1f} MiB of arena, and "
        f"{program.buffer_bytes / 2**20:.1f} MiB of arguments, results and gradients",
    ]
