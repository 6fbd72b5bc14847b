"""The data of a Tensor. Its methods are added one layer up, in `minifw._tensor`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Self

from minifw.core.backend import Backend
from minifw.core.layout import Layout
from minifw.core.state import state
from minifw.core.storage import Storage

if TYPE_CHECKING:
    from minifw._tensor import Tensor
    from minifw.core.tape import Edge, Leaf


class TensorBase:
    """A layout and an offset into a storage, and a place on the tape."""

    __slots__ = ("_base", "_base_edge", "_edge", "_layout", "_leaf", "_offset", "_storage")

    _concrete: ClassVar[type[Tensor]]  # the subclass that ops return

    _unwatched = False  # true of `.data`, whose writes do not count
    _borrows_leaf = False  # true of a saved leaf in backward, which has the original's `.grad`

    _storage: Storage
    _layout: Layout
    _offset: int  # in elements
    _edge: Edge | None  # where its gradient goes; read it through `_current_edge`
    _leaf: Leaf | None  # holds `.grad`
    _base: Tensor | None  # the tensor that this one is a view of, never itself a view
    _base_edge: Edge | None  # the base's edge when `_edge` was made

    @property
    def _pointer(self) -> int:
        if self._storage.owner is None and state.tracer is None:
            raise RuntimeError(
                "this tensor was kept from inside a compiled step, or given to another thread "
                "there, so it has no values. Return it from the step, and use it outside."
            )
        return self._storage.pointer + self._offset * self._layout.dtype.itemsize

    @property
    def _is_watched(self) -> bool:
        return not (self if self._base is None else self._base)._unwatched

    def _count_write(self) -> None:
        writes = self._storage.writes
        writes.total += 1
        writes.watched += self._is_watched

    def _current_edge(self) -> Edge | None:
        """A view's history is rebuilt on first use after a write has changed its base's."""
        base = self._base
        if base is not None and base._edge is not self._base_edge:
            self._base_edge = base._edge
            if base._storage.writes is self._storage.writes:
                self._edge = self._edge_through(base)
        return self._edge

    def _edge_through(self, base: Tensor) -> Edge | None:
        raise NotImplementedError

    def _as_own(self) -> Self:
        """For a result whose base nobody else has: a view would lose its hooks to a write."""
        self._base = self._base_edge = None
        return self

    def _alias(self, edge: Edge | None = None) -> Tensor:
        """The same elements with the given history."""
        return wrap(self._storage, self._layout, self._offset, edge)


def wrap(storage: Storage, layout: Layout, offset: int = 0, edge: Edge | None = None) -> Tensor:
    tensor = object.__new__(TensorBase._concrete)
    tensor._storage = storage
    tensor._layout = layout
    tensor._offset = offset
    tensor._edge = edge
    tensor._leaf = tensor._base = tensor._base_edge = None
    return tensor


def allocate(backend: Backend, layout: Layout) -> Tensor:
    nbytes = layout.nbytes
    if state.tracer is not None:
        return wrap(state.tracer.new_storage(backend, nbytes), layout)
    owner, pointer = backend.allocate(nbytes)
    return wrap(Storage(backend, nbytes, owner, pointer), layout)
