"""Adam and AdamW. A group's whole update is one multi-tensor op."""

from __future__ import annotations

from typing import Any

from minifw._tensor import Tensor
from minifw.ops.multi_tensor import adam_step_
from minifw.optim._built_in import BuiltInOptimizer, Pairs
from minifw.optim.optimizer import Group, Params


class Adam(BuiltInOptimizer):
    """`foreach`, `fused` and `capturable` are accepted, and change nothing: all always hold."""

    _fed = ("lr", "betas", "eps", "weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Invalid betas: {betas}. Expected two numbers in [0, 1).")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _update(self, group: Group, pairs: Pairs, skip: Tensor | None) -> None:
        names = ["exp_avg", "exp_avg_sq", "step", "max_exp_avg_sq"][: 3 + group["amsgrad"]]
        adam_step_(
            [(p, grad, *self._state_of(p, *names)) for p, grad in pairs],
            lambda: (group["lr"], *group["betas"], group["eps"], group["weight_decay"]),
            skip,
            decoupled=group["decoupled_weight_decay"],
            maximize=group["maximize"],
            amsgrad=group["amsgrad"],
        )


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, not through the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # even if Adam saved the state
            group["decoupled_weight_decay"] = True
