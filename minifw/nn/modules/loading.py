"""Putting a state dict into a tree of modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from minifw._tensor import Tensor
from minifw.nn.parameter import Parameter

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Loading:
    """One call of `load_state_dict`. If it `may_wait`, it writes only once all is checked."""

    def __init__(self, assign: bool, may_wait: bool) -> None:
        self._assign, self._may_wait = assign, may_wait
        self._writes: list[Callable[[], object]] = []
        self._taken: set[str] = set()
        self._replaced: dict[Tensor, Tensor] = {}

    def _problem(self, key: str, value: Any, tensor: Tensor) -> str | None:
        if not isinstance(value, Tensor):
            return f"{key} is a {type(value).__name__}, not a Tensor."
        if value.shape != tensor.shape:
            return (
                f"size mismatch for {key}: the checkpoint has {tuple(value.shape)}, "
                f"the model {tuple(tensor.shape)}."
            )
        if tensor.is_meta and not (self._assign or value.is_meta):
            return f"{key} is on meta, which holds no values. Pass assign=True."
        return None

    def _write(self, module: Any, name: str, tensor: Tensor, value: Tensor) -> None:
        if not self._assign:
            tensor.detach().copy_(value.detach())
            return
        new = Parameter(value, tensor.requires_grad) if isinstance(tensor, Parameter) else value
        tied = self._replaced.setdefault(tensor, new)  # a tie survives if the values agree
        setattr(module, name, tied if tied is new or new.is_meta or tied.equal(new) else new)

    def take(
        self, module: Any, given: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
    ) -> None:
        """The module's own entries."""
        entries = module._saved_tensors()
        if hasattr(type(module), "set_extra_state"):
            entries[EXTRA_STATE] = None
        for name, tensor in entries.items():
            key = prefix + name
            self._taken.add(key)
            if key not in given:
                missing += [] if name in module._may_be_missing else [key]
            elif tensor is None:
                self._writes.append(functools.partial(module.set_extra_state, given[key]))
            elif problem := self._problem(key, given[key], tensor):
                errors.append(problem)
            else:
                self._writes.append(
                    functools.partial(self._write, module, name, tensor, given[key])
                )
        if not self._may_wait:
            self._flush()

    def _flush(self) -> None:
        while self._writes:
            self._writes.pop(0)()

    def run(
        self, modules: Sequence[tuple[str, Any]], state_dict: Mapping[str, Any], strict: bool
    ) -> IncompatibleKeys:
        given = {key.replace("_orig_mod.", ""): value for key, value in state_dict.items()}
        keys = IncompatibleKeys([], [])
        errors: list[str] = []
        for path, module in modules:
            metadata = {"loading": self, "assign_to_params_buffers": self._assign}
            module._load_from_state_dict(
                given, path and f"{path}.", metadata, strict, *keys, errors
            )
        keys.unexpected_keys.extend(key for key in given if key not in self._taken)
        problems = [
            f"{label} key(s) in state_dict: {', '.join(map(repr, names))}."
            for label, names in zip(("Missing", "Unexpected"), keys, strict=True)
            if strict and names
        ]
        if problems or errors:
            heading = f"Error(s) in loading state_dict for {type(modules[0][1]).__name__}:"
            raise RuntimeError("\n\t".join([heading, *problems, *errors]))
        self._flush()
        return keys
