"""Per-thread modes, and the hook by which the compiler watches a step."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

if TYPE_CHECKING:
    from minifw._tensor import Tensor
    from minifw.core.backend import Backend
    from minifw.core.device import DeviceLike
    from minifw.core.dtypes import Array, dtype
    from minifw.core.generator import Generator
    from minifw.core.op import Op
    from minifw.core.storage import Storage
    from minifw.core.tape import Edge, Leaf, Record

Function = TypeVar("Function", bound=Callable[..., Any])


class Tracer(Protocol):
    """Told of everything that a replay would have to repeat."""

    def new_storage(self, backend: Backend, nbytes: int) -> Storage:
        """A storage with no memory yet."""

    def record(
        self,
        op: Op,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        settings: Mapping[str, Any],
        record: Record | None,
    ) -> None:
        """Note an op instead of launching it. `record` is what it put on the tape."""

    def feed(self, backend: Backend, read: Callable[[], Array]) -> Tensor:
        """A tensor filled from `read()` before each replay."""

    def repeat(self, action: Callable[[], None], entries: Collection[tuple[Any, str]]) -> None:
        """Run `action`, which may set these (dict, key) entries, now and in each later call."""

    def draw(self, backend: Backend, generator: Generator) -> tuple[Tensor, int]:
        """A random key that each replay renews, and a call number relative to it."""

    def token(self, backend: Backend) -> Tensor:
        """See `host.token`. It is the same throughout the trace."""

    def touch_grad(self, leaf: Leaf, *, reads: bool) -> None:
        """A `.grad` is about to be read or assigned."""

    def pin(self, storage: Storage, unless_aligned_to: int = 0) -> None:
        """The step depends on where in `storage` a tensor sits, or on its alignment in bytes."""

    def before_backward(self, records: Collection[Record], watched: Collection[Record]) -> None:
        """`records` are about to run. The gradients that enter `watched` must stay whole."""

    def before_grad(self, roots: Sequence[Edge], targets: Collection[Edge]) -> None:
        """The user asks for the gradients of `targets`."""

    def interrupt(self, reason: str) -> None:
        """Run what was recorded and stop tracing."""


class Observer(Protocol):
    """The profiler's view: it is told of every launch, in every thread."""

    def span(
        self, kind: str, name: str, backend: Backend | None = None, inputs: Sequence[Any] = (), /
    ) -> AbstractContextManager[None]:
        """A context around a "range", an "op" or a "kernel"."""


class _State(threading.local):
    grad_enabled = True
    autocast: Mapping[str, dtype] = {}  # device type -> half type; replaced, never changed
    tracer: Tracer | None = None
    trace_dropped_at = -1  # the tape's sequence number when a trace last turned eager
    default_devices: tuple[DeviceLike, ...] = ("cpu",)  # the thread's own, then its `with` blocks'
    detects_anomalies = False
    draw: Callable[[Generator, Backend], tuple[Tensor, int]] | None = None  # see `checkpoint`
    advance: Callable[[Generator, int], tuple[int, int]] | None = None  # likewise


state = _State()


@dataclass(slots=True)
class StridedSwitches:
    """How the logical ops treat views, in every thread. Neither switch changes a value."""

    use_stride_compute_kernel: bool = True  # False copies inputs to contiguous ones first
    force_stride_compute_contig_out: bool = False  # True makes every result row-major

    def _values(self) -> tuple[bool, bool]:
        return self.use_stride_compute_kernel, self.force_stride_compute_contig_out


strided = StridedSwitches()


class Numerics(NamedTuple):
    """What kernels may trade for speed, in every thread. Plans depend on it."""

    product_precision: str = "highest"  # of float32 products; the others allow TF32
    tf32_convolutions: bool = False
    deterministic: bool = False


@dataclass(slots=True)
class _Process:
    numerics: Numerics
    gpu_index: int = 0  # of the card that plain "cuda" means
    observer: Observer | None = None
    group: Any = None  # see `minifw.distributed`
    unshared_memory: bool = False  # no pool and no arena, which would hide overruns from a checker
    core_sharers: int = 1  # the processes of this job that may run on this one's cores


process = _Process(Numerics())


class Mode:
    """Sets fields of `state` within a `with` block or a decorated function."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields
        self._previous: dict[int, list[dict[str, Any]]] = {}  # by thread: one may serve several

    def _values(self) -> dict[str, Any]:
        return self._fields

    def __enter__(self) -> None:
        values = self._values()
        previous = {name: getattr(state, name) for name in values}
        self._previous.setdefault(threading.get_ident(), []).append(previous)
        vars(state).update(values)

    def __exit__(self, *exception: object) -> None:
        # A generator may leave the block in another thread than the one that entered it.
        if entered := self._previous.get(threading.get_ident()):
            vars(state).update(entered.pop())
            if not entered:  # or a compiled step would have changed this object
                del self._previous[threading.get_ident()]

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def within_mode(*args: Any, **kwargs: Any) -> Any:
            with Mode(**self._values()):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def steps_within_mode(*args: Any, **kwargs: Any) -> Any:
            # A generator's body runs at each `send`, and the caller's code between them.
            generator = function(*args, **kwargs)
            resume = functools.partial(generator.send, None)
            while True:
                try:
                    with Mode(**self._values()):
                        value = resume()
                except StopIteration as stop:
                    return stop.value
                try:
                    resume = functools.partial(generator.send, (yield value))
                except BaseException as error:  # `close` too arrives as one
                    resume = functools.partial(generator.throw, error)

        is_generator = inspect.isgeneratorfunction(function)
        return cast(Function, steps_within_mode if is_generator else within_mode)


def untraced() -> Mode:
    """Run one-time set-up for real, even while a step is being traced."""
    return Mode(tracer=None)


def interrupt_trace(reason: str) -> None:
    """Call before doing anything that a replay could not repeat."""
    if state.tracer is not None:
        state.tracer.interrupt(reason)
