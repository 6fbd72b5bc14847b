"""Local response normalisation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from minifw.core.modes import autocast_up
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import widen
from minifw.ops.padding import extended

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """x / (k + alpha * mean(x²)) ** beta, with the mean over `size` neighbouring channels."""
    op = "local_response_norm"
    check_floating(op, input=input)
    if input.ndim < 3 or size < 1:
        raise ValueError(
            f"{op}: expected an input of (N, C, L, ...) and a positive size, but got "
            f"{tuple(input.shape)} and {size}."
        )
    if input.numel() == 0:
        return input
    x = widen(input)
    squares = extended((x * x).flatten(2), [(size // 2, (size - 1) // 2), (0, 0)], "constant")
    sums = squares.unfold(1, size, 1).sum(-1).reshape(x.shape)
    return (x * (sums * (alpha / size) + k) ** -beta).to(autocast_up(input).dtype)
