"""Elementwise work as a value, and the small tracer that gets one from a Python function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from minifw.core import host
from minifw.core.backend import Backend
from minifw.core.dtypes import Array
from minifw.core.formula import Formula, Operand, Step
from minifw.core.layout import Layout
from minifw.core.op import Op, describe
from minifw.core.state import Mode, state
from minifw.core.storage import Storage
from minifw.core.tape import Edge, Record
from minifw.core.tensor_base import TensorBase, allocate
from minifw.ops.elementwise import Elementwise

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Operation(NamedTuple):
    op: Elementwise
    sources: tuple[int, ...]  # these count the expression's inputs, then its operations
    tracked: tuple[bool, ...]  # per operand, whether a gradient flows back to it
    layout: Layout

    def operands(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip((values[source] for source in self.sources), self.tracked, strict=True)
        return [x._alias() if isinstance(x, TensorBase) and not flows else x for x, flows in pairs]


class Expression(NamedTuple):
    """Numbers are inputs, like tensors. So equal work is equal here, whatever function did it."""

    backend: Backend
    inputs: tuple[Any, ...]  # each a Layout, or the type of a number
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]  # numbered like the sources; they are equal in shape

    @property
    def layouts(self) -> list[Any]:
        return [*self.inputs, *(operation.layout for operation in self.operations)]

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, then every operation's result, by calling the ops."""
        values = list(inputs)
        for operation in self.operations:
            out = [allocate(self.backend, operation.layout)]
            values += operation.op.apply(operation.operands(values), {}, out, tapes_out=True)
        return values


@functools.lru_cache(1024)
def formula_of(expression: Expression) -> Formula:
    layouts, count = expression.layouts, len(expression.inputs)
    steps: list[Step] = []
    places = list(range(count))  # of each value in the formula
    for op, sources, _, layout in expression.operations:
        steps.append(op.step([layouts[x] for x in sources], [places[x] for x in sources]))
        if steps[-1].result is not layout.dtype:  # storing it would have converted it
            operand = Operand("x", count + len(steps) - 1, layout.dtype)
            steps.append(Step("x", (operand,), layout.dtype))
        places.append(count + len(steps) - 1)
    return Formula(tuple(steps), tuple(places[output] for output in expression.outputs))


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(
        f"fusion_group: fn may only do real elementwise work, but {reason}. Do that outside fn, or "
        "use minifw.compile, which fuses what it can."
    )


class Unwritten(Storage):
    """What an op returns during the trace. It never gets memory, and afterwards has no device."""

    __slots__ = ()

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(
            "fusion_group: this tensor was kept from inside fn, so it has no values. "
            "Return it from fn instead."
        )


class Call(NamedTuple):
    op: Elementwise
    operands: list[Any]  # each an Unwritten, a real tensor or a number
    tracked: tuple[bool, ...]
    layout: Layout
    edge: Edge | None


class ExpressionTracer:
    """See `core.state.Tracer`. The tape runs as usual, and shows where gradients flow."""

    def __init__(self) -> None:
        self._outer = state.tracer
        self._storages: list[Unwritten] = []
        self._calls: dict[Storage, Call] = {}

    def run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        with Mode(tracer=self):
            result = function(*inputs)
        if any(call.edge and call.edge[0].hooks for call in self._calls.values()):
            refuse("it puts a hook on a value that it computed, or retains its gradient")
        return result

    def close(self) -> None:
        for storage in self._storages:
            del storage.backend

    def source_of(self, value: Any) -> Any:
        """The Unwritten behind a tensor that the function computed. Anything else is itself."""
        if not isinstance(value, TensorBase) or type(value._storage) is not Unwritten:
            return value
        call = self._calls.get(value._storage)
        if call is None:
            refuse("it uses a tensor that it has not filled")
        if value._base is not None or (value._layout, value._offset) != (call.layout, 0):
            refuse("it takes a view of a value that it computed")
        if value._current_edge() not in (None, call.edge):
            refuse("it gives a value a history of its own, as an autograd.Function does")
        return value._storage

    def expression(self, results: Sequence[Storage]) -> tuple[Expression, list[Any]]:
        """The work that leads to `results`, and its inputs."""
        live = set(results)
        for storage, call in reversed(self._calls.items()):
            if storage in live:
                live.update(x for x in call.operands if type(x) is Unwritten)
        calls = {storage: call for storage, call in self._calls.items() if storage in live}

        def key(storage: Storage, position: int, operand: Any) -> Any:
            """Each use of a number is an input, so that equal numbers change nothing."""
            return id(operand) if isinstance(operand, TensorBase | Storage) else (storage, position)

        inputs = {
            key(storage, position, operand): operand
            for storage, call in calls.items()
            for position, operand in enumerate(call.operands)
            if type(operand) is not Unwritten
        }
        numbers = {each: number for number, each in enumerate([*inputs, *map(id, calls)])}
        operations = []
        for storage, (op, operands, tracked, layout, _) in calls.items():
            sources = tuple(numbers[key(storage, *numbered)] for numbered in enumerate(operands))
            operations.append(Operation(op, sources, tracked, layout))
        described = tuple(map(describe, inputs.values()))
        outputs = tuple(numbers[id(result)] for result in results)
        expression = Expression(results[0].backend, described, tuple(operations), outputs)
        return expression, list(inputs.values())

    # What core calls

    def new_storage(self, backend: Backend, nbytes: int) -> Storage:
        self._storages.append(Unwritten(backend, nbytes))
        return self._storages[-1]

    def record(
        self,
        op: Op,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        settings: Mapping[str, Any],
        record: Record | None,
    ) -> None:
        if not isinstance(op, Elementwise):
            refuse(f"it calls {op.name}")
        (out,) = outputs
        if any(isinstance(x, TensorBase) and x._layout.dtype.is_complex for x in (*inputs, out)):
            refuse("it computes with complex numbers")  # their gradient rules take views
        is_new = type(out._storage) is Unwritten and out._storage not in self._calls
        if not is_new or out._base is not None:
            refuse("it writes in place")
        edges = record.edges if record else [None] * len(inputs)
        tracked = tuple(edge is not None for edge in edges)
        operands = list(map(self.source_of, inputs))
        edge = out._edge if record else None
        self._calls[out._storage] = Call(op, operands, tracked, out._layout, edge)

    def feed(self, backend: Backend, read: Callable[[], Array]) -> Tensor:
        with Mode(tracer=self._outer):
            return host.feed(backend, read)

    def pin(self, storage: Storage) -> None:
        if self._outer is not None and type(storage) is not Unwritten:
            self._outer.pin(storage)

    def draw(self, *arguments: Any) -> NoReturn:
        refuse("it draws random numbers")

    def touch_grad(self, *arguments: Any, reads: bool) -> NoReturn:
        refuse("it uses a .grad")

    def before_backward(self, *arguments: Any) -> NoReturn:
        refuse("it calls backward")

    def interrupt(self, reason: str) -> NoReturn:
        refuse(reason)
