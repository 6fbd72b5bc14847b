"""Adam and AdamW. A group's whole update is one multi-tensor op."""

from __future__ import annotations

import numpy as np

from minifw._tensor import Tensor
from minifw.core.dtypes import Array
from minifw.core.state import untraced
from minifw.ops.creation import zeros, zeros_like
from minifw.ops.multi_tensor import adam_step_
from minifw.optim.optimizer import BuiltInOptimizer, Group, Params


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

    def _state_of(self, parameter: Tensor, amsgrad: bool) -> list[Tensor]:
        state = self.state[parameter]
        if not state:
            moments = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + amsgrad]
            with untraced():
                state["step"] = zeros((), device=parameter.device)
                state.update({name: zeros_like(parameter) for name in moments})
        if state["exp_avg"]._layout.shape != parameter._layout.shape:
            raise RuntimeError(
                f"{type(self).__name__}: a parameter of shape {tuple(parameter.shape)} has state "
                f"of shape {tuple(state['exp_avg'].shape)}. Was it loaded from another model?"
            )
        usual = [state["exp_avg"], state["exp_avg_sq"], state["step"]]
        return [*usual, state["max_exp_avg_sq"]] if amsgrad else usual

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        def read_settings() -> Array:
            numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
            return np.array(numbers, np.float64)

        adam_step_(
            [(p, grad, *self._state_of(p, group["amsgrad"])) for p, grad in pairs],
            read_settings,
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
