"""Muon, by Keller Jordan and others: momentum, made nearly orthogonal before it is applied."""

from __future__ import annotations

import math
from collections.abc import Callable

from minifw._tensor import Tensor
from minifw.ops.elementwise import widen
from minifw.optim._built_in import ComposedOptimizer, Update
from minifw.optim.optimizer import Group, Params

# What multiplies the rate, so that matrices of all shapes take steps of a like size.
RATE_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _orthogonalized(matrix: Tensor, group: Group) -> Tensor:
    """Newton-Schulz: each turn maps the singular values s to as + bs³ + cs⁵, and so towards 1."""
    if matrix.shape[0] > matrix.shape[1]:  # the smaller Gram matrix is cheaper
        return _orthogonalized(matrix.T, group).T
    a, b, c = group["ns_coefficients"]
    x = matrix.bfloat16()
    x = x / x.norm().clamp_min(group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        polynomial = (b * gram.float() + c * (gram @ gram).float()).bfloat16()
        x = (a * x.float() + polynomial @ x).bfloat16()
    return x


class Muon(ComposedOptimizer):
    """For the matrices of hidden layers. Give embeddings, biases and norms to AdamW.

    `adjust_lr_fn` is "original", or "match_rms_adamw" to reuse a rate that was tuned for AdamW.
    """

    _fed = ("lr", "momentum", "weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if adjust_lr_fn not in (None, *RATE_FACTORS):
            raise ValueError(
                f"Invalid adjust_lr_fn: {adjust_lr_fn!r}. Use one of {[*RATE_FACTORS]}."
            )
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        for parameter in param_group["params"]:
            if parameter.ndim != 2 or parameter.is_complex():
                self.param_groups.pop()
                raise ValueError(
                    f"Muon takes real 2D parameters, not one of {parameter.dtype} and shape "
                    f"{tuple(parameter.shape)}. Give that to another optimizer, such as AdamW."
                )

    def _move(self, parameter: Tensor, grad: Tensor, update: Update) -> None:
        group, momentum, rate = update.group, update["momentum"], update["lr"]
        (buffer,) = self._state_of(parameter, "momentum_buffer")
        direction = update.commit(buffer, grad + momentum * (widen(buffer) - grad))
        if group["nesterov"]:
            direction = grad + momentum * (widen(direction) - grad)
        factor = RATE_FACTORS[group["adjust_lr_fn"] or "original"](*parameter.shape)
        shrunk = widen(parameter) * (1 - rate * update["weight_decay"])
        change = _orthogonalized(direction, group).to(shrunk.dtype) * (rate * factor)
        update.commit(parameter, shrunk - change)
