"""The one-cycle schedule of Smith and Topin."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from minifw.optim._scheduler import LRScheduler
from minifw.optim.optimizer import Optimizer


def _phases(total_steps: int, pct_start: float, three_phase: bool) -> list[dict[str, Any]]:
    """Each has its last step, and the entries of a group that it leads from and to."""
    peak = float(pct_start * total_steps) - 1
    corners = [
        (0, "initial_lr", "max_momentum"),
        (peak, "max_lr", "base_momentum"),
        *([(2 * peak, "initial_lr", "max_momentum")] if three_phase else []),
        (total_steps - 1, "min_lr", "max_momentum"),
    ]
    return [
        {
            "end_step": end[0],
            "start_lr": start[1],
            "end_lr": end[1],
            "start_momentum": start[2],
            "end_momentum": end[2],
        }
        for start, end in itertools.pairwise(corners)
    ]


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr`, then lowers it far below its start. Momentum does the reverse.

    Step it after every batch. Give `total_steps`, or `epochs` and `steps_per_epoch`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        if not isinstance(total, int) or total <= 0:
            raise ValueError(
                "OneCycleLR needs total_steps, or epochs and steps_per_epoch, as positive integers."
            )
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, not {pct_start}.")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}.")
        groups = optimizer.param_groups
        self.use_beta1 = "betas" in groups[0]
        if cycle_momentum and not (self.use_beta1 or "momentum" in groups[0]):
            raise ValueError("this optimizer has no momentum or betas. Pass cycle_momentum=False.")
        self.total_steps, self.cycle_momentum = total, cycle_momentum
        self._schedule_phases = _phases(total, pct_start, three_phase)
        self._anneal_func_type = anneal_strategy
        limits = {"max_lr": max_lr}
        if cycle_momentum:
            limits |= {"max_momentum": max_momentum, "base_momentum": base_momentum}
        if last_epoch == -1:
            for name, limit in limits.items():
                for group, value in zip(groups, self._per_group(name, limit), strict=True):
                    group[name] = value
            for group in groups:
                group["initial_lr"] = group["max_lr"] / div_factor
                group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def _values(self, setting: str) -> list[float]:
        """Each group's "lr" or "momentum" at this step."""
        first_step = 0
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            first_step = phase["end_step"]
        length = phase["end_step"] - first_step
        progress = (self.last_epoch - first_step) / length if length else 1
        if self._anneal_func_type == "cos":
            progress = (1 - math.cos(math.pi * progress)) / 2
        start, end = phase[f"start_{setting}"], phase[f"end_{setting}"]
        return [x[start] * (1 - progress) + x[end] * progress for x in self.optimizer.param_groups]

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR was stepped {self.last_epoch} times, "
                f"but total_steps is {self.total_steps}."
            )
        return self._values("lr")

    def _driven_entries(self) -> list[tuple[dict[str, Any], str]]:
        groups = self.optimizer.param_groups if self.cycle_momentum else []
        name = "betas" if self.use_beta1 else "momentum"
        return super()._driven_entries() + [(group, name) for group in groups]

    def _advance(self, epoch: int | None) -> None:
        super()._advance(epoch)
        if not self.cycle_momentum:
            return
        for group, value in zip(self.optimizer.param_groups, self._values("momentum"), strict=True):
            if self.use_beta1:
                group["betas"] = (value, *group["betas"][1:])
            else:
                group["momentum"] = value
