"""Optimizers that divide each gradient by a root of its past squares.

`foreach`, `capturable` and `fused` are accepted, and change nothing.
"""

from __future__ import annotations

from typing import Any

from minifw._tensor import Tensor
from minifw.optim._built_in import ComposedOptimizer, Update
from minifw.optim.optimizer import Params


class Adagrad(ComposedOptimizer):
    """Divides by the root of the sum of all squared gradients so far."""

    _fed = ("lr", "lr_decay", "eps", "weight_decay")
    _optional = ("weight_decay",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
    ) -> None:
        if not initial_accumulator_value >= 0:
            raise ValueError(f"Invalid initial_accumulator_value: {initial_accumulator_value}.")
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _count_and_total(self, parameter: Tensor) -> list[Tensor]:
        start = self.defaults["initial_accumulator_value"]
        return self._state_of(parameter, "step", "sum", start=start)

    def state_dict(self) -> dict[str, Any]:
        """With state for every parameter, even before a step: PyTorch's Adagrad expects that."""
        for parameter in self._parameters():
            self._count_and_total(parameter)
        return super().state_dict()

    def _move(self, parameter: Tensor, grad: Tensor, update: Update) -> None:
        count, total = self._count_and_total(parameter)
        grad, rate = (
            update.gradient(parameter, grad),
            update["lr"] / (1 + count * update["lr_decay"]),
        )
        update.commit(count, count + 1)
        update.commit(total, total + grad * grad)
        update.commit(parameter, parameter - rate * (grad / (total.sqrt() + update["eps"])))


class RMSprop(ComposedOptimizer):
    """Divides by the root of a running mean of squares, or with `centered` of the variance."""

    _fed = ("lr", "alpha", "eps", "momentum", "weight_decay")
    _optional = ("momentum", "weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "alpha": alpha,
            "eps": eps,
            "centered": centered,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _move(self, parameter: Tensor, grad: Tensor, update: Update) -> None:
        count, square = self._state_of(parameter, "step", "square_avg")
        grad, alpha = update.gradient(parameter, grad), update["alpha"]
        update.commit(count, count + 1)
        variance = update.commit(square, _averaged(square, grad * grad, alpha))
        if update.group["centered"]:
            (mean,) = self._state_of(parameter, "grad_avg")
            variance = variance - update.commit(mean, _averaged(mean, grad, alpha)).square()
        direction = grad / (variance.sqrt() + update["eps"])
        if update.group["momentum"]:
            (buffer,) = self._state_of(parameter, "momentum_buffer")
            direction = buffer * update["momentum"] + direction
            update.commit_momentum(buffer, direction)
        update.commit(parameter, parameter - direction * update["lr"])


class Adadelta(ComposedOptimizer):
    """Scales each gradient by the ratio of its recent steps' size to its own recent size."""

    _fed = ("lr", "rho", "eps", "weight_decay")
    _optional = ("weight_decay",)

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"Invalid rho: {rho}. It must be from 0 to 1.")
        defaults = {
            "lr": lr,
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _move(self, parameter: Tensor, grad: Tensor, update: Update) -> None:
        count, square, moves = self._state_of(parameter, "step", "square_avg", "acc_delta")
        grad, rho, eps = update.gradient(parameter, grad), update["rho"], update["eps"]
        update.commit(count, count + 1)
        update.commit(square, _averaged(square, grad * grad, rho))
        delta = (moves + eps).sqrt() / (square + eps).sqrt() * grad
        update.commit(moves, _averaged(moves, delta * delta, rho))
        update.commit(parameter, parameter - delta * update["lr"])


def _averaged(average: Tensor, sample: Tensor, kept: Tensor) -> Tensor:
    return average * kept + sample * (1 - kept)
