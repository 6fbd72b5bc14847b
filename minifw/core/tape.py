"""The tape: records of differentiable ops, each held by its outputs and by later records."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from minifw.core.frames import user_stack
from minifw.core.layout import Layout
from minifw.core.state import state
from minifw.core.tensor_base import TensorBase, wrap

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Edge: TypeAlias = "tuple[Record, int]"  # a record, and which of its outputs
Gradients: TypeAlias = "Sequence[Tensor | None]"
Hook: TypeAlias = "Callable[[Tensor], Tensor | None]"

next_sequence = itertools.count().__next__


class Saved:
    """A tensor kept for backward, with the write count that it must still have then."""

    __slots__ = ("edge", "layout", "offset", "output", "storage", "version")

    def __init__(self, tensor: TensorBase, output: int | None = None) -> None:
        self.storage = tensor._storage
        self.layout = tensor._layout
        self.offset = tensor._offset
        self.version = tensor._storage.writes.watched
        # An edge to the record's own output would make a cycle, so it is rebuilt on use.
        self.edge = tensor._current_edge() if output is None else None
        self.output = output

    @property
    def is_stale(self) -> bool:
        return self.storage.writes.watched != self.version and self.layout.numel > 0

    def unpack(self, record: Record) -> Tensor:
        if self.storage.writes.watched != self.version and self.is_stale:
            raise RuntimeError(
                f"backward of {record.name()}: a tensor of shape {self.layout.shape} that it needs "
                "has been modified by an inplace operation since the forward pass. "
                "Clone the tensor before writing to it, or use the out-of-place op."
            )
        edge = self.edge if self.output is None else (record, self.output)
        tensor = wrap(self.storage, self.layout, self.offset, edge)
        if edge is not None and isinstance(edge[0], Leaf):
            tensor._leaf, tensor._borrows_leaf = edge[0], True
        return tensor


class Record:
    """One step of history. `edges[i]` is where input i's gradient goes."""

    __slots__ = (
        "__weakref__",
        "edges",
        "hooks",
        "layouts",
        "origin",
        "output_count",
        "saved",
        "sequence",
    )

    def __init__(
        self, edges: Sequence[Edge | None], layouts: Sequence[Any], output_count: int = 1
    ) -> None:
        self.edges = edges
        self.layouts = layouts  # of the inputs: gradients are summed and cast to fit them
        self.output_count = output_count
        self.sequence = next_sequence()
        self.hooks: tuple[tuple[int, Hook], ...] = ()  # each with the output that it watches
        self.saved: dict[Any, Any] | None = {}  # None once backward has freed it
        self.origin = user_stack() if state.detects_anomalies else None

    def name(self) -> str:
        return type(self).__name__

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        """A gradient per input from a gradient per output. None stands for zero."""
        raise NotImplementedError

    def has_made(self, result: Tensor, grads: Gradients, results: Gradients) -> bool:
        """Whether `result`, among the `results` of `backward(grads)`, has memory of its own."""
        return False

    def redirect(self, new: Mapping[Edge | None, Edge]) -> None:
        """Replace these edges, wherever this record holds them."""
        self.edges = [new.get(edge, edge) for edge in self.edges]
        for saved in self.saved_tensors():
            saved.edge = new.get(saved.edge, saved.edge)

    def check_whole(self, output: int) -> None:
        """Raise if only part of this output's gradient would arrive here, for someone to see."""

    def unpack(self) -> dict[Any, Any]:
        if self.saved is None:
            raise RuntimeError(
                f"backward of {self.name()}: trying to backward through the graph a second time, "
                "but its saved tensors were freed. Pass retain_graph=True to the first call."
            )
        values = self.saved.copy()
        for name, value in self.saved.items():
            if type(value) is Saved:
                values[name] = value.unpack(self)
        return values

    def saved_tensors(self) -> list[Saved]:
        return [value for value in (self.saved or {}).values() if type(value) is Saved]

    def release(self) -> None:
        for value in self.saved.values() if self.saved else ():
            if type(value) is Saved:
                self.saved = None
                return

    @property
    def next_functions(self) -> tuple[tuple[Record | None, int], ...]:
        """Per input, the record that gets its gradient, and which of that record's outputs."""
        return tuple(edge or (None, 0) for edge in self.edges)

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    def _repr_svg_(self) -> str:
        from minifw.core.drawing import tape_drawing

        return tape_drawing(self).svg()


class RemovableHandle:
    """Keeps a hook on one output of a record until `remove` is called."""

    def __init__(self, record: Record, output: int, hook: Hook) -> None:
        self._record = weakref.ref(record)
        self._entry = (output, hook)
        record.hooks += (self._entry,)

    def remove(self) -> None:
        if (record := self._record()) is not None:
            record.hooks = tuple(entry for entry in record.hooks if entry is not self._entry)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Leaf(Record):
    """Where history starts. It holds a tensor's `.grad` but not the tensor, so makes no cycle."""

    __slots__ = ("_lock", "accumulates", "held", "layout", "listener")

    def __init__(self, layout: Layout) -> None:
        super().__init__((), ())
        self.layout = layout
        self.accumulates = True  # False while its tensor is frozen
        # A compiled step leaves a function that makes the gradient, since few are ever looked at.
        self.held: Tensor | Callable[[], Tensor] | None = None
        self.listener: Callable[[], Audience] | None = None  # called once per backward pass
        self._lock = threading.Lock()  # two threads' backward passes may both end here

    @property
    def stored_grad(self) -> Tensor | None:
        """The gradient, read without telling a trace."""
        if callable(held := self.held):
            held = self.held = held()
        return held

    @property
    def grad(self) -> Tensor | None:
        if state.tracer is not None:
            state.tracer.touch_grad(self, reads=True)
        return self.stored_grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if state.tracer is not None:
            state.tracer.touch_grad(self, reads=False)
        self.held = grad

    def accumulate(self, grad: Tensor, is_private: bool = False) -> None:
        """Unless it `is_private`, the same gradient may reach other leaves, or be the caller's."""
        with self._lock:
            existing = self.grad
            if existing is None:
                layout = self.layout.like()
                fits = grad._layout == layout and grad._storage.nbytes == layout.nbytes
                self.grad = grad._alias() if is_private and fits else grad._copied_as(layout)
            elif state.grad_enabled:
                self.grad = existing + grad
            else:
                existing.add_(grad)


class Audience(Protocol):
    """Follows one backward pass, on behalf of the leaves that share a listener."""

    def filled(self, leaf: Leaf) -> None:
        """The pass adds no more to this leaf's gradient."""

    def finish(self) -> None:
        """The pass has ended."""


class Accumulation:
    """All that one backward pass adds to `.grad`s."""

    def __init__(self) -> None:
        self._audiences: dict[object, Audience] = {}

    def add(self, leaf: Leaf, grad: Tensor, is_private: bool = False) -> None:
        if (listener := leaf.listener) is not None and listener not in self._audiences:
            self._audiences[listener] = listener()
        leaf.accumulate(grad, is_private)
        if listener is not None:
            self._audiences[listener].filled(leaf)

    def finish(self) -> None:
        for audience in self._audiences.values():
            audience.finish()
