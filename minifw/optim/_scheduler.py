"""The base class of learning-rate schedulers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.state import interrupt_trace, state
from minifw.optim.optimizer import Optimizer


class LRScheduler:
    """A subclass defines `get_lr`, from `self.last_epoch` and `self.base_lrs`.

    To resume at a step, load the optimizer's state first and pass the step before as `last_epoch`,
    or use `load_state_dict`.
    """

    # Attributes have PyTorch's names, since they are the keys of a state dict.
    _is_initial = False
    _last_lr: list[float]

    # For the compiler. `step` is not among them, since a replay calls it again.
    _readers = ("get_lr", "get_last_lr", "state_dict", "load_state_dict")

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError(
                    f"param_groups[{number}] has no 'initial_lr', which resuming with last_epoch "
                    "needs. Load the optimizer's state first."
                )
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._start()

    def _attach(self, optimizer: Optimizer) -> None:
        interrupt_trace("it makes a scheduler")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a scheduler takes an Optimizer, not a {type(optimizer).__name__}.")
        self.optimizer = optimizer

    def _start(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _per_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        if not isinstance(value, list | tuple):
            return [value] * count
        if len(value) != count:
            raise ValueError(
                f"expected one {name} for each of {count} groups, but got {len(value)}."
            )
        return list(value)

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        # Not strict: a group that was added since has no base rate, and keeps its own.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._rates()

    def get_lr(self) -> Sequence[float]:
        """Each group's rate for step `self.last_epoch`. Only `step` should call this."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr.")

    def _get_closed_form_lr(self) -> Sequence[float]:
        """The same, after a jump, when the current rates are no guide."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        """Each group's rate, as the last `step` left it."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Set the rates for the next step, or jump to step `epoch`."""
        if state.tracer is None:
            self._advance(epoch)
        else:
            state.tracer.repeat(lambda: self._advance(epoch), self._driven_entries())

    def _driven_entries(self) -> list[tuple[dict[str, Any], str]]:
        """All that `_advance` sets."""
        counters = [(vars(self), name) for name in ("last_epoch", "_step_count", "_last_lr")]
        return counters + [(group, "lr") for group in self.optimizer.param_groups]

    def _advance(self, epoch: int | None) -> None:
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def state_dict(self) -> dict[str, Any]:
        """Every attribute but the optimizer, whose own state holds the current rates."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from minifw's or PyTorch's `state_dict`."""
        vars(self).update(state_dict)
