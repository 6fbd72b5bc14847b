"""Clipping gradients."""

from __future__ import annotations

from collections.abc import Iterable

from minifw._tensor import Tensor
from minifw.core.modes import no_grad
from minifw.ops.creation import zeros
from minifw.ops.gradients import as_list
from minifw.ops.joining import stack
from minifw.ops.multi_tensor import scale_all_, total_norm


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [grad for parameter in as_list(parameters) if (grad := parameter.grad) is not None]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Return the old norm."""
    grads = _gradients(parameters)
    if not grads:
        return zeros(())
    if float(norm_type) == 2:
        norm = total_norm(grads)
    else:
        norms = [grad.norm(float(norm_type)).to(grads[0].device) for grad in grads]
        norm = stack(norms).norm(float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the gradients' norm is non-finite ({norm.item()}).")
    scale_all_(grads, (float(max_norm) / (norm + 1e-6)).clamp_max(1.0))
    return norm


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    for grad in _gradients(parameters):
        grad.clamp_(-float(clip_value), float(clip_value))
