"""The history of a replay's results, for a step that leaves backward to its caller.

The traced tape is kept as a template. Each call holds its own copy of what that tape saved, and
its backward lends that memory to the template and runs it, compiled like any other function.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

from minifw._tensor import Tensor
from minifw.compiler.guards import Guard, Guards
from minifw.compiler.passes.history import exits_of, records_behind
from minifw.compiler.places import Origin, Slot
from minifw.compiler.program import Program
from minifw.compiler.reach import Reach
from minifw.compiler.recipes import Recipes
from minifw.compiler.tracing import Trace
from minifw.core import dtypes
from minifw.core.engine import run_backward
from minifw.core.layout import Layout
from minifw.core.state import state
from minifw.core.storage import Storage
from minifw.core.tape import Edge, Gradients, Leaf, Record, Saved
from minifw.core.tensor_base import wrap

NO_ELEMENTS = Layout.dense(dtypes.uint8, (0,))


def is_spent(edge: Edge, first_sequence: int) -> bool:
    """Whether backward from `edge` would fail, as it does after the step's own backward."""
    return any(
        record.saved is None or any(saved.is_stale for saved in record.saved_tensors())
        for record in records_behind([edge], first_sequence)
    )


def python_state_of(records: Sequence[Record]) -> dict[str, Any]:
    """All that the backward of the custom Functions among `records` starts from."""
    names = "function", "ctx"
    return {name: tuple(getattr(record, name, None) for record in records) for name in names}


def _guards_on_contexts(records: Sequence[Record], before: Reach) -> list[Guard]:
    """On the Python state that forward made for backward, of which all calls share one copy."""
    older = {id(guard.holder) for guard in before.guards + before.random_sources}
    kept = Reach(python_state_of(records))
    return [
        guard
        for guard in kept.guards + kept.random_sources
        if id(guard.holder) not in older and type(guard.holder) is not MappingProxyType  # a class
    ]


class SpentHistory(Record):
    __slots__ = ()

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        raise RuntimeError(
            "trying to backward through the graph a second time: the compiled step has already "
            "freed or overwritten what this result's gradient needs."
        )


def _spent_edge() -> Edge:
    return SpentHistory([(Leaf(NO_ELEMENTS), 0)], [NO_ELEMENTS]), 0


class Stub(Leaf):
    """Where a template ends at an argument. Only a call's own record knows the way from there."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__(NO_ELEMENTS)
        self.sequence = -self.sequence  # older than the trace, as what it stands for is

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "a Function's backward cannot use the .grad of a compiled function's argument, or call "
            "backward() into it. Return that gradient instead, or leave the function uncompiled."
        )

    grad = property(_refuse, _refuse)


def _cut_off(records: Sequence[Record], edges: Iterable[Edge]) -> None:
    """End a template at stubs, so that it keeps no argument's history or `.grad` alive."""
    stubs: dict[Edge | None, Edge] = {edge: (Stub(), 0) for edge in edges}
    for record in records:
        record.redirect(stubs)


class CompiledBackward(Record):
    __slots__ = ("history",)
    history: History

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        if state.grad_enabled:
            raise RuntimeError(
                "create_graph=True cannot reach into a compiled function from outside. "
                "Take the gradient inside the function, or leave it uncompiled."
            )
        return self.history.backward(self.unpack(), grads, needs)

    def check_whole(self, output: int) -> None:
        if output in self.history.inner_outputs:
            raise RuntimeError(
                "a hook, retain_grad or autograd.grad is on a result of a compiled function that "
                "another of its results depends on, so it would miss part of its gradient. "
                "Compute the later result outside the function, or leave it uncompiled."
            )


class History:
    def __init__(
        self,
        trace: Trace,
        edges: Mapping[int, Edge],
        compile_backward: Callable[..., Callable[..., Any]],
    ) -> None:
        """`edges` gives the history of each result that has one, by its position."""
        tracer, start = trace.tracer, trace.tracer.first_sequence
        self._spent = [index for index, edge in edges.items() if is_spent(edge, start)]
        self._roots = {index: edge for index, edge in edges.items() if index not in self._spent}
        records = records_behind(list(self._roots.values()), start)
        self._saved = [saved for record in records for saved in record.saved_tensors()]
        self._recipes = Recipes(tracer, self._saved)
        self._lent = self._recipes.kept
        self.slots: set[Slot] = set(self._lent.values())
        self._copies = [  # of memory that the caller has too
            storage
            for storage, slot in self._lent.items()
            if slot.origin is Origin.ARGUMENT
            or (slot.origin is Origin.STEP and slot in tracer.graph.results)
        ]
        self.guards = _guards_on_contexts(records, trace.before)
        self._contexts = Guards(self.guards)

        inner = {edge for record in records for edge in record.edges}
        self.inner_outputs = {i for i, edge in enumerate(self._roots.values()) if edge in inner}

        numbers = {x.edge: number for number, x in enumerate(trace.disguises) if x.edge}
        self._sources = [numbers.get(edge, edge) for edge in exits_of(records, start)]
        _cut_off(records, numbers)
        self._exits = exits_of(records, start)
        self._compiled = compile_backward(self._run_template, tape_state=python_state_of(records))
        self._lock = threading.Lock()

    def attach(
        self,
        results: Sequence[Any],
        tensors: Sequence[Tensor],
        program: Program,
        handed: Mapping[Slot, Storage],
    ) -> None:
        """A result that shares its memory with a saved value shares the count of writes too."""
        for index in self._spent:
            results[index]._edge = _spent_edge()
        if not self._roots:
            return
        edges = [tensors[x]._current_edge() if isinstance(x, int) else x for x in self._sources]
        record = CompiledBackward(edges, list(self._exits.values()), len(self._roots))
        record.history, record.saved = self, {}
        for slot in self.slots:
            storage = slot.storage if slot.origin is Origin.OUTSIDE else program.storage(slot)
            assert storage is not None
            if (
                slot.origin is Origin.STEP
                and slot in handed
                and handed[slot].owner is storage.owner
            ):
                storage = handed[slot]
            record.saved[slot] = Saved(wrap(storage, Layout.dense(dtypes.uint8, (slot.nbytes,))))
        for output, index in enumerate(self._roots):
            results[index]._edge = (record, output)

    def backward(
        self, memory: Mapping[Slot, Tensor], grads: Gradients, needs: Sequence[bool]
    ) -> Gradients:
        borrowers = {x: slot for x, slot in self._lent.items() if slot.origin is not Origin.OUTSIDE}
        with self._lock:
            if changed := self._contexts.first_failure():
                raise RuntimeError(
                    f"the backward of a Function or a checkpoint has changed {changed}, which "
                    "forward made and all calls of a compiled function share. Leave that as it "
                    "is, or the function uncompiled."
                )
            for saved in self._saved:  # the call's own record has checked the versions
                saved.version = saved.storage.writes.watched
            try:
                for storage, slot in borrowers.items():
                    lent = memory[slot]._storage
                    storage.owner, storage.pointer = lent.owner, lent.pointer
                writes = self._writes_to_copies()
                found = self._compiled(list(grads), tuple(needs))
                if self._writes_to_copies() != writes:
                    raise RuntimeError(
                        "a Function's backward cannot write to a compiled function's argument or "
                        "result, of which it has a copy. Keep that tensor in a buffer, or leave "
                        "the function uncompiled."
                    )
                # A custom Function may hand on a saved tensor itself.
                return [
                    x.clone() if x is not None and x._storage in borrowers else x for x in found
                ]
            finally:
                for storage in borrowers:
                    storage.owner = None

    def _writes_to_copies(self) -> int:
        return sum(storage.writes.total for storage in self._copies)

    def _run_template(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        pairs = zip(self._roots.values(), grads, strict=True)
        roots = [(edge, grad) for edge, grad in pairs if grad is not None]
        wanted = {edge for edge, need in zip(self._exits, needs, strict=True) if need}
        stop = {record for record, _ in self._exits}
        with self._recipes.applied():
            found = run_backward(roots, wanted, retain_graph=True, stop=stop)
        return [found[edge].detach() if edge in found else None for edge in self._exits]
