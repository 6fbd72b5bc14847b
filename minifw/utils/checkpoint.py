"""Trading time for memory: a part of forward keeps only its inputs, and runs again in backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from minifw import nn
from minifw._tensor import Tensor
from minifw.compiler.backward import exits_of, records_behind
from minifw.compiler.trees import Structure, flatten, unflatten
from minifw.core.backend import Backend
from minifw.core.engine import run_backward
from minifw.core.generator import Generator
from minifw.core.missing import module_getattr
from minifw.core.state import Mode, state
from minifw.core.tape import Gradients, Record, Saved, next_sequence
from minifw.ops.conversion import FRESH_COPY

__all__ = ["checkpoint", "checkpoint_sequential"]
__getattr__ = module_getattr(__name__)

CHANGED = (
    "checkpoint: the function did other work in backward than in forward. It must depend only on "
    "its arguments, the weights and minifw's random numbers."
)


class Call(NamedTuple):
    """All but the tensors that it takes to run the function again."""

    structure: Structure
    leaves: list[Any]  # with `Tensor` in each tensor's place
    autocast: Mapping[str, Any]
    call_numbers: list[int]  # of its random draws, whose keys are saved after the arguments
    outputs: list[int]  # which of the result's leaves have history


class Checkpoint(Record):
    """Stands for all the history that the function made. Its edges are where that history ended."""

    __slots__ = ("ctx", "function")
    function: Callable[..., Any]
    ctx: Call

    def _outputs_again(self) -> list[Tensor]:
        call, saved = self.ctx, iter(self.unpack().values())
        leaves = [_apart(next(saved)) if leaf is Tensor else leaf for leaf in call.leaves]
        args, kwargs = unflatten(call.structure, iter(leaves))
        draws = zip(saved, call.call_numbers, strict=True)

        def same_draw(generator: Generator, backend: Backend) -> tuple[Tensor, int]:
            if (draw := next(draws, None)) is None:
                raise RuntimeError(CHANGED)
            return draw

        results: list[Any] = []
        with Mode(grad_enabled=True, autocast=call.autocast, draw=same_draw):
            flatten(self.function(*args, **kwargs), results)
        if _with_history(results) != call.outputs or next(draws, None) is not None:
            raise RuntimeError(CHANGED)
        return [results[index] for index in call.outputs]

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        pairs = zip(self._outputs_again(), grads, strict=True)
        roots: list[Any] = [(x._current_edge(), grad) for x, grad in pairs if grad is not None]
        exits: Sequence[Any] = self.edges
        wanted = {edge for edge, need in zip(exits, needs, strict=True) if need}
        keeps = state.grad_enabled
        stop = {record for record, _ in exits}
        found = run_backward(roots, wanted, retain_graph=keeps, create_graph=keeps, stop=stop)
        return [found.get(edge) for edge in exits]


def _apart(tensor: Tensor) -> Tensor:
    """In a trace, a copy: the compiler would else merge the second run with the first."""
    if state.tracer is None:
        return tensor
    return FRESH_COPY(tensor._alias(), layout=tensor._layout.like())._alias(tensor._edge)


def _with_history(leaves: Sequence[Any]) -> list[int]:
    return [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, whose inner values are computed again in backward, not kept.

    The second run draws the same random numbers, under the same autocast. It always acts as
    PyTorch's does with `use_reentrant=False` and `preserve_rng_state=True`.
    """
    if not state.grad_enabled:
        return function(*args, **kwargs)
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    saved = [Saved(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    call_numbers, outer_draw = [], state.draw or Generator._draw_anew

    def noted_draw(generator: Generator, backend: Backend) -> tuple[Tensor, int]:
        key, number = outer_draw(generator, backend)
        saved.append(Saved(key))
        call_numbers.append(number)
        return key, number

    start = next_sequence()
    results: list[Any] = []
    with Mode(draw=noted_draw):
        shape = flatten(function(*args, **kwargs), results)
    outputs = _with_history(results)
    made = [index for index in outputs if results[index]._edge[0].sequence > start]
    if made:
        exits = exits_of(records_behind([results[index]._edge for index in made], start), start)
        record = Checkpoint(list(exits), list(exits.values()), len(outputs))
        places = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        record.function, record.saved = function, dict(enumerate(saved))
        record.ctx = Call(structure, places, state.autocast, call_numbers, outputs)
        for output, index in enumerate(outputs):
            if index in made:
                results[index] = _own(results[index])._alias((record, output))
    return unflatten(shape, iter(results))


def _own(result: Tensor) -> Tensor:
    """The tape will not know it for a view, so a later write must not reach what it viewed."""
    return result if result._base is None else result.detach().clone()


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
