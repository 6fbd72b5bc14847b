"""A compiled function: its recordings, and when to trace, replay or run eagerly."""

from __future__ import annotations

import functools
import os
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from minifw.compiler.arguments import Arguments
from minifw.compiler.obstacles import find_obstacle, storages_to_pin
from minifw.compiler.passes.pipeline import Pipeline, checked_names
from minifw.compiler.recorder import record
from minifw.compiler.recording import Recording
from minifw.compiler.sketches import sketch
from minifw.compiler.tracer import Tracer
from minifw.compiler.tracing import Trace
from minifw.core.drawing import Drawing
from minifw.core.frames import user_frame
from minifw.core.state import state
from minifw.core.storage import Storage

CACHED_RECORDINGS = 8
DISCARDS_BEFORE_GIVING_UP = 3
REPLAYS_THAT_PAY_FOR_A_TRACE = 8
UNPAID_TRACES_BEFORE_BACKING_OFF = 8
LONGEST_PAUSE = 256  # calls between traces, while tracing never pays
MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
ADVICE = {
    "it reads a tensor's value": " If that is `return loss.item()`, return the tensor instead.",
    "it moves a tensor": " Make it there with `device=`, or move it before the call.",
    "it computes on both": " Give `device=` to every tensor that the step makes.",
}


class _Cache:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # a recording's memory serves one call at a time
        self.recordings: list[Recording] = []  # the latest used first
        self.pinned: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.traces = self.eager_calls = 0
        self.unpaid_traces = 0.0
        self.discards = 0  # in a row
        self.pause = 0
        self.eager_because: str | None = None
        self.last_cause: str | None = None
        self.warned: set[str] = set()


class CompiledFunction:
    """What `minifw.compile` returns for a function.

    With `tape_state`, the function is the compiler's own. It runs the tape of an earlier trace,
    and can reach no other Python state.
    """

    _unguarded = ("_cache",)

    def __init__(
        self,
        function: Callable[..., Any],
        fullgraph: bool = False,
        without: Collection[str] = (),
        tape_state: Mapping[str, Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._fullgraph, self._tape_state = function, fullgraph, tape_state
        self._without = checked_names(without)
        self._cache = _Cache()
        if os.environ.get("MINIFW_COMPILE") == "0":
            self._cache.eager_because = "MINIFW_COMPILE=0 is set"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy traces afresh: recordings hold the addresses of the original's tensors."""
        return CompiledFunction, (self._function, self._fullgraph, self._without)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache = self._cache
        # Part of an enclosing step; or each op must run by itself, to note its line or its draw.
        if state.tracer is not None or state.detects_anomalies or state.draw is not None:
            return self._function(*args, **kwargs)
        arguments = Arguments(args, kwargs, cache.pinned)
        with cache.lock:
            cache.pause = max(cache.pause - 1, 0)
            if (recording := self._fitting_recording(arguments)) is not None:
                cache.unpaid_traces = max(cache.unpaid_traces - 1 / REPLAYS_THAT_PAY_FOR_A_TRACE, 0)
                cache.discards = 0
                return recording.replay(arguments.tensors)
            if cache.eager_because is None and not cache.pause:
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

    def _trace(self, arguments: Arguments) -> Any:
        cache = self._cache
        self._count_trace()
        is_backward = self._tape_state is not None
        roots = {self._label: self._function} if self._tape_state is None else self._tape_state
        passes = Pipeline(self._without)
        tracer = Tracer(passes, fullgraph=self._fullgraph, owns_history=is_backward)
        trace = Trace(arguments, roots, tracer)
        obstacle: str | None = "it raised"
        try:
            trace.run(self._function)
            obstacle = find_obstacle(trace)
            cache.pinned.update(storages_to_pin(trace))
        finally:
            if obstacle is not None:
                tracer.run_eagerly()
        if obstacle is not None:
            self._discard(obstacle, was_interrupted=trace.tracer.interruption is not None)
            return trace.result
        cache.discards = 0
        del cache.recordings[CACHED_RECORDINGS - 1 :]
        recording = record(trace, functools.partial(CompiledFunction, without=self._without))
        del (
            trace,
            tracer,
        )  # its tensors have no memory, and it holds the gradients from before the call
        cache.recordings.insert(0, recording)
        try:
            return recording.replay(arguments.tensors)
        except MemoryError:
            del cache.recordings[0]  # a smaller batch may need what it holds
            raise

    def _count_trace(self) -> None:
        """Tracing is slower than running eagerly, so back off while it does not pay."""
        cache = self._cache
        cache.traces += 1
        cache.unpaid_traces += 1
        excess = cache.unpaid_traces - UNPAID_TRACES_BEFORE_BACKING_OFF
        if excess > 0:
            self._warn("retracing", f"keeps being traced again, because {cache.last_cause}.")
            if not self._fullgraph:
                cache.pause = round(min(2 ** (excess + 1), LONGEST_PAUSE))
            if cache.pause in (0, LONGEST_PAUSE):
                cache.unpaid_traces -= 1

    def _discard(self, obstacle: str, *, was_interrupted: bool = False) -> None:
        cache = self._cache
        cache.eager_calls += 1
        cache.discards += 1
        cache.last_cause = obstacle
        if cache.discards >= DISCARDS_BEFORE_GIVING_UP:
            if self._fullgraph:
                raise RuntimeError(f"compile(fullgraph=True) cannot replay the step: {obstacle}.")
            cache.eager_because = obstacle
        if was_interrupted:
            advice = "".join(text for start, text in ADVICE.items() if obstacle.startswith(start))
            self._warn(obstacle, f"finished the call eagerly, because {obstacle}.{advice}")
        elif cache.eager_because is not None:
            self._warn(obstacle, f"stays eager, because {obstacle}.")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._cache.warned:
            self._cache.warned.add(topic)
            _, level = user_frame()
            warnings.warn(f"minifw.compile: {self._label} {message}", stacklevel=level)

    @property
    def _label(self) -> str:
        if self._tape_state is not None:
            return "the backward of a compiled function"
        return getattr(self._function, "__name__", type(self._function).__name__)

    @property
    def fusion_stats(self) -> dict[str, int]:
        """How many places each pass rewrote, in the trace that was used last."""
        recordings = self._cache.recordings
        return dict(recordings[0].report.counts) if recordings else {}

    def graph(self, *, fused: bool = True) -> Drawing:
        """A picture of the trace that was used last: its launches, or with `fused=False` its ops
        as they were written, up to the first backward.
        """
        if not self._cache.recordings:
            raise RuntimeError(f"{self._label} has no trace yet. Call it first, or see explain().")
        recording = self._cache.recordings[0]
        assert recording.report.unfused is not None
        return sketch(recording.program.nodes) if fused else recording.report.unfused

    def _repr_svg_(self) -> str | None:
        return self.graph().svg() if self._cache.recordings else None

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


def compile_function(
    function: Callable[..., Any],
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
    without: Collection[str] = (),
) -> Callable[..., Any]:
    """`minifw.compile`, once it has something to compile."""
    if mode not in MODES:
        raise ValueError(f"compile: mode must be one of {MODES}, not {mode!r}.")
    if not isinstance(backend, str):
        raise TypeError("compile: minifw has no graph to give a backend of your own. Write a Pass.")
    if not callable(function):
        raise TypeError(f"compile: expected a function or a Module, not {type(function).__name__}.")
    return function if disable else CompiledFunction(function, fullgraph, without)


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
