"""Starting a backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from minifw.core.engine import run_backward
from minifw.core.state import Mode, state
from minifw.core.tape import Accumulation, Edge
from minifw.core.tensor_base import TensorBase

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Tensors: TypeAlias = "Tensor | Sequence[Tensor]"
Seeds: TypeAlias = "Tensor | Sequence[Tensor | None] | None"


def as_list(values: Any) -> list[Any]:
    return [values] if isinstance(values, TensorBase) else list(values)


def _edge(op: str, role: str, index: int, tensor: Tensor) -> Edge:
    edge = tensor._current_edge()
    if edge is None:
        raise RuntimeError(f"{op}: {role} {index} does not require grad and has no grad_fn.")
    return edge


def _roots(op: str, tensors: Tensors, seeds: Seeds) -> list[tuple[Edge, Tensor]]:
    outputs = as_list(tensors)
    grads = [None] * len(outputs) if seeds is None else as_list(seeds)
    if len(grads) != len(outputs):
        raise RuntimeError(f"{op}: got {len(outputs)} tensors but {len(grads)} gradients.")
    roots = []
    for index, (output, seed) in enumerate(zip(outputs, grads, strict=True)):
        edge = _edge(op, "output", index, output)
        if seed is None and output.numel() != 1:
            raise RuntimeError(
                f"{op}: grad can be implicitly created only for scalar outputs, but output "
                f"{index} has shape {tuple(output.shape)}. Reduce it, or pass its gradient."
            )
        if seed is None and output.dtype.is_complex:
            raise RuntimeError(
                f"{op}: grad can be implicitly created only for real outputs, but output {index} "
                f"is {output.dtype}. Take .real or .abs() of it, or pass its gradient."
            )
        if seed is not None and seed.shape != output.shape:
            raise RuntimeError(
                f"{op}: output {index} has shape {tuple(output.shape)}, "
                f"but its gradient has {tuple(seed.shape)}."
            )
        roots.append((edge, output.new_ones(output.shape) if seed is None else seed.to(output)))
    return roots


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf, or only of `inputs`."""
    if inputs is None:
        retain = create_graph if retain_graph is None else retain_graph
        roots = _roots("backward", tensors, grad_tensors)
        run_backward(roots, retain_graph=retain, create_graph=create_graph)
        return
    chosen = list(dict.fromkeys(as_list(inputs)))
    found = grad(tensors, chosen, grad_tensors, retain_graph, create_graph, allow_unused=True)
    accumulation = Accumulation()
    with Mode(grad_enabled=create_graph):
        for tensor, gradient in zip(chosen, found, strict=True):
            if gradient is not None and "_retainer" not in vars(tensor):
                accumulation.add(tensor._own_leaf(), gradient)
        accumulation.finish()


def backward_from(
    output: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add this tensor's gradients to the `.grad` of every leaf that it depends on."""
    backward(output, gradient, retain_graph, create_graph, inputs=inputs)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `.grad` changes."""
    if not only_inputs:
        raise ValueError("grad: only_inputs must be True. To fill `.grad`, call backward.")
    targets = [_edge("grad", "input", *numbered) for numbered in enumerate(as_list(inputs))]
    retain = create_graph if retain_graph is None else retain_graph
    roots = _roots("grad", outputs, grad_outputs)
    if state.tracer is not None:
        state.tracer.before_grad([edge for edge, _ in roots], targets)
    found = run_backward(roots, set(targets), retain_graph=retain, create_graph=create_graph)
    for index, target in enumerate(targets):
        if target not in found and not allow_unused:
            raise RuntimeError(
                f"grad: input {index} appears to not have been used in the graph. "
                "Set allow_unused=True to get None for it."
            )
    return tuple(map(found.get, targets))
