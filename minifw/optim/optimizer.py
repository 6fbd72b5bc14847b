"""Optimizer: groups of parameters with their settings, and a state per parameter."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from minifw._tensor import Tensor
from minifw.core.modes import enable_grad, no_grad
from minifw.ops.creation import empty_like
from minifw.ops.gradients import as_list

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]


class Optimizer:
    """Base class. A subclass defines `step`, and keeps what it needs in `self.state[p]`."""

    def __init__(self, params: Params, defaults: Group) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of Tensors or dicts, not one Tensor.")
        self.defaults = defaults
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given: list[Any] = list(params)
        if not given:
            raise ValueError("optimizer got an empty parameter list.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def _parameters(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(group["params"] for group in self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group["params"], set):
            raise TypeError("parameters must come in a list: a set's order changes between runs.")
        parameters = as_list(param_group["params"])
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                raise TypeError(
                    f"an optimizer can only move Tensors, not {type(parameter).__name__}."
                )
            if not parameter.is_leaf:
                raise ValueError("can't optimize a non-leaf Tensor.")
        if not set(parameters).isdisjoint(self._parameters()):
            raise ValueError("some parameters appear in more than one parameter group.")
        param_group["params"] = list(dict.fromkeys(parameters))
        for name, default in self.defaults.items():
            param_group.setdefault(name, default)
        self.param_groups.append(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            parameter._clear_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define step.")

    def state_dict(self) -> dict[str, Any]:
        """Settings and state, with each parameter replaced by its number."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers[p]: dict(self.state[p]) for p in numbers if self.state.get(p)},
            "param_groups": [
                {**group, "params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_groups = state_dict["param_groups"]
        own, saved = ([len(g["params"]) for g in x] for x in (self.param_groups, saved_groups))
        if own != saved:
            raise ValueError(
                f"the loaded state has parameter groups of sizes {saved}, but the optimizer {own}."
            )
        numbers = itertools.chain.from_iterable(group["params"] for group in saved_groups)
        self.state = defaultdict(
            dict,
            {
                parameter: {
                    name: _restored(parameter, name, value)
                    for name, value in state_dict["state"][number].items()
                }
                for number, parameter in zip(numbers, self._parameters(), strict=True)
                if number in state_dict["state"]
            },
        )
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            group.update(copy.deepcopy(saved_group), params=group["params"])


def _restored(parameter: Tensor, name: str, value: Any) -> Any:
    """A private copy of one entry of state, placed like its parameter."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if name != "step" and value.is_floating_point() and value.shape == parameter.shape:
        return empty_like(parameter).copy_(value.detach())
    return value.detach().to(parameter.device, copy=True)


class BuiltInOptimizer(Optimizer):
    """Reads the settings in `_fed` from the device, so a compiled step follows their changes."""

    _fed: tuple[str, ...]

    def __init__(self, params: Params, defaults: Group) -> None:
        if isinstance(defaults["lr"], Tensor):
            raise TypeError("lr must be a number. A compiled step follows changes to it as it is.")
        for name in ("lr", "eps", "weight_decay", "momentum"):
            if not defaults.get(name, 0) >= 0:
                raise ValueError(f"Invalid {name}: {defaults[name]}. It must be at least 0.")
        super().__init__(params, defaults)

    def _fed_entries(self) -> list[tuple[Group, str]]:
        """Entries that need no guard, unless the step's own code names `param_groups`."""
        return [(group, name) for group in self.param_groups for name in self._fed]

    def _lazy_containers(self) -> list[dict[Any, Any]]:
        """State that appears in a first step does not stop that step from being replayed."""
        return [self.state, *self.state.values()]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        with no_grad():
            for group in self.param_groups:
                pairs = [(p, grad) for p in group["params"] if (grad := p.grad) is not None]
                self._update(group, pairs)
        return loss

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        raise NotImplementedError
