"""A call's arguments: the key that selects a recording, and how tensors enter a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from minifw._tensor import Tensor
from minifw.compiler.guards import ATOMS, identity_of
from minifw.compiler.places import Origin, Slot
from minifw.compiler.reach import is_plain
from minifw.compiler.tracer import Tracer
from minifw.compiler.trees import flatten
from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT
from minifw.core.state import process, state, strided
from minifw.core.storage import Storage
from minifw.core.tape import Edge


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
        sharers: dict[Edge, int] = {}  # a saved tensor comes back as another, with the same history
        described: list[Any] = []
        for leaf in self.leaves:
            if isinstance(leaf, Tensor) and _can_be_copied(leaf, pinned):
                number = numbers.setdefault(id(leaf), len(numbers))
                if number == len(self.tensors):
                    self.tensors.append(leaf)
                edge = leaf._current_edge()
                hooks = edge and (bool(edge[0].hooks), "_retainer" in vars(leaf))
                first = edge and sharers.setdefault(edge, number)
                history = first, hooks, leaf.is_leaf, leaf._is_watched
                described.append((number, leaf._layout, leaf._storage.backend.device, history))
            else:
                described.append(identity_of(leaf))
                if not is_plain(leaf):
                    self.objects.append(leaf)
        self.key = self.structure, current_modes(), *described

    def difference(self, key: tuple[Any, ...]) -> str:
        """How these arguments differ from those that had `key`."""
        if key[0] != self.structure:
            return "the arguments' structure changed"
        if key[1] != self.key[1]:
            return "grad mode, autocast, the default device or a switch in minifw.backends changed"
        index = next(i for i, old in enumerate(key[2:]) if old != self.key[2 + i])
        leaf = self.leaves[index]
        if isinstance(leaf, Tensor) and not any(leaf is tensor for tensor in self.tensors):
            why = "is a Parameter, has hooks or attributes, is misaligned or shares memory"
            return f"argument {index} is a new tensor that cannot be copied in: it {why}"
        if isinstance(leaf, Tensor):
            facts = f"shape {tuple(leaf.shape)}, strides {leaf.stride()}, {leaf.dtype}"
            return f"argument {index} is another kind of tensor ({facts})"
        if isinstance(leaf, ATOMS):
            return f"argument {index} changed to {leaf!r:.60}; pass a changing number as a tensor"
        return f"argument {index} is another {type(leaf).__name__}; pass a tuple, dict or dataclass"

    def were_restructured(self) -> bool:
        leaves: list[Any] = []
        structure = flatten((self.args, self.kwargs), leaves)
        return structure != self.structure or [*map(id, leaves)] != [*map(id, self.leaves)]


def current_modes() -> tuple[Any, ...]:
    switches = strided._values(), process.numerics, process.gpu_index, state.default_devices[-1]
    return state.grad_enabled, (*switches, process.group), *state.autocast.items()


def has_attributes(tensor: Tensor) -> bool:
    """Whether the user has set any on it."""
    return any(not name.startswith("_") for name in vars(tensor))


def _can_be_copied(tensor: Tensor, pinned: Container[Storage]) -> bool:
    if type(tensor) is not Tensor or tensor._storage in pinned or has_attributes(tensor):
        return False
    if tensor._leaf is not None and tensor._leaf.hooks:
        return False
    # Attention chooses its path by alignment, which a copy would change.
    return tensor._layout.dtype not in dtypes.HALVES or tensor._pointer % ALIGNMENT == 0


class Disguise:
    """While a step is traced, an argument has a Storage of its own, over the same memory. That
    tells its uses from those of anything that it is a view of.

    It keeps its history and its base, so a dropped trace leaves the tape as eager mode does.
    """

    def __init__(self, tensor: Tensor, tracer: Tracer) -> None:
        self.tensor = tensor
        self.leaf, self.edge = tensor._own_leaf(), tensor._current_edge()
        self._real = real = tensor._storage
        self._storage = storage = Storage(real.backend, real.nbytes, real.owner, real.pointer)
        self.slot = Slot(
            origin=Origin.ARGUMENT,
            backend=real.backend,
            nbytes=tensor._layout.nbytes,
            writes=real.writes,
            storage=storage,
            first_byte=tensor._pointer - real.pointer,
        )
        tracer.adopt(storage, self.slot)
        self.was_changed = False

    def _facts(self) -> tuple[Any, ...]:
        """What a replay could not change."""
        tensor = self.tensor
        edge = tensor._current_edge()
        place = tensor._storage, tensor._layout, tensor._offset
        return place, edge, edge and edge[0].hooks, has_attributes(tensor)

    @contextlib.contextmanager
    def worn(self) -> Iterator[None]:
        self.tensor._storage = self._storage
        before = self._facts()
        try:
            yield
        finally:
            self.was_changed = self._facts() != before
            if self.tensor._storage is self._storage:
                self.tensor._storage = self._real

    def let_go(self) -> None:
        """A recording holds the slot, which must not keep the argument's memory alive."""
        self._storage.owner = None
