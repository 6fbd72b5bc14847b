"""Functions that run around a Module's forward and backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from minifw._tensor import Tensor
from minifw.core.op import describe, edges_of
from minifw.core.state import state
from minifw.core.tape import Gradients, Record


class Hook(NamedTuple):
    kind: Literal["before", "after", "before backward", "after backward", "load"]
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


class HookHandle:
    """Keeps a hook on a Module until `remove` is called, or a `with` block ends."""

    def __init__(self, module: Any, hook: Hook, prepend: bool) -> None:
        self._module, self._hook = weakref.ref(module), hook
        others = module._hooks
        vars(module)["_hooks"] = (hook, *others) if prepend else (*others, hook)

    def remove(self) -> None:
        if (module := self._module()) is not None:
            vars(module)["_hooks"] = tuple(x for x in module._hooks if x is not self._hook)

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module that holds its handles gets handles on its own hooks."""
        return _handle_on, (self._module(), self._hook)


def _handle_on(module: Any, hook: Hook) -> HookHandle:
    handle = object.__new__(HookHandle)
    handle._module, handle._hook = (lambda: None) if module is None else weakref.ref(module), hook  # type: ignore[assignment]
    return handle


def of_kind(module: Any, kind: str) -> list[Hook]:
    return [hook for hook in module._hooks if hook.kind == kind]


class Gate(Record):
    """Passes several gradients on at once, by way of a function that may replace them."""

    __slots__ = ("function",)
    function: Callable[[tuple[Any, ...]], Gradients]

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        return self.function(tuple(grads))


def _gated(values: tuple[Any, ...], function: Callable[..., Gradients]) -> tuple[Any, ...] | None:
    """The values with a gate in their history, or None if they have no history."""
    edges = edges_of(values)
    if edges is None:
        return None
    gate = Gate(edges, [describe(x) for x in values], len(values))
    gate.function = function
    # Copies, so that a later write in place cannot change the originals behind the tape's back.
    return tuple(
        x if edge is None else x.detach().clone()._alias((gate, index))
        for index, (x, edge) in enumerate(zip(values, edges, strict=True))
    )


def _replaced(grads: tuple[Any, ...], returned: Any) -> tuple[Any, ...]:
    if returned is not None and (isinstance(returned, Tensor) or len(returned) != len(grads)):
        raise RuntimeError(
            f"a backward hook must return None or a tuple of {len(grads)} gradients."
        )
    return grads if returned is None else tuple(returned)


class _BackwardHooks:
    """Those of one call. One gate sees the outputs' gradients, and another the inputs'."""

    def __init__(self, module: Any) -> None:
        self.module, self.grad_output = module, ()
        self.before, self.after = (of_kind(module, f"{x} backward") for x in ("before", "after"))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        gated = _gated(args, self.at_inputs)
        self.untracked_inputs = len(args) if gated is None else None
        result = self.module.forward(*gated or args, **kwargs)
        is_tuple = isinstance(result, tuple)
        if not (is_tuple or isinstance(result, Tensor)):
            raise TypeError("a module with backward hooks must return a Tensor or a tuple.")
        outputs = _gated(result if is_tuple else (result,), self.at_outputs)
        if outputs is None:
            return result
        return getattr(result, "_make", tuple)(outputs) if is_tuple else outputs[0]

    def at_outputs(self, grads: tuple[Any, ...]) -> Gradients:
        for hook in self.before:
            grads = _replaced(grads, hook.function(self.module, grads))
        self.grad_output = grads
        if self.untracked_inputs is not None:
            self.at_inputs((None,) * self.untracked_inputs)
        return grads

    def at_inputs(self, grads: tuple[Any, ...]) -> Gradients:
        grad_output, self.grad_output = self.grad_output, ()
        for hook in self.after:
            grads = _replaced(grads, hook.function(self.module, grads, grad_output))
        return grads


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result, waiting = None, of_kind(module, "after")

    def run(hook: Hook) -> Any:
        return hook.function(module, args, *[kwargs] * hook.with_kwargs, result)

    try:
        for hook in of_kind(module, "before"):
            changed = hook.function(module, args, *[kwargs] * hook.with_kwargs)
            if changed is not None and hook.with_kwargs:
                args, kwargs = changed
            elif changed is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        backward = _BackwardHooks(module)
        if state.grad_enabled and (backward.before or backward.after):
            result = backward.call(args, kwargs)
        else:
            result = module.forward(*args, **kwargs)
        while waiting:
            if (changed := run(waiting.pop(0))) is not None:
                result = changed
        return result
    finally:
        for hook in waiting:  # only after an error
            if hook.always_call:
                run(hook)
