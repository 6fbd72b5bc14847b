"""Checking gradients against central finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.generator import Generator
from minifw.core.modes import enable_grad
from minifw.ops.creation import tensor
from minifw.ops.gradients import as_list, grad
from minifw.ops.random import rand
from minifw.ops.views import view_as_real


class GradcheckError(RuntimeError):
    """A gradient does not match finite differences."""


def _values(x: Tensor) -> Array:
    """Flat and real: a complex number is two values, and so is its gradient."""
    return _as_real(x.detach()).numpy(force=True).astype(np.float64).reshape(-1)


def _as_real(x: Tensor) -> Tensor:
    return view_as_real(x) if x.is_complex() else x


def _float_outputs(func: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    outputs = as_list(func(*inputs))
    return [x for x in outputs if isinstance(x, Tensor) and x.dtype.is_differentiable]


def _numerical(func: Callable[..., Any], inputs: Sequence[Any], x: Tensor, step: Array) -> Array:
    """Half the change in all outputs from x - step to x + step.

    x moves in place, so a function that reads it from elsewhere, as a module does, sees it move.
    """
    start = x.detach().clone()
    sides = []
    try:
        for sign in (1, -1):
            moved = (_values(start) + sign * step).reshape(x.shape)
            x.data.copy_(tensor(moved, device=x.device))
            sides.append(np.concatenate([_values(y) for y in _float_outputs(func, inputs)]))
    finally:
        x.data.copy_(start)
    change: Array = (sides[0] - sides[1]) / 2
    return change


def _analytical(outputs: Sequence[Tensor], targets: Sequence[Tensor], seed: Array) -> list[Array]:
    """The gradients of seed . outputs."""
    pieces = np.split(seed, np.cumsum([y.numel() for y in outputs]))
    pairs = [(y, piece) for y, piece in zip(outputs, pieces, strict=False) if y.requires_grad]
    seeds = [tensor(piece.reshape(y.shape), dtype=y.dtype, device=y.device) for y, piece in pairs]
    found = grad([y for y, _ in pairs], targets, seeds, retain_graph=True, allow_unused=True)
    return [
        np.zeros(_as_real(x).numel()) if gradient is None else _values(gradient)
        for x, gradient in zip(targets, found, strict=True)
    ]


def _element(tensors: Sequence[Tensor], position: int) -> tuple[int, tuple[int, ...]]:
    """Which tensor, and which of its elements, a position in their concatenation is."""
    index = 0
    while position >= tensors[index].numel():
        position -= tensors[index].numel()
        index += 1
    return index, tuple(map(int, np.unravel_index(position, tensors[index].shape)))


def _mismatch(
    func: Callable[..., Any],
    inputs: Sequence[Any],
    eps: float,
    atol: float,
    rtol: float,
    fast: bool,
) -> str | None:
    checked = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
    outputs = list(map(_as_real, _float_outputs(func, inputs)))
    size = sum(y.numel() for y in outputs)
    if size == 0:
        return None
    random = np.random.default_rng(0)

    def directions(count: int) -> Array:
        return random.normal(size=(1, count)) / np.sqrt(count) if fast else np.eye(count)

    seeds = directions(size)
    rows = [_analytical(outputs, list(checked.values()), seed) for seed in seeds]
    for column, (index, x) in enumerate(checked.items()):
        x = _as_real(x.detach())
        jacobian = np.stack([row[column] for row in rows])
        for position, direction in enumerate(directions(x.numel()) if x.numel() else ()):
            change = _numerical(func, inputs, x, eps * direction) / eps
            numerical = seeds @ change if fast else change
            analytical = jacobian @ direction if fast else jacobian[:, position]
            wrong = np.flatnonzero(~np.isclose(analytical, numerical, rtol, atol))
            if wrong.size and fast:
                return _mismatch(func, inputs, eps, atol, rtol, False) or (
                    f"Jacobian mismatch with respect to input {index}, along a random direction."
                )
            if wrong.size:
                output, element = _element(outputs, int(wrong[0]))
                return (
                    f"Jacobian mismatch for output {output}, element {element}, with respect to "
                    f"input {index}, element {_element([x], position)[1]}: backward gives "
                    f"{analytical[wrong[0]]:.8g}, but finite differences {numerical[wrong[0]]:.8g}."
                )
    return None


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Check `func`'s gradients for every input that requires grad. Use double precision.

    `fast_mode` checks one random direction per input instead of every element.
    """
    arguments = as_list(inputs)
    checked = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    if not checked:
        raise ValueError("gradcheck expects at least one input tensor to require grad.")
    if any(dtypes.real_of(x.dtype) is not dtypes.float64 for x in checked):
        warnings.warn("gradcheck: an input is not float64, so rounding may fail it.", stacklevel=2)
    with enable_grad():
        problem = _mismatch(func, arguments, eps, atol, rtol, fast_mode)
    if problem is not None and raise_exception:
        raise GradcheckError(problem)
    return problem is None


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    **options: Any,
) -> bool:
    """Check the gradients of `func`'s gradients. It takes the keywords of `gradcheck`."""
    arguments = as_list(inputs)

    def differentiable_outputs(values: Sequence[Any]) -> list[Tensor]:
        return [y for y in _float_outputs(func, values) if y.requires_grad]

    if grad_outputs is None:
        generator = Generator()
        grad_outputs = [
            (2 * rand(y.shape, dtype=y.dtype, device=y.device, generator=generator) - 1)
            for y in enable_grad()(differentiable_outputs)(arguments)
        ]
        grad_outputs = [seed.requires_grad_() for seed in grad_outputs]

    def gradients(*values: Any) -> tuple[Any, ...]:
        own, seeds = values[: len(arguments)], values[len(arguments) :]
        targets = [x for x in own if isinstance(x, Tensor) and x.requires_grad]
        return grad(differentiable_outputs(own), targets, seeds, None, True, allow_unused=True)

    return gradcheck(gradients, [*arguments, *as_list(grad_outputs)], **options)
