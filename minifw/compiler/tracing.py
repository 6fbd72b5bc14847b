"""Running a step's Python once under the tracer, and the facts that this leaves behind."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from minifw._tensor import Tensor
from minifw.compiler.arguments import Arguments, Disguise, current_modes
from minifw.compiler.guards import ATOMS, Guard, entry_of
from minifw.compiler.names import CodeThatRan
from minifw.compiler.patches import find_patches
from minifw.compiler.places import Origin, Place, Slot
from minifw.compiler.reach import Reach
from minifw.compiler.tracer import Tracer
from minifw.compiler.trees import Structure, classes_in, flatten
from minifw.core.state import Mode
from minifw.core.tape import Edge


class Trace:
    """One call, with its ops recorded and not yet launched.

    `obstacles` judges it. Then either `recorder` turns it into a Recording, or the tracer runs
    it eagerly, which makes its result real.
    """

    result: Any
    after: Reach  # what the code that ran can reach, now that it has run
    changes_modes: bool
    structure: Structure  # of the result
    assigned: list[Guard]  # the entries where it replaced a tensor, as in `self.last = loss`
    outputs: list[Any]  # the result's leaves, then the assigned tensors

    def __init__(self, arguments: Arguments, roots: Mapping[str, Any], tracer: Tracer) -> None:
        self.arguments, self.tracer = arguments, tracer
        objects = {f"argument {index}": value for index, value in enumerate(arguments.objects)}
        objects["its arguments"] = tuple(classes_in(arguments.structure))
        self._roots = {**roots, **objects, **find_patches()}
        self.before = Reach(self._roots)
        self.disguises = [Disguise(tensor, tracer) for tensor in arguments.tensors]

    def run(self, function: Callable[..., Any]) -> None:
        ran, modes = CodeThatRan(), current_modes()
        with contextlib.ExitStack() as stack:
            for disguise in self.disguises:
                stack.enter_context(disguise.worn())
            with Mode(tracer=self.tracer), ran.watching():
                self.result = function(*self.arguments.args, **self.arguments.kwargs)
        self.tracer.drop_own_tensors()
        self.changes_modes = current_modes() != modes
        self.after = Reach(self._roots, ran)
        self.outputs = []
        self.structure = flatten(self.result, self.outputs)
        self.assigned = [guard for guard in self.before.guards if self._replaces_tensor(guard)]
        self.outputs += (guard.holder[guard.key] for guard in self.assigned)
        for value in self.outputs + self.grads_at_exit():  # handing a tensor on is a use of it
            self.place_of(value)

    def place_of(self, value: Any) -> Any:
        """As the tracer's, but it still knows the arguments now that their disguises are off."""
        if id(value) in self.argument_numbers:
            slot = self.disguises[self.argument_numbers[id(value)]].slot
            return Place(slot, value._layout, value._offset)
        return self.tracer.place_of(value)

    def _replaces_tensor(self, guard: Guard) -> bool:
        if guard.read is not entry_of or type(guard.holder) is not dict:
            return False
        old, new = guard.expected, guard.holder.get(guard.key)
        if new is old or not (isinstance(old, Tensor) and type(new) is Tensor):
            return False
        is_fresh = new._storage.owner is None or id(new) in self.argument_numbers
        return is_fresh and old._layout == new._layout

    @functools.cached_property
    def argument_numbers(self) -> dict[int, int]:
        return {id(tensor): number for number, tensor in enumerate(self.arguments.tensors)}

    def is_constant(self, value: Any) -> bool:
        """Whether every replay may return this very object."""
        return isinstance(value, ATOMS) or id(value) in self.before.objects

    def is_touched(self, slot: Slot | None) -> bool:
        graph = self.tracer.graph
        return slot is not None and bool(graph.readers[slot] or graph.writers[slot])

    @functools.cached_property
    def made(self) -> list[Tensor]:
        """The new tensors among the outputs, each once, and the base of any that share one."""
        made = {
            id(value): value
            for value in self.outputs
            if not (self.is_constant(value) or id(value) in self.argument_numbers)
        }
        bases: set[int] = set()
        for view in list(made.values()):
            base = view._base
            if base is not None and self.tracer.slot_of(view._storage).origin is Origin.STEP:
                if id(base) in bases:
                    made[id(base)] = base
                bases.add(id(base))
        return list(made.values())

    def edges(self) -> dict[int, Edge]:
        """The history of each made tensor that has one, by its position."""
        edges = enumerate(tensor._current_edge() for tensor in self.made)
        return {index: edge for index, edge in edges if edge is not None}

    def grads_at_entry(self) -> list[Tensor]:
        return [entry.grad for entry in self.tracer.grads.values() if entry.grad is not None]

    def grads_at_exit(self) -> list[Tensor]:
        return [leaf.stored_grad for leaf in self.tracer.grads if leaf.stored_grad is not None]
