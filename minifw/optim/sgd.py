"""Stochastic gradient descent."""

from __future__ import annotations

import numpy as np

from minifw._tensor import Tensor
from minifw.core.host import feed
from minifw.optim.optimizer import BuiltInOptimizer, Group, Params


class SGD(BuiltInOptimizer):
    """With optional momentum, Nesterov's form of it, and weight decay."""

    _fed = ("lr",)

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

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        backends = {parameter._storage.backend for parameter, _ in pairs}
        rates = {each: feed(each, lambda: np.array(float(group["lr"]))) for each in backends}
        for parameter, grad in pairs:
            direction = -grad if group["maximize"] else grad
            if group["weight_decay"]:
                direction = direction + group["weight_decay"] * parameter
            if group["momentum"]:
                direction = self._with_momentum(group, self.state[parameter], direction)
            parameter.sub_(direction * rates[parameter._storage.backend])

    @staticmethod
    def _with_momentum(group: Group, state: dict[str, Tensor], direction: Tensor) -> Tensor:
        velocity = state.get("momentum_buffer")
        if velocity is None:
            velocity = state["momentum_buffer"] = direction.clone()
        else:
            velocity.mul_(group["momentum"]).add_(direction, alpha=1 - group["dampening"])
        return direction + group["momentum"] * velocity if group["nesterov"] else velocity
