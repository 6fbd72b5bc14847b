"""One traced call, ready to be repeated."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw._tensor import Tensor
from minifw.compiler.graph import Origin, Place, Slot
from minifw.compiler.guards import Guards
from minifw.compiler.passes import Report
from minifw.compiler.program import Program
from minifw.compiler.trees import Structure, unflatten
from minifw.core.backend import ALIGNMENT
from minifw.core.storage import Storage, new_storage
from minifw.core.tape import Leaf
from minifw.core.tensor_base import wrap

if TYPE_CHECKING:
    from minifw.compiler.backward import History

UNCHANGED = object()


class Argument(NamedTuple):
    """Among a step's results: one of the tensors that it was given."""

    number: int


def kind_of_grad(grad: Tensor | None) -> Any:
    """What a replay needs to be true of a gradient that it reads in place."""
    if grad is None:
        return None
    return grad._layout, grad._offset, grad._edge, grad._storage.pointer % ALIGNMENT


class GradUse(NamedTuple):
    """What the step does with one `.grad`."""

    owner: Leaf | int  # a leaf, or the number of an argument
    expected: Any  # its `kind_of_grad` at entry, or UNCHANGED if the step does not look
    slot: Slot | None  # the slot to point at the gradient found at entry
    result: Any  # at exit: a Place, None or UNCHANGED

    def leaf(self, tensors: Sequence[Tensor]) -> Leaf:
        return tensors[self.owner]._own_leaf() if isinstance(self.owner, int) else self.owner


@dataclass(eq=False)
class Recording:
    key: tuple[Any, ...]
    held: Sequence[Any]  # the objects whose ids are in the key
    guards: Guards
    report: Report
    program: Program
    arguments: dict[int, Slot]  # by number; those that no launch touches are left out
    grads: list[GradUse]
    structure: Structure  # of the returned value
    results: list[Any]  # its leaves, then the assigned tensors: Places, Arguments and constants
    assigned: list[tuple[dict[Any, Any], Any]]  # where the step stores tensors, as on a module
    all_arguments: dict[Slot, int]
    history: History | None = None
    replays: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        program = self.program
        self._written_arguments = [n for n, x in self.arguments.items() if x in program.written]
        self._written_outside = [slot for slot in program.outside if slot in program.written]
        self._outside = {slot.storage for slot in program.outside}
        self._overwritten = {slot.storage for slot in self._written_outside}

    def objection(self, tensors: Sequence[Tensor]) -> str | None:
        """Why this recording does not fit a call that has its key."""
        for use in self.grads:
            if use.expected is not UNCHANGED:
                if kind_of_grad(use.leaf(tensors).stored_grad) != use.expected:
                    return "a .grad appeared, vanished or changed its layout"
        changed = self.guards.first_failure()
        return changed and f"{changed} changed"

    def would_alias(self, tensors: Sequence[Tensor]) -> bool:
        """Whether copying the arguments would hide a write from another name for the same memory."""
        storages = [tensor._storage for tensor in tensors]
        for storage in map(storages.__getitem__, self._written_arguments):
            if storage in self._outside or storages.count(storage) > 1:
                return True
        return not self._overwritten.isdisjoint(storages)

    def replay(self, tensors: Sequence[Tensor]) -> Any:
        with self._lock:
            storages = self._run(tensors)
            results = self._hand_over(tensors, storages)
            if self.history is not None:
                self.history.attach(results, tensors, self.program)
        self.replays += 1
        returned = len(results) - len(self.assigned)
        for (holder, key), tensor in zip(self.assigned, results[returned:], strict=True):
            holder[key] = tensor
        return unflatten(self.structure, iter(results))

    def _run(self, tensors: Sequence[Tensor]) -> dict[Slot, Any]:
        """Launch the step. Return the storages that stood for slots in this call."""
        program = self.program
        storages: dict[Slot, Any] = {slot: slot.storage for slot in program.outside}
        for use in self.grads:
            leaf = use.leaf(tensors)
            if use.slot is not None and leaf.stored_grad is not None:
                storages[use.slot] = leaf.stored_grad._storage
            if use.result is not UNCHANGED:
                leaf.stored_grad = None  # so that its buffer is free, unless the caller kept it
        program.run(
            {slot: tensors[number]._pointer for number, slot in self.arguments.items()},
            [storages[slot].pointer for slot in program.outside],
        )
        for slot in self._written_outside:
            storages[slot].writes[0] += 1
        for number in self._written_arguments:
            slot, tensor = self.arguments[number], tensors[number]
            program.backend.copy(tensor._pointer, program.address(slot), slot.nbytes)
            tensor._count_write()
        return storages

    def _hand_over(self, tensors: Sequence[Tensor], storages: dict[Slot, Any]) -> list[Any]:
        """Gradients stay in the program's buffers. Results are copied: callers often keep them."""
        program = self.program

        def tensor_at(place: Place, copies: bool) -> Tensor:
            slot, layout, offset = place
            if slot.origin is Origin.ARGUMENT:
                given = tensors[self.all_arguments[slot]]
                return wrap(
                    given._storage, layout, given._offset + place.byte // layout.dtype.itemsize
                )
            if slot not in storages:
                storages[slot] = slot.storage or (copied(slot) if copies else program.storage(slot))
            return wrap(storages[slot], layout, offset)

        def copied(slot: Slot) -> Storage:
            storage = new_storage(slot.backend, slot.nbytes)
            slot.backend.copy(storage.pointer, program.address(slot), slot.nbytes)
            return storage

        for use in self.grads:
            if type(use.result) is Place:
                use.leaf(tensors).stored_grad = tensor_at(use.result, copies=False)
        results = [tensors[x.number] if type(x) is Argument else x for x in self.results]
        return [tensor_at(x, copies=True) if type(x) is Place else x for x in results]
