"""Stochastic gradient descent."""

from __future__ import annotations

import numpy as np

from minifw._tensor import Tensor
from minifw.core.host import feed
from minifw.ops.creation import zeros_like
from minifw.ops.multi_tensor import committer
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
        examples = {parameter._storage.backend: parameter for parameter, _ in pairs}
        rates = {each: feed(each, lambda: np.array(float(group["lr"]))) for each in examples}
        commits = {each: committer(parameter) for each, parameter in examples.items()}
        for parameter, grad in pairs:
            rate, commit = rates[parameter._storage.backend], commits[parameter._storage.backend]
            direction = -grad if group["maximize"] else grad
            if group["weight_decay"]:
                direction = direction + group["weight_decay"] * parameter
            if momentum := group["momentum"]:
                state = self.state[parameter]
                if (velocity := state.get("momentum_buffer")) is None:
                    velocity = state["momentum_buffer"] = commit(zeros_like(direction), direction)
                else:
                    share = 1 - group["dampening"]
                    commit(velocity, (velocity * momentum).add(direction, alpha=share))
                direction = direction + momentum * velocity if group["nesterov"] else velocity
            commit(parameter, parameter - direction * rate)
