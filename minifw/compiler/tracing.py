"""Tracing one call, and deciding whether a replay could stand in for the next one."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, MutableSet
from typing import Any

from minifw._tensor import Tensor
from minifw.compiler.arguments import Arguments, Disguise
from minifw.compiler.backward import History, is_spent, records_behind
from minifw.compiler.graph import Origin, Slot
from minifw.compiler.guards import ATOMS, Guard, Guards, entry_of, size_of
from minifw.compiler.passes import run_late_passes, run_pattern_passes
from minifw.compiler.program import Program
from minifw.compiler.reach import Reach
from minifw.compiler.recording import UNCHANGED, Argument, GradUse, Recording, kind_of_grad
from minifw.compiler.tracer import Tracer
from minifw.compiler.trees import flatten
from minifw.core.backend import backend_for
from minifw.core.state import Mode
from minifw.core.storage import Storage
from minifw.core.tape import Edge, Leaf


def _layout_in(mapping: dict[Any, Any], key: Any) -> Any:
    return getattr(mapping.get(key), "_layout", None)


def _grad_storage(leaf: Leaf, _: None) -> Any:
    return leaf.stored_grad is not None and leaf.stored_grad._storage


class Trace:
    """Runs the step's Python once. If `obstacle` is then set, its ops have been launched and
    `result` is real. If not, nothing has happened yet, and `record` makes the Recording.

    A `closed` function is the compiler's own: it has no Python state, and owns the tape it runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        pinned: MutableSet[Storage],
        *,
        fullgraph: bool,
        closed: bool,
    ) -> None:
        self._arguments, self._pinned, self._closed = arguments, pinned, closed
        self._roots = {f"argument {i}": value for i, value in enumerate(arguments.objects)}
        self._roots[getattr(function, "__name__", "self")] = None if closed else function
        for tensor in arguments.tensors:
            tensor._own_leaf()
        self._before = Reach(self._roots)
        self.tracer = tracer = Tracer(fullgraph=fullgraph, owns_history=closed)
        self._disguises = [Disguise(tensor, tracer) for tensor in arguments.tensors]
        self._assigned: list[Guard] = []
        self.obstacle: str | None = "it raised"
        try:
            with contextlib.ExitStack() as stack:
                for disguise in self._disguises:
                    stack.enter_context(disguise.worn())
                with Mode(tracer=tracer):
                    self.result = function(*arguments.args, **arguments.kwargs)
            tracer.stop_drawing()
            self.obstacle = tracer.interruption or self._find_obstacle()
        finally:
            if self.obstacle is not None:
                tracer.run_eagerly()
                for disguise in self._disguises:
                    disguise.pass_on_history()

    def _find_obstacle(self) -> str | None:
        self._after = Reach(self._roots)
        self._leaves: list[Any] = []
        self._structure = flatten(self.result, self._leaves)
        return (
            self._argument_obstacle()
            or self._state_obstacle()
            or self._outside_obstacle()
            or self._result_obstacle()
            or self._escape_obstacle()
        )

    def _is_touched(self, slot: Slot | None) -> bool:
        graph = self.tracer.graph
        return slot is not None and bool(graph.readers[slot] or graph.writers[slot])

    def _argument_obstacle(self) -> str | None:
        if self._arguments.were_restructured():
            return "it changes a list, dict or dataclass among its arguments"
        if any(disguise.was_changed for disguise in self._disguises):
            return "it changes an argument's history or `.data`"
        tracer, graph = self.tracer, self.tracer.graph
        storages = Counter(disguise.tensor._storage for disguise in self._disguises)
        for disguise in self._disguises:
            tensor, slot = disguise.tensor, disguise.slot
            twin = tracer.slots.get(tensor._storage)  # the same memory, reached another way
            is_shared = storages[tensor._storage] > 1 or self._is_touched(twin)
            conflicts = (is_shared and graph.writers[slot]) or (twin and graph.writers[twin])
            if conflicts or id(tensor) in self._before.objects or slot in tracer.pinned:
                self._pinned.add(tensor._storage)
                return "an argument shares memory with another tensor that the step uses"
        return None

    def _state_obstacle(self) -> str | None:
        if self._before.iterators:
            return f"it can reach the iterator {self._before.iterators[0]}"
        for guard in self._before.random_sources:
            if not guard.holds():
                return f"it draws random numbers from {guard.path}"
        for guard in self._before.guards:
            if guard.holds() or (guard.read is size_of and id(guard.holder) in self._before.lazy):
                continue
            if not self._is_output(guard):
                return f"it changes {guard.path}"
            self._assigned.append(guard)
        return None

    def _is_output(self, guard: Guard) -> bool:
        """Whether the step only replaced a tensor that it did not read, as in `self.last = loss`."""
        if guard.read is not entry_of or type(guard.holder) is not dict:
            return False
        old, new = guard.expected, guard.holder.get(guard.key)
        if not (isinstance(old, Tensor) and type(new) is Tensor and old._layout == new._layout):
            return False
        is_new = new._storage.owner is None or any(new is x for x in self._arguments.tensors)
        return is_new and old._storage not in self.tracer.slots

    def _outside_obstacle(self) -> str | None:
        if self._closed:
            return None
        known = {tensor._storage for tensor in self._after.tensors}
        known.update(grad._storage for grad, _ in self.tracer.grads.values() if grad is not None)
        for storage, slot in list(self.tracer.slots.items()):
            if slot.origin is Origin.OUTSIDE and storage not in known:
                return (
                    "it uses a tensor that cannot be reached from its closure, globals or arguments"
                )
        return None

    def _outputs(self) -> list[Any]:
        return self._leaves + [guard.holder[guard.key] for guard in self._assigned]

    def _stands_for_itself(self, value: Any) -> bool:
        return isinstance(value, ATOMS) or id(value) in self._before.objects

    def _edges(self) -> dict[int, Edge]:
        """The history of each new tensor among the outputs."""
        given = set(map(id, self._arguments.tensors))
        return {
            index: edge
            for index, value in enumerate(self._outputs())
            if not (self._stands_for_itself(value) or id(value) in given)
            and (edge := value._current_edge()) is not None
        }

    def _result_obstacle(self) -> str | None:
        tracer, outputs = self.tracer, self._outputs()
        for value in outputs:
            if not (self._stands_for_itself(value) or type(value) is Tensor):
                return f"it returns a {type(value).__name__}"
        if any(
            leaf.stored_grad is not None and leaf.stored_grad.requires_grad for leaf in tracer.grads
        ):
            return "it leaves a .grad that has history"
        for index, edge in self._edges().items():
            if tracer.slot_of(outputs[index]._storage).origin is not Origin.STEP:
                return "it returns a differentiable view of a tensor that it did not make"
            records = records_behind([edge], tracer.first_sequence)
            hides_state = any(record.hooks or isinstance(record, Leaf) for record in records)
            if hides_state and not is_spent(edge, tracer.first_sequence):
                return "the history of its result has a hook or a new leaf"
        return None

    def _exit_grads(self) -> list[Tensor]:
        return [leaf.stored_grad for leaf in self.tracer.grads if leaf.stored_grad is not None]

    def _escape_obstacle(self) -> str | None:
        """Any other tensor of the trace that is still alive was stored where no replay can go."""
        tracer = self.tracer
        tensors = [x for x in self._outputs() if isinstance(x, Tensor)] + self._exit_grads()
        records = records_behind(list(self._edges().values()), tracer.first_sequence)
        holders: list[Any] = [saved for record in records for saved in record.saved_tensors()]
        explained = {x._storage for x in tensors} | {saved.storage for saved in holders}

        def any_escaped() -> bool:
            return any(x.owner is None and x not in explained for x in list(tracer.slots))

        if any_escaped() and (gc.collect(), any_escaped())[1]:
            return "it keeps a tensor somewhere other than in its result, a .grad or an attribute"
        return None

    def record(self, compile_closed: Callable[..., Any]) -> Recording:
        """Optimise the graph, and put Python's state back as it was before the call."""
        tracer, graph = self.tracer, self.tracer.graph
        numbers = {id(tensor): n for n, tensor in enumerate(self._arguments.tensors)}
        results = [
            x
            if self._stands_for_itself(x)
            else Argument(numbers[id(x)])
            if id(x) in numbers
            else tracer.place_of(x)
            for x in self._outputs()
        ]
        edges, outputs = self._edges(), self._outputs()
        graph.results.update(
            tracer.slot_of(x._storage)
            for x in outputs + self._exit_grads()
            if isinstance(x, Tensor)
        )
        guards = self._guards()
        grads = self._grad_uses(guards)
        for guard in self._assigned:
            guard.holder[guard.key] = guard.expected

        run_pattern_passes(tracer)
        argument_edges = [disguise.edge for disguise in self._disguises]
        history = History(tracer, edges, argument_edges, compile_closed) if edges else None
        graph.results.update(history.slots if history else ())
        counts = {slot: slot.writes[0] for slot in list(tracer.slots.values())}
        run_late_passes(tracer)
        for slot, count in counts.items():  # expanding a definition writes nothing new
            slot.writes[0] = count

        slots = [disguise.slot for disguise in self._disguises]
        used = {n: x for n, x in enumerate(slots) if self._is_touched(x) or x in graph.results}
        backend = tracer.backend or backend_for("cpu")
        program = Program(graph, backend, used.values(), tracer.feeds)
        self._let_go(grads)
        return Recording(
            *(self._arguments.key, self._arguments.objects, Guards(guards), tracer.report, program),
            *(used, grads, self._structure, results),
            [(guard.holder, guard.key) for guard in self._assigned],
            {slot: number for number, slot in enumerate(slots)},
            history,
        )

    def _guards(self) -> list[Guard]:
        """Of a tensor that the step replaces, only the layout is guarded."""
        replaced = {(id(guard.holder), guard.key) for guard in self._assigned}
        new = {id(guard.holder[guard.key]) for guard in self._assigned}
        guards = [
            guard
            for guard in self._after.guards
            if id(guard.holder) not in new
            and not (guard.read is entry_of and (id(guard.holder), guard.key) in replaced)
        ]
        guards += (
            guard._replace(read=_layout_in, expected=guard.expected._layout)
            for guard in self._assigned
        )
        return guards

    def _grad_uses(self, guards: list[Guard]) -> list[GradUse]:
        tracer = self.tracer
        numbers = {disguise.leaf: number for number, disguise in enumerate(self._disguises)}
        holders = Counter(tensor._storage for tensor in self._after.tensors)
        holders.update(grad._storage for grad, _ in tracer.grads.values() if grad is not None)
        uses = []
        for leaf, (entry, is_read) in tracer.grads.items():
            slot = None
            if is_read and entry is not None:
                # A gradient that nothing else reaches may be in new memory at each call.
                if holders[entry._storage] == 1:
                    slot = tracer.slots.get(entry._storage)
                else:
                    guards.append(Guard(_grad_storage, leaf, None, entry._storage, "a .grad"))
            is_unchanged = is_read and leaf.stored_grad is entry
            result = UNCHANGED if is_unchanged else tracer.place_of(leaf.stored_grad)
            expected = kind_of_grad(entry) if is_read else UNCHANGED
            uses.append(GradUse(numbers.get(leaf, leaf), expected, slot, result))
            leaf.stored_grad = entry
        return uses

    def _let_go(self, grads: list[GradUse]) -> None:
        """A recording must not keep this call's arguments, their history or old gradients alive."""
        for use in grads:
            if use.slot is not None:
                use.slot.storage = None
        for disguise in self._disguises:
            assert disguise.slot.storage is not None
            disguise.slot.storage.owner = None
            if disguise.edge is not None and not isinstance(disguise.edge[0], Leaf):
                disguise.edge[0].edges = [None]
        self.tracer.grads.clear()
