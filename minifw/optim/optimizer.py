"""Optimizer: groups of parameters with their settings, and a state per parameter."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from minifw._tensor import Tensor
from minifw.ops.creation import empty_like
from minifw.ops.gradients import as_list

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]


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
        """Add `param_group["params"]`, which may be named. Other entries override the defaults."""
        if isinstance(param_group["params"], set):
            raise TypeError("parameters must come in a list: a set's order changes between runs.")
        given: list[Any] = as_list(param_group["params"])
        names = {item[1]: item[0] for item in reversed(given) if isinstance(item, tuple)}
        parameters = [item[1] if isinstance(item, tuple) else item for item in given]
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                raise TypeError(
                    f"an optimizer can only move Tensors, not {type(parameter).__name__}."
                )
            if not parameter.is_leaf:
                raise ValueError("can't optimize a non-leaf Tensor.")
        if not set(parameters).isdisjoint(self._parameters()):
            raise ValueError("some parameters appear in more than one parameter group.")
        if names and len(names) != len(set(parameters)):
            raise ValueError("either all of a group's parameters have names, or none.")
        param_group["params"] = list(dict.fromkeys(parameters))
        if names:
            param_group["param_names"] = [names[p] for p in param_group["params"]]
        for name, default in self.defaults.items():
            param_group.setdefault(name, default)
        self.param_groups.append(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or with `set_to_none=False` fill them with zeros."""
        for parameter in self._parameters():
            parameter._clear_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure` computes the loss and its gradients first."""
        raise NotImplementedError(f"{type(self).__name__} does not define step.")

    def state_dict(self) -> dict[str, Any]:
        """Settings and state, with each parameter replaced by its number."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        own = {numbers[p]: dict(self.state[p]) for p in numbers if self.state.get(p)}
        shared = {key: value for key, value in self.state.items() if isinstance(key, str)}
        return {
            "state": own | shared,
            "param_groups": [
                {**group, "params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take copies of the settings and state that minifw's or PyTorch's `state_dict` gave."""
        saved_groups = state_dict["param_groups"]
        own, saved = ([len(g["params"]) for g in x] for x in (self.param_groups, saved_groups))
        if own != saved:
            raise ValueError(
                f"the loaded state has parameter groups of sizes {saved}, but the optimizer {own}."
            )
        numbers = itertools.chain.from_iterable(group["params"] for group in saved_groups)
        saved_state = state_dict["state"]
        state: dict[Any, Any] = {
            parameter: {
                name: _restored(parameter, name, value)
                for name, value in saved_state[number].items()
            }
            for number, parameter in zip(numbers, self._parameters(), strict=True)
            if number in saved_state
        }
        state |= {key: copy.deepcopy(x) for key, x in saved_state.items() if isinstance(key, str)}
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            group.update(copy.deepcopy(saved_group), params=group["params"])
        self.__setstate__({"state": defaultdict(dict, state), "param_groups": self.param_groups})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Subclasses extend this to bring older saved state up to date."""
        vars(self).update(state)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {number}")
            lines += (f"    {name}: {group[name]}" for name in sorted(group) if name != "params")
        return "\n".join([*lines, ")"])


def _restored(parameter: Tensor, name: str, value: Any) -> Any:
    """A private copy of one entry of state, placed like its parameter."""
    if isinstance(value, list) and all(isinstance(item, Tensor) for item in value):
        return [_restored(parameter, name, item) for item in value]
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if name != "step" and value.is_floating_point() and value.shape == parameter.shape:
        return empty_like(parameter).copy_(value.detach())
    return value.detach().to(parameter.device, copy=True)
