"""One framework's GPU time for a case. It lives in a process of its own.

Each direction is a CUDA graph of one call after another, each on tensors of its own. Backward may
spoil what forward saved, so its time is that of both graphs in turn, less that of forward's alone.
"""

import contextlib
import functools
import gc
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from benchmarks.kernel_cases import CASES, Case, Inputs
from benchmarks.models import Tensor, fw

SETS = 4
Replay = Callable[[], Any]


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return () if result is None else result if isinstance(result, tuple) else (result,)


class Call:
    """A function on one set of inputs."""

    def __init__(self, function: Callable[[], Any], inputs: Sequence[Any]) -> None:
        self.function, self.inputs = function, [x for x in inputs if isinstance(x, Tensor)]

    def forward(self) -> None:
        self.outputs = as_tuple(self.function())

    def draw_upstream(self) -> None:
        self.upstream = [fw.randn_like(x.detach()) for x in self.outputs if x.requires_grad]

    def backward(self) -> None:
        leaves = [x for x in self.inputs if x.requires_grad]
        self.grads = fw.autograd.grad(self.outputs, leaves, self.upstream)


class Timer:
    """Its public methods are the requests that `benchmarks.bandwidth` makes."""

    def __init__(self, device: str, miniature: bool) -> None:
        self.device, self.make = device, Inputs(device, miniature)
        self.replays = 1 if miniature else 10

    def warm_up(self, name: str) -> None:
        """Compile the case, and keep none of its memory."""
        self.measure(name, rounds=0)

    def measure(self, name: str, rounds: int) -> dict[str, Any] | None:
        """Each direction's microseconds, or None if the case fails."""
        try:
            return self._measure(CASES[name], rounds)
        except Exception:
            if rounds:
                print(f"{name} failed in {fw.__name__}: {traceback.format_exc()}", file=sys.stderr)
            return None
        finally:
            gc.collect()
            fw.cuda.empty_cache()

    def describe(self) -> list[str]:
        card = fw.cuda.get_device_name() if self.device == "cuda" else "the CPU"
        return [card, f"{fw.__name__} {fw.__version__}"]

    def _measure(self, case: Case, rounds: int) -> dict[str, Any]:
        sets = [case.inputs(self.make) for _ in range(SETS if rounds else 1)]
        with self._graphs(case, sets) as (calls, graphs):
            samples: list[list[float]] = [[] for _ in graphs]
            for _ in range(rounds):
                before = 0.0
                for index, times in enumerate(samples):
                    total = self._microseconds(graphs[: index + 1]) / len(sets)
                    times.append(total - before)
                    before = total
        return {
            "elements": max(x.numel() for x in (*calls[0].inputs, *calls[0].outputs)),
            "microseconds": [statistics.median(times) for times in samples if times],
        }

    def _microseconds(self, graphs: Sequence[Replay]) -> float:
        """The host queues replays far faster than they run, so the wall clock shows the GPU's."""
        for count in 1, self.replays:
            started = time.perf_counter()
            for graph in graphs * count:
                graph()
            self._wait()
        return 1e6 * (time.perf_counter() - started) / self.replays

    def _wait(self) -> None:
        if self.device == "cuda":
            fw.cuda.synchronize()

    def _graphs(self, case: Case, sets: Sequence[Sequence[Any]]) -> Any:
        """A context that gives the calls, and for each direction a replay of them all."""
        raise NotImplementedError


class MinifwTimer(Timer):
    """Overhears the launches that compiled functions capture, and chains them in one graph.

    That leaves out the copies of arguments and results, which only a compiled call's edge has.
    """

    @contextlib.contextmanager
    def _graphs(self, case: Case, sets: Sequence[Sequence[Any]]) -> Iterator[Any]:
        from minifw.core.backend import backend_for

        backend, memory = backend_for(self.device), []
        allocate = backend.allocate

        def allocate_for_good(nbytes: int) -> Any:
            memory.append(allocate(nbytes))  # the launches hold only addresses
            return memory[-1]

        def overheard(work: Callable[[Call], None]) -> Replay:
            with mock.patch.object(backend, "capture", wraps=backend.capture) as capture:
                for call in calls:
                    work(call)
            if capture.call_count != len(calls):
                raise RuntimeError(f"{len(calls)} calls made {capture.call_count} graphs")
            launches = [launch for heard in capture.call_args_list for launch in heard.args[0]]
            return backend.capture(
                [x._replace(after=[i - 1] if i else []) for i, x in enumerate(launches)]
            )

        def compiled(inputs: Sequence[Any]) -> Call:
            function = case.fused or case.plain
            if len(case.bytes) == 1:
                return Call(fw.compile(lambda: function(*inputs), fullgraph=True), inputs)
            # As arguments: like a step's own values, nobody can change them before backward.
            return Call(functools.partial(fw.compile(function, fullgraph=True), *inputs), inputs)

        calls = list(map(compiled, sets))
        with mock.patch.object(backend, "allocate", allocate_for_good):
            graphs = [overheard(Call.forward)]
            if len(case.bytes) > 1:
                for call in calls:
                    call.draw_upstream()
                graphs.append(overheard(Call.backward))
        yield calls, graphs


class TorchTimer(Timer):
    """On the CPU, which has no graphs, it makes the calls themselves."""

    def __init__(self, device: str, miniature: bool) -> None:
        super().__init__(device, miniature)
        self._compile = functools.cache(lambda plain: fw.compile(plain, dynamic=False))

    @contextlib.contextmanager
    def _graphs(self, case: Case, sets: Sequence[Sequence[Any]]) -> Iterator[Any]:
        function = self._compile(case.plain)
        calls = [Call(functools.partial(function, *inputs), inputs) for inputs in sets]
        directions = [Call.forward, Call.backward][: len(case.bytes)]

        def run_all(work: Callable[[Call], None]) -> None:
            for call in calls:
                work(call)

        graphs = [functools.partial(run_all, work) for work in directions]
        # Backward runs on its forward's stream, so the warm-up and both captures share one.
        on_gpu = self.device == "cuda"
        stream = fw.cuda.Stream() if on_gpu else None
        self._wait()
        with fw.cuda.stream(stream) if on_gpu else contextlib.nullcontext():
            for work in Call.forward, Call.draw_upstream, *directions[1:]:
                run_all(work)
        self._wait()
        if on_gpu:
            pool = fw.cuda.graph_pool_handle()
            graphs = [self._captured(work, pool, stream) for work in graphs]
        yield calls, graphs

    @staticmethod
    def _captured(work: Replay, pool: Any, stream: Any) -> Replay:
        graph = fw.cuda.CUDAGraph()
        with fw.cuda.graph(graph, pool=pool, stream=stream):
            work()
        return graph.replay
