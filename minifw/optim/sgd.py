"""Stochastic gradient descent."""

from __future__ import annotations

from minifw._tensor import Tensor
from minifw.optim._built_in import ComposedOptimizer, Update
from minifw.optim.optimizer import Params


class SGD(ComposedOptimizer):
    """With optional momentum, Nesterov's form of it, and weight decay."""

    _fed = ("lr", "momentum", "weight_decay")
    _optional = ("momentum", "weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening.")
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _move(self, parameter: Tensor, grad: Tensor, update: Update) -> None:
        direction = update.gradient(parameter, grad)
        if update.group["momentum"]:
            added = self._damped(parameter, direction, update)
            (buffer,) = self._state_of(parameter, "momentum_buffer")
            velocity = buffer * update["momentum"] + added
            update.commit_momentum(buffer, velocity)
            is_nesterov = update.group["nesterov"]
            direction = direction + update["momentum"] * velocity if is_nesterov else velocity
        update.commit(parameter, parameter - direction * update["lr"])

    def _damped(self, parameter: Tensor, direction: Tensor, update: Update) -> Tensor:
        """The first step is not damped. Steps can be skipped, so only the device knows which."""
        if not update.group["dampening"]:
            return direction
        state = self.state[parameter]
        if state.get("momentum_buffer") is None:
            self._state_of(parameter, "step")
        is_damped = update["momentum"] != 0
        if (count := state.get("step")) is not None:  # PyTorch's state has none
            is_damped = is_damped & (count != 0)
            update.commit_momentum(count, count + 1)
        damped: Tensor = direction * (1 - update.group["dampening"])
        return damped.where(is_damped, direction)
