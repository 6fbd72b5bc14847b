"""Trading time for memory: a part of forward keeps only its inputs, and runs again in backward."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minifw import nn
from minifw._tensor import Tensor
from minifw.compiler.backward import CompiledBackward
from minifw.compiler.passes.history import exits_of, records_behind
from minifw.compiler.trees import Structure, flatten, unflatten
from minifw.core.backend import Backend
from minifw.core.engine import run_backward
from minifw.core.generator import Generator, default_generator
from minifw.core.layout import Layout
from minifw.core.missing import module_getattr
from minifw.core.state import Mode, state
from minifw.core.tape import Edge, Gradients, Record, Saved, next_sequence
from minifw.core.tensor_base import wrap
from minifw.ops.conversion import FRESH_COPY

__all__ = ["checkpoint", "checkpoint_sequential"]
__getattr__ = module_getattr(__name__)

CHANGED = (
    "checkpoint: the function did other work in backward than in forward. It must depend only on "
    "its arguments and on weights, modes and variables that stay the same until then."
)


class Draws:
    """Repeats the first run's random numbers, whatever other threads have drawn meanwhile.

    Eager mode notes each generator's seeds and call numbers. A trace has none, since each replay
    gets a new key, so there the draws themselves are kept.
    """

    def __init__(self) -> None:
        self.keys: list[Saved] = []
        self._numbers: list[int] = []
        self._is_eager = state.tracer is None and state.draw is None
        self._taken: dict[Generator, list[tuple[int, int]]] = {}

    def noted(self) -> Mode:
        outer_draw = state.draw or Generator._draw_anew
        outer_advance = state.advance or Generator._advance

        def draw(generator: Generator, backend: Backend) -> tuple[Tensor, int]:
            key, number = outer_draw(generator, backend)
            self.keys.append(Saved(key))
            self._numbers.append(number)
            return key, number

        def advance(generator: Generator, calls: int) -> tuple[int, int]:
            seed, first = outer_advance(generator, calls)
            self._taken.setdefault(generator, []).extend((seed, first + i) for i in range(calls))
            return seed, first

        return Mode(advance=advance) if self._is_eager else Mode(draw=draw)

    @contextlib.contextmanager
    def repeated(self, keys: Iterator[Tensor]) -> Iterator[None]:
        draws, before = zip(keys, self._numbers, strict=True), vars(default_generator).copy()
        taken = {generator: iter(each) for generator, each in self._taken.items()}

        def draw(generator: Generator, backend: Backend) -> tuple[Tensor, int]:
            if (same := next(draws, None)) is None:
                raise RuntimeError(CHANGED)
            return same

        def advance(generator: Generator, calls: int) -> tuple[int, int]:
            if generator not in taken:  # the function makes it anew
                return generator._advance(calls)
            same = list(itertools.islice(taken[generator], calls))
            if not same or same != [(same[0][0], same[0][1] + i) for i in range(calls)]:
                raise RuntimeError(CHANGED)
            return same[0]

        try:
            with Mode(draw=None, advance=advance) if self._is_eager else Mode(draw=draw):
                yield
        finally:
            if default_generator._keys is not before["_keys"]:  # the function has seeded it
                vars(default_generator).update(before)


class Call(NamedTuple):
    """All but the tensors that it takes to run the function again."""

    structure: Structure
    leaves: list[Any]  # with `Tensor` in each tensor's place
    modes: Mapping[str, Any]


def _step(record: Record) -> tuple[Any, ...]:
    """Its name, which of its inputs have history, and its switches, such as `training`."""
    switches = (value for value in (record.saved or {}).values() if type(value) in (bool, str))
    return record.name(), *map(bool, record.edges), *switches


class Outline(NamedTuple):
    """Enough of a run's history to tell whether another run did the same."""

    exits: frozenset[Edge]
    steps: list[tuple[Any, ...]]  # see `_step`
    is_traced: bool | None  # a trace has other records than eager mode; None if it is mixed

    @staticmethod
    def of(records: Sequence[Record], start: int, began: int) -> Outline:
        """`start` is the sequence number at which the first run began, and `began` this one's."""
        steps = list(map(_step, records))
        is_mixed = state.trace_dropped_at > began or CompiledBackward in map(type, records)
        is_traced = None if is_mixed else state.tracer is not None
        return Outline(frozenset(exits_of(records, start)), steps, is_traced)


class Checkpoint(Record):
    """Stands for the history that the function made, except the part that something still holds.

    Its edges lead to that part, whose hooks and other users thus see whole gradients, and to where
    the function's history began.
    """

    __slots__ = ("ctx", "draws", "function", "held", "outline", "outputs", "start")
    function: Callable[..., Any]
    ctx: Call
    draws: Draws
    outputs: list[int]  # which of the result's leaves it makes
    start: int  # the sequence number from which records were the function's
    outline: Outline
    held: dict[Record, int]  # with their positions in the outline

    def redirect(self, new: Mapping[Edge | None, Edge]) -> None:
        super().redirect(new)
        exits = frozenset(new.get(edge, edge) for edge in self.outline.exits)
        self.outline = self.outline._replace(exits=exits)

    def _run_again(self) -> list[Any]:
        call, saved = self.ctx, iter(self.unpack().values())
        leaves = [_apart(next(saved)) if leaf is Tensor else leaf for leaf in call.leaves]
        args, kwargs = unflatten(call.structure, iter(leaves))
        results: list[Any] = []
        with Mode(grad_enabled=True, **call.modes), self.draws.repeated(saved):
            flatten(self.function(*args, **kwargs), results)
        return results

    def _counterparts(self, results: Sequence[Any], began: int) -> dict[Record, Record]:
        """The second run's records for those that are held."""
        records = records_behind(list(_made(results, self.start).values()), self.start)
        first, second = self.outline, Outline.of(records, self.start, began)
        are_alike = first.is_traced is second.is_traced is not None
        if first.exits != second.exits or (are_alike and first.steps != second.steps):
            raise RuntimeError(CHANGED)
        if self.held and first.steps != second.steps:
            raise RuntimeError(
                "checkpoint: an inner value of the function is still held, and compile ran it in "
                "one way in forward and in another in backward. Detach that value, or put compile "
                "around the checkpoint instead of inside it."
            )
        return {record: records[position] for record, position in self.held.items()}

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        began = next_sequence()
        results = self._run_again()
        counterparts, edges = self._counterparts(results, began), filter(None, self.edges)
        ends = [(counterparts.get(record, record), output) for record, output in edges]
        pairs = zip(self.outputs, grads, strict=True)
        found = run_backward(
            [(results[index]._edge, grad) for index, grad in pairs if grad is not None],
            {edge for edge, need in zip(ends, needs, strict=True) if need},
            retain_graph=state.grad_enabled,
            create_graph=state.grad_enabled,
            stop={record for record, _ in ends},
        )
        return [found.get(edge) for edge in ends]


def _apart(tensor: Tensor) -> Tensor:
    """In a trace, a copy: the compiler would else merge the second run with the first.

    It keeps the strides, gaps and repeats too, since ops choose their work by them.
    """
    if state.tracer is None:
        return tensor
    layout = tensor._layout
    whole = layout if layout.is_dense else Layout.dense(layout.dtype, (layout.extent,))
    copy = FRESH_COPY(wrap(tensor._storage, whole, tensor._offset), layout=whole)
    return wrap(copy._storage, layout, edge=tensor._edge)


def _made(leaves: Sequence[Any], start: int) -> dict[int, Edge]:
    """The history of each result to which the function gave one."""
    edges = ((i, x._current_edge()) for i, x in enumerate(leaves) if isinstance(x, Tensor))
    return {index: edge for index, edge in edges if edge and edge[0].sequence > start}


class _Link(NamedTuple):
    """An edge that does not keep the function's history alive."""

    user: weakref.ref[Record] | None  # None for a result
    record: weakref.ref[Record]
    output: int
    layout: Layout


def _cut(record: Checkpoint, results: Sequence[Any]) -> tuple[list[_Link], list[Any], list[Record]]:
    """Give the results `record` as their history. Return the old history's links, its records as
    weak references, and those of them that must live on for their hooks.
    """
    made = _made(results, record.start)
    records = records_behind(list(made.values()), record.start)
    record.outline = Outline.of(records, record.start, record.start)
    links = [
        _Link(weakref.ref(user), weakref.ref(edge[0]), edge[1], layout)
        for user in records
        for edge, layout in zip(user.edges, user.layouts, strict=True)
        if edge is not None
    ]
    # A result that another depends on keeps its history, so that its gradient arrives whole.
    inner = {edge for user in records for edge in user.edges}
    firsts = {id(results[i]): i for i, edge in reversed(made.items()) if edge not in inner}
    record.outputs = [i for i in firsts.values() if not made[i][0].hooks]
    record.output_count = len(record.outputs)
    for output, index in enumerate(record.outputs):
        tensor, (last, own_output) = results[index], made[index]
        links.append(_Link(None, weakref.ref(last), own_output, tensor._layout))
        if tensor._base is not None:  # no longer a view, so a write must not reach what it viewed
            tensor._become(tensor.detach().clone())
        tensor._edge = record, output
    return links, list(map(weakref.ref, records)), [each for each in records if each.hooks]


def _take_over(record: Checkpoint, results: Sequence[Any]) -> None:
    links, records, _hooked = _cut(record, results)
    record.held = {held: position for position, each in enumerate(records) if (held := each())}
    ends = {
        (end, link.output): link.layout
        for link in links
        if (end := link.record()) and not (link.user and link.user())
    }
    record.edges, record.layouts = list(ends), list(ends.values())
    record.sequence = next_sequence()


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, whose inner values are computed again in backward, not kept.

    The second run draws the same random numbers, under the same autocast. An inner value that is
    still held, or has a hook, keeps its history. The four options change nothing.
    """
    if not state.grad_enabled:
        return function(*args, **kwargs)
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    saved = [Saved(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    places = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    modes = {"autocast": state.autocast, "default_devices": state.default_devices}
    record = Checkpoint((), ())
    record.function, record.ctx, record.draws = function, Call(structure, places, modes), Draws()
    record.start = record.sequence
    results: list[Any] = []
    with record.draws.noted():
        result = function(*args, **kwargs)
    flatten(result, results)
    record.saved = dict(enumerate(saved + record.draws.keys))
    _take_over(record, results)
    return result


def checkpoint_sequential(
    functions: nn.Sequential | Sequence[Callable[..., Any]],
    segments: int,
    input: Any,
    **options: Any,
) -> Any:
    """Run layers in `segments` equal parts, and checkpoint all but the last."""
    layers = list(functions)
    if not 0 < segments <= len(layers):
        raise ValueError(f"checkpoint_sequential: {len(layers)} layers make no {segments} parts.")
    size = len(layers) // segments
    for start in range(0, size * (segments - 1), size):
        part = functools.partial(_in_turn, layers[start : start + size])
        input = checkpoint(part, input, **options)
    return _in_turn(layers[size * (segments - 1) :], input)


def _in_turn(layers: Sequence[Callable[..., Any]], input: Any) -> Any:
    for layer in layers:
        input = layer(input)
    return input
