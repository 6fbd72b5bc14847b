"""What minifw's own optimizers share: they read their settings, and skip a step, on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.backend import Backend
from minifw.core.host import feed
from minifw.core.modes import enable_grad
from minifw.core.state import Mode, untraced
from minifw.ops.creation import full, full_like
from minifw.ops.elementwise import widen
from minifw.ops.multi_tensor import committer
from minifw.optim.optimizer import Group, Optimizer, Params

Pairs = list[tuple[Tensor, Tensor]]  # parameters with their gradients


class BuiltInOptimizer(Optimizer):
    """Reads the settings in `_fed` from the device, so a compiled step follows their changes."""

    _fed: tuple[str, ...]
    _optional: tuple[str, ...] = ()  # of those: a trace made while one is 0 leaves out its work

    def __init__(self, params: Params, defaults: Group) -> None:
        if isinstance(defaults["lr"], Tensor):
            raise TypeError("lr must be a number. A compiled step follows changes to it as it is.")
        for name in ("lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay"):
            if not defaults.get(name, 0) >= 0:
                raise ValueError(f"Invalid {name}: {defaults[name]}. It must be at least 0.")
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for parameter, own in self.state.items():
            if "step" in own:  # older PyTorch counts in an int
                own["step"] = full((), own["step"], dtype=dtypes.float32, device=parameter.device)
        for group in self.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"] = group["lr"].item()

    def _fed_entries(self) -> list[tuple[Group, str]]:
        """Entries that need no guard, unless the step's own code names `param_groups`."""
        return [
            (group, name)
            for group in self.param_groups
            for name in self._fed
            if name not in self._optional or group[name]
        ]

    def _lazy_containers(self) -> list[dict[Any, Any]]:
        """State that appears in a first step does not stop that step from being replayed."""
        return [self.state, *self.state.values()]

    def _state_of(self, parameter: Tensor, *names: str, start: float = 0) -> list[Tensor]:
        """Made on first use. `step` is a count, and any other entry is like the parameter."""
        state = self.state[parameter]
        for name in names:
            if state.get(name) is None:
                with untraced():
                    if name == "step":
                        state[name] = parameter.new_zeros((), dtype=dtypes.float32)
                    else:
                        state[name] = full_like(parameter, start)
            elif name != "step" and state[name]._layout.shape != parameter._layout.shape:
                raise RuntimeError(
                    f"{type(self).__name__}: a parameter of shape {tuple(parameter.shape)} has "
                    f"state of shape {tuple(state[name].shape)}. Was it loaded from another model?"
                )
        return [state[name] for name in names]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        self._step_unless(None)
        return loss

    def _step_unless(self, skip: Tensor | None) -> None:
        with Mode(grad_enabled=False, autocast={}):
            for group in self.param_groups:
                pairs = [(p, grad) for p in group["params"] if (grad := p.grad) is not None]
                self._update(group, pairs, skip)

    def _update(self, group: Group, pairs: Pairs, skip: Tensor | None) -> None:
        raise NotImplementedError


class Update:
    """One group's step on one device: the fed settings as 0-d tensors, and how to write."""

    def __init__(
        self, group: Group, fed: tuple[str, ...], like: Tensor, skip: Tensor | None
    ) -> None:
        numbers = feed(like._storage.backend, lambda: np.array([float(group[x]) for x in fed]))
        self.group, self._settings = group, dict(zip(fed, numbers.unbind(), strict=True))
        self.commit = committer(like, skip)
        if "momentum" in fed and group["momentum"]:  # a replay that finds it 0 keeps the buffers
            self.commit_momentum = committer(like, skip, self["momentum"] == 0)

    def __getitem__(self, name: str) -> Tensor:
        return self._settings[name]

    def gradient(self, parameter: Tensor, grad: Tensor) -> Tensor:
        """With `maximize` and weight decay applied, in a type whose square does not overflow."""
        grad = widen(-grad if self.group["maximize"] else grad)
        return grad + self["weight_decay"] * parameter if self.group["weight_decay"] else grad


class ComposedOptimizer(BuiltInOptimizer):
    """One whose rule is ordinary ops on each parameter, which the compiler fuses."""

    def _update(self, group: Group, pairs: Pairs, skip: Tensor | None) -> None:
        updates: dict[Backend, Update] = {}
        for parameter, grad in pairs:
            backend = parameter._storage.backend
            if backend not in updates:
                updates[backend] = Update(group, self._fed, parameter, skip)
            self._move(parameter, grad, updates[backend])

    def _move(self, parameter: Tensor, grad: Tensor, update: Update) -> None:
        raise NotImplementedError
