"""Ops whose gradient the user writes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from minifw._tensor import Tensor
from minifw.core.layout import broadcast_shapes
from minifw.core.op import describe
from minifw.core.state import Mode, state
from minifw.core.tape import Edge, Gradients, Record, Saved


class FunctionCtx:
    """Carries values from `forward` to `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: Sequence[Tensor | None] = ()
        self._parameters: dict[int, Tensor] = {}  # by position: users keep attributes on them
        self._dirty: Sequence[Tensor] = ()
        self._constant: Sequence[Tensor] = ()
        self._materialize = True
        self._record: weakref.ref[Record] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        if not all(isinstance(x, Tensor | None) for x in tensors):
            raise TypeError("save_for_backward takes tensors. Set other values as ctx attributes.")
        self._to_save = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare inputs that `forward` changed in place. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None instead of zeros for an unused output."""
        self._materialize = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if not (record := self._record and self._record()):
            return tuple(self._to_save)
        saved = record.unpack()
        for position, parameter in self._parameters.items():
            if _place_of(parameter) == _place_of(saved[position]):  # `.data =` may have moved it
                saved[position] = parameter
        return tuple(saved.values())


class FunctionRecord(Record):
    __slots__ = ("ctx", "function", "results")
    ctx: FunctionCtx
    function: type[Function]
    results: list[Any]  # the shape, dtype and device of each tensor output

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        if self.ctx._materialize:
            some = next(grad for grad in grads if grad is not None)
            grads = [
                some.new_zeros(like[0], dtype=like[1], device=like[2])
                if grad is None and like
                else grad
                for grad, like in zip(grads, self.results, strict=True)
            ]
        returned = self.function.backward(self.ctx, *grads)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) < len(needs) or any(x is not None for x in results[len(needs) :]):
            raise RuntimeError(
                f"{self.name()} returned {len(results)} gradients for {len(needs)} inputs. "
                "Return one per input of forward, and None where there is none."
            )
        for index, (result, layout) in enumerate(zip(results, self.layouts, strict=False)):
            if result is None or not needs[index]:
                continue
            if not isinstance(result, Tensor):
                raise TypeError(f"{self.name()} returned {result!r} as gradient {index}.")
            if broadcast_shapes(self.name(), result.shape, layout.shape) != result.shape:
                raise RuntimeError(
                    f"{self.name()} returned an invalid gradient at index {index}: "
                    f"got shape {tuple(result.shape)}, but the input has {layout.shape}."
                )
        return results[: len(needs)]


class Function:
    """Subclass it with static `forward(ctx, ...)` and `backward(ctx, grad)`, and call `apply`.

    With a static `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`.
    """

    setup_context: Any = None

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function must define forward.")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("a Function must define backward to be differentiated.")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        edges = [x._current_edge() if isinstance(x, Tensor) else None for x in args]
        ctx = FunctionCtx(tuple(edge is not None for edge in edges))
        with Mode(grad_enabled=False):
            if cls.setup_context is None:
                result = cls.forward(ctx, *args)
            else:
                result = cls.forward(*args)
                cls.setup_context(ctx, args, result)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if state.grad_enabled and any(edges):
            outputs = cls._taped(ctx, args, edges, outputs)
        else:
            outputs = [x if _among(x, ctx._dirty) else _without_history(x) for x in outputs]
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    @classmethod
    def _taped(
        cls, ctx: FunctionCtx, args: Sequence[Any], edges: Sequence[Edge | None], outputs: list[Any]
    ) -> list[Any]:
        record = FunctionRecord(edges, [describe(x) for x in args], len(outputs))
        record.function, record.ctx = cls, ctx
        record.results = [isinstance(x, Tensor) and (x.shape, x.dtype, x.device) for x in outputs]
        tracked = {
            id(x): index
            for index, x in enumerate(outputs)
            if isinstance(x, Tensor) and x.dtype.is_differentiable and not _among(x, ctx._constant)
        }
        record.saved = {}
        for position, x in enumerate(ctx._to_save):
            # An input that is returned unchanged is saved as the input.
            is_input = _among(x, args) and not _among(x, ctx._dirty)
            output = None if is_input else tracked.get(id(x))
            record.saved[position] = None if x is None else Saved(x, output)
            if x is not None and output is None and x.is_leaf and type(x) is not Tensor:
                ctx._parameters[position] = x
        for index, x in enumerate(outputs):
            if id(x) in tracked and _among(x, ctx._dirty):
                _note_write(x, (record, index))
            elif id(x) in tracked:
                outputs[index] = _with_own_memory(x, args)._alias((record, index))
            else:
                outputs[index] = _without_history(x)
        ctx._record, ctx._to_save, ctx._dirty, ctx._constant = weakref.ref(record), (), (), ()
        return outputs


def _among(value: Any, values: Sequence[Any]) -> bool:
    return any(value is other for other in values)


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor._storage, tensor._layout, tensor._offset


def _without_history(output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) and output.requires_grad else output


def _with_own_memory(output: Tensor, inputs: Sequence[Any]) -> Tensor:
    """The tape knows no such view, so a later write to it would change an input unnoticed."""
    is_view = any(isinstance(x, Tensor) and x._storage is output._storage for x in inputs)
    return output.detach().clone() if is_view else output


def _note_write(output: Tensor, edge: Edge) -> None:
    """The values are in place already: this write only tells the tape, and the base of a view."""
    version = output._storage.writes.watched
    output.copy_(output._alias(edge))
    output._storage.writes.watched = version
