"""One traced call, ready to be repeated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw._tensor import Tensor
from minifw.compiler.guards import Guards
from minifw.compiler.passes.base import Report
from minifw.compiler.places import Origin, Place, Slot
from minifw.compiler.program import Program
from minifw.compiler.trees import Structure, unflatten
from minifw.core.backend import ALIGNMENT
from minifw.core.storage import BorrowedStorage, Storage, overlap_unseen
from minifw.core.tape import Edge, Leaf
from minifw.core.tensor_base import wrap

if TYPE_CHECKING:
    from minifw.compiler.backward import History

UNCHANGED = object()


class Argument(NamedTuple):
    """Among a step's results: one of the tensors that it was given."""

    number: int


class Made(NamedTuple):
    """Among a step's results: one of the tensors that it made."""

    number: int


class Outputs(NamedTuple):
    """What a step returns, and what it stores in attributes."""

    made: list[Place]
    bases: dict[int, int]  # which of those are views of which
    sources: list[Any]  # the result's leaves, then the assigned: each Made, Argument or a constant
    structure: Structure
    assigned: list[tuple[dict[Any, Any], Any]]

    def deliver(self, made: Sequence[Tensor], given: Sequence[Tensor]) -> Any:
        for view, base in self.bases.items():
            made[view]._base, made[view]._base_edge = made[base], made[base]._edge
        tensors = {Made: made, Argument: given}
        values = (tensors[type(x)][x.number] if type(x) in tensors else x for x in self.sources)
        result = unflatten(self.structure, values)
        for (holder, key), tensor in zip(self.assigned, values, strict=True):
            holder[key] = tensor
        return result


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
    arguments: dict[Slot, int]  # with their numbers; those that it never uses are left out
    counted: Collection[Slot]  # those whose writes autograd must hear of: not through `.data`
    grads: list[GradUse]
    leaves: Collection[Leaf]  # those with gradients in the step that it took to be no argument's
    shared_edges: dict[int, Edge]  # the arguments whose history it also reaches another way
    outputs: Outputs
    history: History | None
    largest_copied: int  # bytes, of a result
    replays: int = 0

    def __post_init__(self) -> None:
        program = self.program
        self._outside = {slot.storage for slot in program.outside}
        self._overwritten = {slot.storage for slot in program.outside if slot in program.written}
        self._borrows = BorrowedStorage in map(type, self._outside)
        self._storages = {slot: slot.storage for slot in program.outside}
        self._written_outside = [
            (slot, int(slot in self.counted)) for slot in program.outside if slot in program.written
        ]
        self._promises = self._promised_grads()
        self._replaced_grads = [
            use
            for use in self.grads
            if use.result is not UNCHANGED and use.owner not in self._promises
        ]
        self._read_grads = [use for use in self.grads if use.expected is not UNCHANGED]

    def _promised_grads(self) -> dict[Leaf, Callable[[], Tensor]]:
        """Those that can be made when first read: of the same leaf at every call, and each in a
        buffer that nothing else is handed.
        """
        uses = [use for use in self.grads if type(use.result) is Place]
        holders = Counter(x.slot for x in (*self.outputs.made, *(use.result for use in uses)))
        holders.update(self.history.slots if self.history else ())
        return {
            use.owner: self.program.promise(use.result)
            for use in uses
            if isinstance(use.owner, Leaf)
            and use.result.slot.origin is Origin.STEP
            and holders[use.result.slot] == 1
        }

    def objection(self, tensors: Sequence[Tensor]) -> str | None:
        """Why this recording does not fit a call that has its key."""
        for use in self._read_grads:
            if kind_of_grad(use.leaf(tensors).stored_grad) != use.expected:
                return "a .grad appeared, vanished or changed its layout"
        if changed := self.guards.first_failure():
            return f"{changed} changed"
        for number, edge in self.shared_edges.items():
            if tensors[number]._edge != edge:
                return "an argument no longer shares its history with another tensor"
        if self._would_alias(tensors):
            return "an argument or a .grad shares memory with another tensor that the step uses"
        return None

    def _found_grads(self, tensors: Sequence[Tensor]) -> dict[Slot, Storage]:
        grads = ((use.slot, use.leaf(tensors).stored_grad) for use in self._read_grads if use.slot)
        return {slot: grad._storage for slot, grad in grads if grad is not None}

    def _would_alias(self, tensors: Sequence[Tensor]) -> bool:
        """Whether this call has two names for something that the trace took to be two things."""
        if any(tensor._leaf in self.leaves for tensor in tensors):
            return True
        storages = self._found_grads(tensors)
        storages.update((slot, tensors[number]._storage) for slot, number in self.arguments.items())
        if not self._overwritten.isdisjoint(storages.values()):
            return True
        written = [storages[slot] for slot in self.program.written.intersection(storages)]
        if self._borrows or BorrowedStorage in map(type, storages.values()):
            everything = [*storages.values(), *filter(None, self._outside)]
            if overlap_unseen([*written, *filter(None, self._overwritten)], everything):
                return True
        counts = Counter(storages.values() if written else ())
        return any(storage in self._outside or counts[storage] > 1 for storage in written)

    def replay(self, tensors: Sequence[Tensor]) -> Any:
        storages = self._run(tensors)
        made = self._hand_over(tensors, storages)
        if self.history is not None:
            self.history.attach(made, tensors, self.program, storages)
        self.replays += 1
        return self.outputs.deliver(made, tensors)

    def _run(self, tensors: Sequence[Tensor]) -> dict[Slot, Any]:
        """Launch the step. Return the storages that stood for slots in this call."""
        program = self.program
        storages: dict[Slot, Any] = self._storages | self._found_grads(tensors)
        for leaf in (*self._promises, *(use.leaf(tensors) for use in self._replaced_grads)):
            leaf.held = None  # frees its buffer, unless the caller kept it
        program.run(
            {slot: tensors[number] for slot, number in self.arguments.items()},
            [storages[slot].pointer for slot in program.outside],
        )
        for slot, is_watched in self._written_outside:
            writes = storages[slot].writes
            writes.total += 1
            writes.watched += is_watched
        for slot, number in self.arguments.items():
            if slot in program.written:
                program.copy_back(slot, tensors[number])
                tensors[number]._storage.writes.total += 1
            if slot in self.counted:
                tensors[number]._count_write()
        return storages

    def _hand_over(self, tensors: Sequence[Tensor], storages: dict[Slot, Any]) -> list[Tensor]:
        """Gradients stay in the program's buffers. Results that callers may well keep are copied,
        since each buffer that is kept costs the next call a new capture.
        """
        program = self.program

        def tensor_at(place: Place, copies: bool) -> Tensor:
            slot, layout, offset = place
            if slot.origin is Origin.ARGUMENT:
                given = tensors[self.arguments[slot]]
                offset = (
                    given._offset * given.dtype.itemsize + place.byte
                ) // layout.dtype.itemsize
                return wrap(given._storage, layout, offset)
            if slot not in storages:
                storages[slot] = slot.storage or (copied(slot) if copies else program.storage(slot))
            return wrap(storages[slot], layout, offset)

        def copied(slot: Slot) -> Storage:
            storage = Storage(slot.backend, slot.nbytes, *slot.backend.allocate(slot.nbytes))
            slot.backend.copy(storage.pointer, program.address(slot), slot.nbytes)
            return storage

        for leaf, promise in self._promises.items():
            leaf.held = promise
        for use in self._replaced_grads:
            if use.result is not None:
                use.leaf(tensors).held = tensor_at(use.result, copies=False)
        return [tensor_at(x, x.slot.nbytes <= self.largest_copied) for x in self.outputs.made]
