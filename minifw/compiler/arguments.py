"""A call's arguments: the key that selects a recording, and how tensors enter a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from minifw._tensor import Tensor
from minifw.compiler.graph import Origin, Slot
from minifw.compiler.guards import ATOMS, identity_of
from minifw.compiler.passes.patterns import pass_through
from minifw.compiler.tracer import Tracer
from minifw.compiler.trees import flatten
from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT
from minifw.core.op import OpRecord
from minifw.core.state import Mode, state
from minifw.core.storage import Storage


class Arguments:
    """Tensors are copied into a replay, so any of the same layout will do. Those in a `pinned`
    storage are used where they are, as weights are: the step also reaches them some other way.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], pinned: Container[Storage]):
        self.args, self.kwargs = args, kwargs
        self.leaves: list[Any] = []
        self.structure = flatten((args, kwargs), self.leaves)
        self.tensors: list[Tensor] = []  # each once
        self.objects: list[Any] = []  # the rest that guards must look into
        numbers: dict[int, int] = {}
        described: list[Any] = []
        for leaf in self.leaves:
            if isinstance(leaf, Tensor) and _can_be_copied(leaf, pinned):
                number = numbers.setdefault(id(leaf), len(numbers))
                if number == len(self.tensors):
                    self.tensors.append(leaf)
                history = leaf.requires_grad, leaf.is_leaf
                described.append((number, leaf._layout, leaf._storage.backend.device, history))
            else:
                described.append(identity_of(leaf))
                if not isinstance(leaf, ATOMS):
                    self.objects.append(leaf)
        modes = state.grad_enabled, *state.autocast.items()
        self.key = self.structure, modes, *described

    def difference(self, key: tuple[Any, ...]) -> str:
        """How these arguments differ from those that had `key`."""
        if key[0] != self.structure:
            return "the arguments' structure changed"
        if key[1] != self.key[1]:
            return "grad mode or autocast changed"
        index = next(i for i, old in enumerate(key[2:]) if old != self.key[2 + i])
        leaf = self.leaves[index]
        if isinstance(leaf, Tensor):
            facts = f"shape {tuple(leaf.shape)}, strides {leaf.stride()}, {leaf.dtype}"
            return f"argument {index} is another kind of tensor ({facts})"
        return f"argument {index} changed to {leaf!r:.60}; pass a changing number as a tensor"

    def were_restructured(self) -> bool:
        leaves: list[Any] = []
        structure = flatten((self.args, self.kwargs), leaves)
        return structure != self.structure or [*map(id, leaves)] != [*map(id, self.leaves)]


def _can_be_copied(tensor: Tensor, pinned: Container[Storage]) -> bool:
    if (
        type(tensor) is not Tensor
        or tensor._storage in pinned
        or (tensor._leaf and tensor._leaf.hooks)
    ):
        return False
    # Attention chooses its path by alignment, which a copy would change.
    return tensor._layout.dtype not in dtypes.HALVES or tensor._pointer % ALIGNMENT == 0


class Disguise:
    """While a step is traced, an argument has a Storage and a record of its own, over the same
    memory and history. That tells its uses from those of anything that it is a view of.
    """

    def __init__(self, tensor: Tensor, tracer: Tracer) -> None:
        self.tensor = tensor
        self.leaf = tensor._own_leaf()
        self._real = real = tensor._storage
        self._edge, self._base = tensor._current_edge(), tensor._base
        self._place = tensor._layout, tensor._offset
        storage = Storage(real.backend, real.nbytes, real.owner, real.pointer)
        span = tensor._layout.nbytes, real.writes, storage, tensor._pointer - real.pointer
        self.slot = Slot(Origin.ARGUMENT, real.backend, *span)
        tracer.adopt(storage, self.slot)
        self.edge = self._edge
        if not tensor.is_leaf:
            record = OpRecord((), ())
            record.sequence = -record.sequence  # older than the trace, as what lies behind it is
            pass_through(record, self._edge, tensor._layout)
            self.edge = (record, 0)
        self.was_changed = False

    @contextlib.contextmanager
    def worn(self) -> Iterator[None]:
        tensor, storage = self.tensor, self.slot.storage
        assert storage is not None
        tensor._storage, tensor._edge, tensor._base = storage, self.edge, None
        try:
            yield
        finally:
            moved = (tensor._storage, tensor._layout, tensor._offset) != (storage, *self._place)
            self.was_changed = moved or tensor._edge is not self.edge
            if tensor._edge is self.edge:
                tensor._edge = self._edge
            if tensor._storage is storage:
                tensor._storage = self._real
            if not self.was_changed:
                tensor._base = self._base

    def pass_on_history(self) -> None:
        """After an eager run: tell the argument's base of a differentiable write to it."""
        tensor, written = self.tensor, self.tensor._alias(self.tensor._edge)
        if self.was_changed and self._base is not None and not tensor.is_leaf:
            tensor._edge, tensor._base, version = self._edge, self._base, self._real.writes[0]
            with Mode(grad_enabled=True):
                tensor.copy_(written)
            self._real.writes[0] = version
