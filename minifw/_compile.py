"""`minifw.compile`, and the form that it gives a Module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from minifw.compiler.function import CompiledFunction, compile_function
from minifw.core.drawing import Drawing
from minifw.nn.modules.module import Module


class CompiledModule(Module):
    """A Module whose calls are compiled. Everything else is the original's, `_orig_mod`."""

    _orig_mod: Module
    _compiled: Any  # a CompiledFunction, which a type checker would take for a method here

    def __init__(self, module: Module, fullgraph: bool, without: Collection[str] = ()) -> None:
        vars(self).update(_orig_mod=module, _compiled=CompiledFunction(module, fullgraph, without))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    @property
    def fusion_stats(self) -> dict[str, int]:
        return dict(self._compiled.fusion_stats)

    def explain(self) -> str:
        return str(self._compiled.explain())

    def graph(self, *, fused: bool = True) -> Drawing:
        drawing: Drawing = self._compiled.graph(fused=fused)
        return drawing

    def train(self, mode: bool = True) -> CompiledModule:
        self._orig_mod.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def _register(self, kind: str, name: str, value: Any) -> None:
        self._orig_mod._register(kind, name, value)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.load_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> CompiledModule:
        self._orig_mod._apply(*args, **kwargs)
        return self

    def __getitem__(self, key: Any) -> Any:
        return self._orig_mod[key]  # type: ignore[index]

    def apply(self, fn: Callable[[Module], object]) -> CompiledModule:
        self._orig_mod.apply(fn)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, self._compiled.__reduce__()[1]

    def __repr__(self) -> str:
        return f"CompiledModule({self._orig_mod!r})"


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
    without: Collection[str] = (),
) -> Any:
    """Trace a training step, a function or a Module on its first call, and replay it after that.

    The result gives what the original gives, and offers `fusion_stats` and `explain()`. With
    `fullgraph`, a step that cannot be replayed raises instead of running eagerly. `without` names
    passes to switch off. `dynamic`, `backend`, `mode` and `options` are accepted for PyTorch's sake
    and change nothing: each shape gets a trace of its own.
    """
    chosen: dict[str, Any] = {"fullgraph": fullgraph, "disable": disable, "without": without}
    if model is None:
        return functools.partial(compile, backend=backend, mode=mode, **chosen)
    compiled = compile_function(model, backend=backend, mode=mode, **chosen)
    if isinstance(model, Module) and not disable:
        return CompiledModule(model, fullgraph, without)
    return compiled
