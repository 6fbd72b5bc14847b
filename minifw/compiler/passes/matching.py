"""What a pattern pass works with: looking at nodes, and putting a fused op in their place.

The old results' records are redirected to the fused op's. The inner nodes stay until dead-code
removal, so a user that the step has not come to yet is still served.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from minifw._tensor import Tensor
from minifw.compiler.graph import Node, strong
from minifw.compiler.passes.history import Ancestor, ancestors, pass_through
from minifw.compiler.places import Place, rearranged, steps_of
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.op import OpRecord
from minifw.core.state import Mode
from minifw.core.tape import Record

if TYPE_CHECKING:
    from minifw.compiler.tracer import Tracer

ANOTHER_USER = "its result has another user"
DETACHED = "its result is detached, or has another history"
WATCHED = "a hook, autograd.grad or retain_graph may want its result's gradient"
WRITTEN = "its result is written in place"


def rearrange(twin: Tensor, whole: Layout, view: Layout) -> Tensor:
    """`places.rearranged` for a tensor, by views whose gradients are views too."""
    in_order = twin.permute(whole.order).reshape(view.permuted(view.order).shape)
    return in_order.permute([view.order.index(dim) for dim in range(view.ndim)])


class Match:
    """Given to `Pass.rewrite`. The methods with an underscore serve the built-in passes only."""

    def __init__(
        self,
        tracer: Tracer,
        name: str,
        running: Collection[Node] | None,
        watched: Collection[Record],
    ) -> None:
        self._tracer, self._graph = tracer, tracer.graph
        self._name, self._watched = name, watched
        self._running = running  # what the next backward reaches; None if the caller decides
        self._misses: list[tuple[Node, str]] = []
        self._added: list[Node] = []

    # Looking

    def inputs(self, node: Node) -> list[Any]:
        """A node's inputs: tensors with their history but no values, numbers and Nones."""
        return self._tracer.tensors_at(node.inputs, list(map(strong, node.input_edges)))

    def constant(self, node: Node, index: int) -> Array | None:
        """The values of an input that is the same at every call. A guard then keeps it so."""
        place = node.inputs[index]
        if type(place) is not Place or strong(node.input_edges[index]):
            return None
        return self._tracer.constants.value(place, node)

    def producer(
        self, node: Node, index: int, fits: str | Callable[[Node], bool], *, shared: bool = False
    ) -> Node | None:
        """The node that made an input, if it `fits` and nothing stops it from joining `node`.

        `fits` is an op's name or a test. The result of a `shared` node may have other users.
        """
        found = self._viewed_producer(node, index, fits, shared=shared)
        if found and steps_of(found.outputs[0].layout) != steps_of(node.inputs[index].layout):
            self.miss(found, "its result is read through a view")
            return None
        return found

    def miss(self, node: Node, reason: str) -> None:
        """Have `explain()` say why `node` is left alone."""
        entry = node, f"{self._name}: {node.name} at {node.line} is left alone: {reason}"
        if entry not in self._misses:
            self._misses.append(entry)

    def _number(self, node: Node, index: int) -> float | None:
        """An input that is a number, or a constant tensor of no dimensions."""
        value = node.inputs[index]
        if type(value) is Place:
            value = None if value.layout.ndim else self.constant(node, index)
        return None if value is None else float(value)

    def _maker(self, node: Node, index: int) -> Node | None:
        """The node whose first output an input is all of, in any view. Nothing else is checked."""
        place = node.inputs[index]
        if type(place) is not Place or not (place.fills_slot and place.layout.numel):
            return None
        earlier = (x for x in self._graph.writers[place.slot] if x.position < node.position)
        found = min(earlier, key=lambda writer: writer.position, default=None)
        if found is None or found.is_settled or found.outputs[0] is None:
            return None
        made = found.outputs[0]
        is_same = made.slot is place.slot and made.layout.dtype is place.layout.dtype
        return found if is_same and made.fills_slot else None

    def _viewed_producer(
        self, node: Node, index: int, fits: str | Callable[[Node], bool], *, shared: bool = False
    ) -> Node | None:
        """As `producer`, but the input may be any rearrangement of the result."""
        found = self._maker(node, index)
        if found is None or not (found.name == fits if isinstance(fits, str) else fits(found)):
            return None
        if not self._is_clear([found, node], [node, found] if shared else [node], partial=True):
            return None
        return found

    def _whole(self, reads: Sequence[tuple[Node, int]], place: Place) -> Tensor | None:
        """The tensor at `place`, of which these inputs are views that cover it between them."""
        lines = [list(self._ancestors(node, index)) for node, index in reads]
        if not any(line[0].edge for line in lines):
            whole: Tensor = self._tracer.tensors_at([place])[0]
            return whole
        for edge, layout in lines[0]:
            same = layout.dtype is place.layout.dtype and rearranged(layout, layout, place.layout)
            if not (edge and same and steps_of(same) == steps_of(place.layout)):
                continue
            edges = [[ancestor.edge for ancestor in line] for line in lines]
            if not all(edge in line for line in edges):
                continue
            skipped = (x[0] for line in edges for x in line[: line.index(edge)] if x)
            if any(map(self._is_watched, skipped)):
                self.miss(reads[0][0], "a hook or autograd.grad may want an input's gradient")
                return None
            (whole,) = self._tracer.tensors_at([place._replace(layout=layout)], [edge])
            with Mode(grad_enabled=True):
                return rearrange(whole, layout, place.layout)
        self.miss(reads[0][0], "an input is detached, or has another history")
        return None

    # Judging

    def _ancestors(self, node: Node, index: int) -> Iterator[Ancestor]:
        edge, layout = strong(node.input_edges[index]), node.inputs[index].layout
        return ancestors(edge, layout, self._tracer.first_sequence)

    def _is_watched(self, record: Record) -> bool:
        return bool(record.hooks) or record in self._watched

    def _is_clear(
        self, nodes: Collection[Node], results: Sequence[Node], *, partial: bool = False
    ) -> bool:
        """Whether one op could stand for `nodes`. If not, say why. `results[0]` is the last.

        A `partial` match may still grow, and what it does not hold yet is judged later.
        """
        for node in sorted(nodes, key=lambda node: node.position):
            reason = next(self._obstacles(node, nodes, results, partial), None)
            if reason is not None:
                self.miss(node, reason)
                return False
        return True

    def _obstacles(
        self, node: Node, nodes: Collection[Node], results: Sequence[Node], partial: bool
    ) -> Iterator[str]:
        graph, last, record = self._graph, results[0], node.record
        if not graph.is_pure(node) or any(
            x.is_stale for x in (record.saved_tensors() if record else ())
        ):
            yield WRITTEN
        # The fused op may save an input for backward that the old ones did not.
        until = None if last.record else last
        if any(graph.is_written(x.slot, node, until) for x in node.reads):
            yield "an input is written in place afterwards"
        if node in results and not partial:
            names = zip(node.op.outputs[1:], node.outputs[1:], strict=False)
            if any(
                x and (name not in node.op.statistics or graph.readers[x.slot]) for name, x in names
            ):
                yield "it has several results"
        if node is last:
            return
        if node.tape and not record and any(result.record for result in results):
            yield DETACHED  # nothing holds its record any more
        slots = {place.slot for place in node.writes}
        users = {x for slot in slots for x in graph.readers[slot] if not x.is_replaced}
        reads = [
            (user, index)
            for user in users.intersection(nodes)
            for index, x in enumerate(user.inputs)
            if type(x) is Place and x.slot in slots
        ]
        for user, index in reads:
            records = [x.edge and x.edge[0] for x in self._ancestors(user, index)]
            if records[-1] is not record or user.grad_enabled != node.grad_enabled:
                yield DETACHED
            if any(x and self._is_watched(x) for x in records):
                yield WATCHED
        if node in results:
            if record and self._running is not None and node not in self._running:
                yield "this backward does not reach it, and a later one may"
            # Those who use it before the match ends have to wait for the fused op.
            if not (partial or graph.can_wait(graph.dependents([node], before=last), until=last)):
                yield ANOTHER_USER
        elif users.difference(nodes) or slots & graph.results or (partial and len(reads) > 1):
            yield ANOTHER_USER

    # Replacing

    def replace(
        self, nodes: Collection[Node], fused: Callable[[], Any], shared: Sequence[Node] = ()
    ) -> bool:
        """Let `fused()` stand for `nodes`, unless that is unsafe. Return whether it does.

        `fused` calls ordinary ops on `inputs`. It returns the last node's result, or with `shared`
        nodes, a sequence of that and then theirs.
        """
        graph, nodes = self._graph, {*nodes, *shared}
        results = [max(nodes, key=lambda node: node.position), *shared]
        if not self._is_clear(nodes, results):
            return False
        early = graph.dependents(shared, before=results[0])
        with self._tracer.recording_at(results[0]) as added:
            tensors: list[Tensor] = []
            for old, tensor in zip(results, fused() if shared else [fused()], strict=True):
                self._check_result(tensor, old)
                is_taken = any(tensor._storage is x._storage for x in tensors)
                is_ready = self._is_stored_like(tensor, old, added) and not is_taken
                tensors.append(tensor if is_ready else tensor._copied_as(old.outputs[0].layout))
        unready = {place.slot for node in (*shared, *early) for place in node.writes}
        if any(place.slot in unready for node in added for place in node.reads):
            self.miss(shared[0], "the fused op would need its own result")
            for node in added:
                graph.remove(node)
            return False
        for node in nodes:
            node.is_settled = node.is_replaced = True
        for old, tensor in zip(results, tensors, strict=True):
            graph.remove(old)
            self._take_over(old, tensor, added)
        graph.delay([*added, *early], after=results[0])
        self._added += added
        return True

    def _check_result(self, tensor: Tensor, old: Node) -> None:
        layout = old.outputs[0].layout
        if tensor.shape != layout.shape or (old.record and not tensor.requires_grad):
            raise RuntimeError(
                f"pass {self._name}: {old.name} at {old.line} gives shape {layout.shape}"
                f"{' with history' if old.record else ''}, but its replacement does not: it has "
                f"shape {tuple(tensor.shape)} and requires_grad={tensor.requires_grad}."
            )

    def _is_stored_like(self, tensor: Tensor, old: Node, added: list[Node]) -> bool:
        """Whether it fills a slot that the fused op made, with the old result's layout."""
        place, layout = self._tracer.place_of(tensor), old.outputs[0].layout
        is_own = self._graph.producer(place.slot) in added and place.fills_slot
        is_alike = place.layout.dtype is layout.dtype and steps_of(place.layout) == steps_of(layout)
        return is_own and is_alike

    def _take_over(self, old: Node, tensor: Tensor, added: list[Node]) -> None:
        place, slots = old.outputs[0], self._tracer.slots
        self._graph.redirect(added, slots[tensor._storage], place.slot)
        slots[tensor._storage] = place.slot
        if isinstance(record := old.record, OpRecord):
            pass_through(record, tensor._edge, place.layout)
