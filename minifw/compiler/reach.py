"""Finding the Python state that a step can reach.

From the function and its arguments, the walk follows closures, the globals that the code names,
and containers. Of an object it follows only the attributes that some reached code names, so that
a counter beside the model does not force a new trace at every step.

Framework objects take part through three optional members:

- `_unguarded`: names of attributes to leave out;
- `_fed_entries()`: (dict, key) pairs that a replay reads afresh;
- `_lazy_containers()`: containers that one-time set-up may add to.
"""

from __future__ import annotations

import dis
import functools
import io
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from minifw._tensor import Tensor
from minifw.compiler.guards import ATOMS, Guard, attribute_of, entry_of, size_of

LARGEST_GUARDED_ARRAY = 4096  # elements; a guard compares all the bytes at every call
CALLED_BY_THE_FRAMEWORK = ("forward", "backward", "setup_context")
NEVER_CALLED_BY_A_STEP = ("__init__", "__post_init__", "__repr__", "__str__", "__del__")
REFLECTION = frozenset({"vars", "getattr", "asdict", "astuple", "__dict__"})
TENSOR_FIELDS = ("_storage", "_layout", "_offset", "_edge")
# What an object of each type passes its calls on to.
WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


def _is_library(module: str | None) -> bool:
    """Whether a module's code is known to keep no state that matters to a step."""
    name = module or ""
    if name.startswith(("minifw.models", "minifw.cli")):
        return False
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("minifw", "numpy", "torch")


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code uses, and all the names that may be attributes."""
    used = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        inner_used, inner_names = _names_in(inner)
        used |= inner_used
        names |= inner_names
    return frozenset(used), frozenset(names)


def _array_bytes(array: Any, _: None) -> bytes:
    return bytes(array.tobytes())


def random_state(source: Any, _: None) -> str:
    if hasattr(type(source), "bit_generator"):
        return repr(source.bit_generator.state)
    if hasattr(source, "getstate"):
        return repr(hash(source.getstate()))
    _, words, *rest = source.get_state()
    return repr((words.tobytes(), rest))


class Reach:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.guards: list[Guard] = []
        self.tensors: list[Tensor] = []
        self.iterators: list[str] = []  # their paths: no guard can tell how far they have run
        self.objects: dict[int, Any] = {}
        self.lazy: set[int] = set()
        # These may change between calls, but a step that changes them cannot be replayed.
        self.random_sources: list[Guard] = []
        self._names = set(CALLED_BY_THE_FRAMEWORK)
        self._unvisited = deque((value, path) for path, value in roots.items())
        self._unnamed: list[tuple[Callable[[Any, Any], Any], Any, str, str]] = []
        self._fed: set[tuple[int, Any]] = set()

        self._note_random_source(random, "random")
        if "numpy.random" in sys.modules:
            self._note_random_source(np.random, "numpy.random")
        while self._unvisited:
            while self._unvisited:
                self._visit(*self._unvisited.popleft())
            self._follow_named_attributes()
        if "param_groups" not in self._names:
            self.guards = [x for x in self.guards if not self._is_fed(x)]

    def _is_fed(self, guard: Guard) -> bool:
        return type(guard.key) is str and (id(guard.holder), guard.key) in self._fed

    def _guard(self, read: Callable[[Any, Any], Any], holder: Any, key: Any, path: str) -> None:
        value = read(holder, key)
        self.guards.append(Guard(read, holder, key, value, path))
        self._unvisited.append((value, path))

    def _note_random_source(self, source: Any, path: str) -> None:
        expected = random_state(source, None)
        self.random_sources.append(Guard(random_state, source, None, expected, path))

    def _follow_named_attributes(self) -> None:
        waiting, self._unnamed = self._unnamed, []
        reflects = not REFLECTION.isdisjoint(self._names)
        for read, holder, name, path in waiting:
            # Reflection can read any data of an instance, but is not assumed to find more code.
            if name in self._names or (reflects and isinstance(read(holder, name), ATOMS)):
                self._guard(read, holder, name, f"{path}.{name}")
            else:
                self._unnamed.append((read, holder, name, path))

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, ATOMS) or id(value) in self.objects:
            return
        self.objects[id(value)] = value
        if type(value) in WRAPPED:
            self._unvisited += ((getattr(value, name), path) for name in WRAPPED[type(value)])
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._unnamed += ((entry_of, vars(value), name, path) for name in vars(value))
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, Tensor):
            self._visit_tensor(value, path)
        elif isinstance(value, np.ndarray):
            if value.size <= LARGEST_GUARDED_ARRAY:
                self._guard(_array_bytes, value, None, path)
        elif type(value).__name__ in ("Random", "RandomState") or hasattr(
            type(value), "bit_generator"
        ):
            self._note_random_source(value, path)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(path)
        else:
            self._visit_contents(value, path)
            self._visit_instance(value, path)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._guard(attribute_of, cell, "cell_contents", name)
        if _is_library(function.__globals__.get("__name__")):
            return
        used, names = _names_in(code)
        self._names |= names
        for name in sorted(used):
            self._guard(entry_of, function.__globals__, name, name)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._unvisited.append((defaults, f"the defaults of {function.__name__}"))
        attributes = vars(function)
        self._unnamed += ((entry_of, attributes, name, function.__name__) for name in attributes)

    def _visit_class(self, kind: type) -> None:
        self._unvisited += ((base, base.__name__) for base in kind.__bases__)
        if _is_library(kind.__module__):
            return
        for name, member in vars(kind).items():
            is_special = name.startswith("__") and name not in NEVER_CALLED_BY_A_STEP
            if is_special and isinstance(member, types.FunctionType):
                self._unvisited.append((member, name))
            elif not name.startswith("__"):
                self._unnamed.append((entry_of, vars(kind), name, kind.__name__))

    def _visit_tensor(self, tensor: Tensor, path: str) -> None:
        self.tensors.append(tensor)
        tensor._current_edge()
        self.guards += (Guard(getattr, tensor, x, getattr(tensor, x), path) for x in TENSOR_FIELDS)
        self._guard(getattr, tensor._own_leaf(), "hooks", f"the hooks of {path}")
        if tensor._base is not None:
            self.guards.append(Guard(getattr, tensor._base, "_edge", tensor._base._edge, path))
        self._unnamed += ((entry_of, vars(tensor), name, path) for name in vars(tensor))

    def _visit_contents(self, value: Any, path: str) -> None:
        if isinstance(value, dict | list | deque | set):
            self._guard(size_of, value, None, f"len({path})")
        if isinstance(value, dict):
            for key in value:
                label = repr(key) if isinstance(key, ATOMS) else "..."
                self._guard(entry_of, value, key, f"{path}[{label}]")
                self._unvisited.append((key, f"a key of {path}"))
        elif isinstance(value, list | deque):
            for index in range(len(value)):
                self._guard(operator.getitem, value, index, f"{path}[{index}]")
        elif isinstance(value, set | frozenset | tuple):
            for index, item in enumerate(value):
                self._unvisited.append((item, f"{path}[{index}]"))
                if isinstance(value, set):
                    self._guard(operator.contains, value, item, path)

    def _visit_instance(self, value: Any, path: str) -> None:
        kind = type(value)
        self._unvisited.append((kind, kind.__name__))
        for owner in kind.__mro__:
            members = (n for n, x in vars(owner).items() if type(x) is types.MemberDescriptorType)
            self._unnamed += ((attribute_of, value, name, path) for name in members)
        attributes = vars(value) if kind.__dictoffset__ else None
        if attributes is None:
            return
        self._guard(size_of, attributes, None, f"the attributes of {path}")
        if not any(
            owner.__module__.startswith("minifw.")
            for owner in kind.__mro__
            if _is_library(owner.__module__)
        ):
            self._unnamed += ((entry_of, attributes, name, path) for name in attributes)
            return
        # The framework's own code is not read for names, so all its attributes count.
        for name in attributes:
            if name not in getattr(kind, "_unguarded", ()):
                self._guard(entry_of, attributes, name, f"{path}.{name}")
        if hasattr(kind, "_fed_entries"):
            self._fed.update((id(group), key) for group, key in value._fed_entries())
            self.lazy.update(map(id, value._lazy_containers()))
