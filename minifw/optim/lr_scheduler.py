"""Learning-rate schedules. Call `step()` after the optimizer's."""

from __future__ import annotations

import bisect
import math
import types
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minifw.core.missing import module_getattr
from minifw.optim._one_cycle import OneCycleLR
from minifw.optim._plateau import ReduceLROnPlateau
from minifw.optim._scheduler import LRScheduler
from minifw.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
__getattr__ = module_getattr(__name__)

_LRScheduler = LRScheduler  # the name that older scripts subclass


class LambdaLR(LRScheduler):
    """The base rate times `lr_lambda(step)`. A list gives each group its own function."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * float(factor(self.last_epoch)) for base, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Functions are left out. Of a callable object, the attributes are kept."""
        attributes = [
            None if isinstance(x, types.FunctionType) else dict(getattr(x, "__dict__", {}))
            for x in self.lr_lambdas
        ]
        return super().state_dict() | {"lr_lambdas": attributes}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for factor, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(factor).update(attributes)
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})


class _Scaling(LRScheduler):
    """Multiplies the rate that it finds, so several of these can drive one optimizer."""

    def _total(self, epoch: int) -> float:
        """The rate at a step, over the base rate."""
        raise NotImplementedError

    def _change(self, epoch: int) -> float:
        """The rate at a step, over the one before."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        change = self._change(self.last_epoch) if self.last_epoch else self._total(0)
        return [rate * change for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self._total(self.last_epoch) for base in self.base_lrs]


class StepLR(_Scaling):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _change(self, epoch: int) -> float:
        return 1 if epoch % self.step_size else self.gamma


class MultiStepLR(_Scaling):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        return self.gamma ** sum(count for at, count in self.milestones.items() if at <= epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_Scaling):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        return self.gamma**epoch

    def _change(self, epoch: int) -> float:
        return 1 if self._is_initial else self.gamma


class LinearLR(_Scaling):
    """Takes a factor on the rate from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "LinearLR needs 0 < start_factor <= 1 and 0 <= end_factor <= 1, "
                f"but got {start_factor} and {end_factor}."
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        progress = min(epoch / self.total_iters, 1) if self.total_iters else 0
        return self.start_factor + (self.end_factor - self.start_factor) * progress

    def _change(self, epoch: int) -> float:
        if self._is_initial or epoch > self.total_iters:
            return 1
        return self._total(epoch) / self._total(epoch - 1)


class ConstantLR(_Scaling):
    """Holds the rate at `factor` times its value for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"ConstantLR needs a factor from 0 to 1, but got {factor}.")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1

    def _change(self, epoch: int) -> float:
        return 1 / self.factor if epoch == self.total_iters else 1


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine down to `eta_min` in `T_max` steps, and then up again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: int) -> float:
        return (1 + math.cos(math.pi * epoch / self.T_max)) / 2

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        before, now = self._height(self.last_epoch - 1), self._height(self.last_epoch)
        if before == 0:  # no factor leads up from the bottom
            pairs = zip(self._rates(), self.base_lrs, strict=False)
            return [rate + (base - self.eta_min) * now for rate, base in pairs]
        return [self.eta_min + (rate - self.eta_min) * (now / before) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        height = self._height(self.last_epoch)
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]


class SequentialLR(LRScheduler):
    """Runs `schedulers` one after another, starting the next at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                "SequentialLR needs one more scheduler than milestones, "
                f"but got {len(schedulers)} and {len(milestones)}."
            )
        for scheduler in schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError("SequentialLR has no metric to give to a ReduceLROnPlateau.")
            if scheduler.optimizer is not optimizer:
                raise ValueError("SequentialLR's schedulers must all belong to its optimizer.")
        self._attach(optimizer)
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        self.last_epoch = last_epoch + 1
        for group in optimizer.param_groups:  # each scheduler took its first step when it was made
            group["lr"] = group["initial_lr"]
        self._start()

    def _start(self) -> None:
        first = self._schedulers[0]
        first.last_epoch = 0 if isinstance(first, SequentialLR) else first.last_epoch - 1
        first._start()
        self._last_lr = self._rates()

    def _driven_entries(self) -> list[tuple[dict[str, Any], str]]:
        inner = [entry for scheduler in self._schedulers for entry in scheduler._driven_entries()]
        return super()._driven_entries() + inner

    def _advance(self, epoch: int | None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        index = bisect.bisect_right(self._milestones, self.last_epoch)
        own_epoch = self.last_epoch - [0, *self._milestones][index]
        if epoch is None and own_epoch:
            self._schedulers[index].step()
        else:
            self._schedulers[index]._advance(own_epoch)
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [x.state_dict() for x in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(state)
        super().load_state_dict(state_dict | {"_schedulers": self._schedulers})
