"""Finding the Python state that a step can reach.

From the function and its arguments, the walk follows closures, the globals that the code names,
and containers. Of an object it follows only the attributes that some reached code names, so that
a counter beside the model does not force a new trace at every step. Libraries' code is not read:
all the attributes that their classes set up count as named.

Framework objects take part through four optional members:

- `_unguarded`: names of attributes to leave out;
- `_readers`: the only methods of its own for whose sake its attributes need guards;
- `_fed_entries()`: (dict, key) pairs in `param_groups` that a replay reads afresh;
- `_lazy_containers()`: containers in `state` that one-time set-up may add to.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import importlib.util
import io
import operator
import os
import random
import sys
import threading
import types
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from minifw._tensor import Tensor
from minifw.compiler.guards import (
    ATOMS,
    TENSOR_FIELDS,
    Guard,
    attribute_of,
    entry_of,
    first_keys,
    size_of,
)
from minifw.compiler.names import DYNAMIC_SCOPE, names_in, own_attributes, with_inner_code

LARGEST_GUARDED = 2**14  # elements of an array or a container; guards read them all at every call
CALLED_BY_THE_FRAMEWORK = ("forward", "backward", "setup_context")
STANDARD_LIBRARY = os.path.dirname(os.__file__)
CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# What an object of each type passes its calls on to.
WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


def is_library(module: object) -> bool:
    """Whether a module's code is known to keep no state that matters to a step."""
    name = str(module)
    if name.startswith(("minifw.models", "minifw.cli")):
        return False
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:  # unless it is the user's own `code.py` or `trace.py`
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(STANDARD_LIBRARY)
    return package in ("minifw", "numpy", "torch")


def is_plain(value: Any) -> bool:
    """Whether comparing it is enough. An enum's member may have methods and attributes."""
    return isinstance(value, ATOMS) and not isinstance(value, enum.Enum)


def _imported(name: str, package: str | None) -> Iterator[str]:
    """The modules that an import statement can bind."""
    with contextlib.suppress(ImportError):  # which the statement itself would raise
        yield importlib.util.resolve_name(name, package)
    yield name.partition(".")[0]


def _array_bytes(array: Any, _: None) -> bytes:
    return np.asarray(array).tobytes()  # a subclass's own method may have side effects


def _hooks_of(tensor: Tensor, _: None) -> Any:
    return tensor._edge and tensor._edge[0].hooks


def _is_random_source(value: Any) -> bool:
    is_numpy = type(value).__name__ == "RandomState" or hasattr(type(value), "bit_generator")
    return is_numpy or isinstance(value, random.Random)


def _random_state(source: Any, _: None) -> str:
    if hasattr(type(source), "bit_generator"):
        return repr(source.bit_generator.state)
    if hasattr(source, "getstate"):
        return repr(hash(source.getstate()))
    _, words, *rest = source.get_state()
    return repr((words.tobytes(), rest))


class Attribute(NamedTuple):
    """One that is followed as soon as some code is found to name it."""

    read: Callable[[Any, Any], Any]
    holder: Any
    name: str
    path: str  # of the holder
    is_in_module: bool = False
    readers: tuple[str, ...] = ()  # methods, to name one of which is to name it


class Reach:
    """With `ran`, only the code in it is read. Without, all that the step might run."""

    def __init__(self, roots: Mapping[str, Any], ran: Container[object] | None = None) -> None:
        self.guards: list[Guard] = []
        self.tensors: list[Tensor] = []
        self.objects: dict[int, Any] = {}
        self.unguardable: dict[int | str, str] = {}  # a description of each, by its id or name
        # These may change between calls, but a step that changes them cannot be replayed.
        self.random_sources: list[Guard] = []
        self._ran = ran
        self._read: set[str] = set()
        self._called = set(CALLED_BY_THE_FRAMEWORK)
        self._reflects = False
        self._unvisited = deque((value, path) for path, value in roots.items())
        self._unnamed: list[Attribute] = []
        self._classes: set[type] = set()
        self._fed: set[tuple[int, Any]] = set()
        self._lazy: set[int] = set()

        self._note_random_source(random, "random")
        if "numpy.random" in sys.modules:
            self._note_random_source(np.random, "numpy.random")
        while self._unvisited:
            while self._unvisited:
                self._visit(*self._unvisited.popleft())
            self._follow_named_attributes()

    def guards_for_replay(self) -> list[Guard]:
        """Fed entries need no guard, unless the step's own code can read them too."""
        if "param_groups" in self._read:
            return self.guards
        ways_to = Counter(id(guard.expected) for guard in self.guards)

        def is_fed(guard: Guard) -> bool:
            holder = id(guard.holder)
            is_listed = type(guard.key) is str and (holder, guard.key) in self._fed
            return is_listed and ways_to[holder] == 1

        return [guard for guard in self.guards if not is_fed(guard)]

    def may_grow(self, container: Any) -> bool:
        """Whether only the framework's one-time set-up can have added to it."""
        return id(container) in self._lazy and "state" not in self._read

    def _guard(self, read: Callable[[Any, Any], Any], holder: Any, key: Any, path: str) -> None:
        value = read(holder, key)
        self.guards.append(Guard(read, holder, key, value, path))
        self._unvisited.append((value, path))

    def _note_random_source(self, source: Any, path: str) -> None:
        expected = _random_state(source, None)
        self.random_sources.append(Guard(_random_state, source, None, expected, path))

    def _follow_named_attributes(self) -> None:
        if "__match_args__" in self._read:
            self._read.update(*(vars(kind).get("__match_args__", ()) for kind in self._classes))
        waiting, self._unnamed = self._unnamed, []
        for attribute in waiting:
            if self._is_named(attribute):
                read, holder, name, path, *_ = attribute
                self._guard(read, holder, name, f"{path}.{name}")
            else:
                self._unnamed.append(attribute)

    def _is_named(self, attribute: Attribute) -> bool:
        if attribute.name in self._read:
            return True
        if any(name in self._read or name in self._called for name in attribute.readers):
            return True
        is_called = attribute.name in self._called
        if not (is_called or self._reflects):
            return False
        value = attribute.read(attribute.holder, attribute.name)
        is_descriptor = hasattr(type(value), "__get__")
        if callable(value) or is_descriptor or isinstance(value, types.ModuleType):
            # Reflection is not assumed to wander through whole packages.
            return is_called or not attribute.is_in_module
        return self._reflects and not attribute.name.startswith("__")

    def _visit(self, value: Any, path: str) -> None:
        if is_plain(value) or id(value) in self.objects:
            return
        self.objects[id(value)] = value
        if type(value) in WRAPPED:
            self._unvisited += ((getattr(value, name), path) for name in WRAPPED[type(value)])
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._visit_members(vars(value), path, is_in_module=True)
        elif isinstance(value, type):
            self._visit_class(value)
            self._visit_class(type(value))
            self._unvisited += ((getattr(value, name, None), path) for name in CONSTRUCTORS)
            self._unvisited += ((base, base.__name__) for base in value.__bases__)
        elif isinstance(value, Tensor):
            self._visit_tensor(value, path)
        elif isinstance(value, np.ndarray):
            self._visit_array(value, path)
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._visit_getter(value, path)
        elif isinstance(value, random.SystemRandom | threading.local | contextvars.ContextVar):
            self.unguardable[id(value)] = f"{path}, whose state is hidden"
        elif _is_random_source(value):
            self._note_random_source(value, path)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.unguardable[id(value)] = f"the iterator {path}"
        else:
            self._visit_contents(value, path)
            self._visit_instance(value, path)

    def _visit_members(self, members: Any, path: str, *, is_in_module: bool = False) -> None:
        self._guard(size_of, members, None, f"the attributes of {path}")
        self._unnamed += (Attribute(entry_of, members, x, path, is_in_module) for x in [*members])

    def _visit_function(self, function: types.FunctionType) -> None:
        code, label = function.__code__, function.__name__
        if self._ran is not None and code not in self._ran:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":  # which only serves `super()`
                self._guard(attribute_of, cell, "cell_contents", name)
        if is_library(function.__globals__.get("__name__")):
            return
        self._guard(getattr, function, "__code__", f"the code of {label}")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._guard(getattr, function, name, f"the defaults of {label}")
        self._visit_members(vars(function), label)
        for part in with_inner_code(code):
            if self._ran is None or part in self._ran:
                self._visit_code(part, function.__globals__)

    def _visit_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        names = names_in(code)
        self._read |= names.read
        self._called |= names.called
        self._reflects |= names.reflects
        for name in sorted(names.globals):
            self._guard(entry_of, scope, name, name)
        self.unguardable |= {x: f"{x}()" for x in names.globals & DYNAMIC_SCOPE if x not in scope}
        if "import_module" in code.co_names:
            self.unguardable["import_module"] = "import_module()"
        for statement in names.imports:
            modules = _imported(statement, scope.get("__package__"))
            self._unvisited += ((sys.modules.get(name), name) for name in modules)

    def _visit_getter(self, getter: Any, path: str) -> None:
        maker, arguments = made = getter.__reduce__()  # a partial, if there are keywords
        names = [x for x in (*getattr(maker, "args", ()), *arguments) if isinstance(x, str)]
        self._read.update(*(name.split(".") for name in names))
        self._unvisited.append((made, path))

    def _visit_class(self, kind: type) -> None:
        """All but its constructors, which a step cannot run by holding an instance."""
        for owner in kind.__mro__:
            if owner in self._classes or is_library(owner.__module__):
                continue
            self._classes.add(owner)
            if isinstance(owner, enum.EnumType):
                self._visit_contents(tuple(owner), owner.__name__)
            members = vars(owner)
            self._guard(size_of, members, None, f"the attributes of {owner.__name__}")
            for name, member in members.copy().items():
                if not name.startswith("__"):
                    self._unnamed.append(Attribute(entry_of, members, name, owner.__name__))
                elif isinstance(member, types.FunctionType) and name not in CONSTRUCTORS:
                    self._guard(entry_of, members, name, f"{owner.__name__}.{name}")

    def _visit_tensor(self, tensor: Tensor, path: str) -> None:
        self.tensors.append(tensor)
        tensor._current_edge()
        self.guards += (Guard(getattr, tensor, x, getattr(tensor, x), path) for x in TENSOR_FIELDS)
        self._guard(getattr, tensor._own_leaf(), "hooks", f"the hooks of {path}")
        self._guard(getattr, tensor._own_leaf(), "listener", f"the parallel wrapper of {path}")
        if not tensor.is_leaf:
            hooks = _hooks_of(tensor, None)
            self.guards.append(Guard(_hooks_of, tensor, None, hooks, f"the hooks of {path}"))
        if tensor._base is not None:
            self.guards.append(Guard(getattr, tensor._base, "_edge", tensor._base._edge, path))
        self._visit_members(vars(tensor), path)

    def _visit_array(self, array: Any, path: str) -> None:
        if array.size <= LARGEST_GUARDED:
            self._guard(_array_bytes, array, None, path)
            if array.dtype == object:
                self._visit_contents(tuple(array.flat), path)
        elif array.flags.writeable:
            self.unguardable[id(array)] = f"the large array {path}"

    def _visit_contents(self, value: Any, path: str) -> None:
        if isinstance(value, enum.Enum):
            self._unvisited.append((value._value_, f"{path}.value"))
        if isinstance(value, tuple | frozenset):
            self._unvisited += ((item, f"{path}[{index}]") for index, item in enumerate(value))
        if not isinstance(value, dict | types.MappingProxyType | list | deque | set):
            return
        self._guard(size_of, value, None, f"len({path})")
        if len(value) > LARGEST_GUARDED:
            self.unguardable[id(value)] = f"the large {type(value).__name__} {path}"
        elif isinstance(value, list | deque):
            for index in range(len(value)):
                self._guard(operator.getitem, value, index, f"{path}[{index}]")
        else:
            read = operator.contains if isinstance(value, set) else entry_of
            if read is entry_of and (count := len(value)) > 1:
                order = first_keys(value, count)
                self.guards.append(Guard(first_keys, value, count, order, f"the order of {path}"))
            for key in list(value):
                label = repr(key) if isinstance(key, ATOMS) else "..."
                self._guard(read, value, key, f"{path}[{label}]")
                self._unvisited.append((key, f"a key of {path}"))

    def _visit_instance(self, value: Any, path: str) -> None:
        kind = type(value)
        self._visit_class(kind)
        for owner in kind.__mro__:
            members = vars(owner).copy()  # another thread may add to it
            slots = (n for n, x in members.items() if type(x) is types.MemberDescriptorType)
            self._unnamed += (Attribute(attribute_of, value, name, path) for name in slots)
        attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
        if attributes is None:
            return
        self.guards.append(Guard(getattr, value, "__class__", kind, f"the class of {path}"))
        self._guard(size_of, attributes, None, f"the attributes of {path}")
        libraries = [own_attributes(x) for x in kind.__mro__ if is_library(x.__module__)]
        if readers := getattr(kind, "_readers", ()):
            libraries = []
        for name in attributes:
            if name in getattr(kind, "_unguarded", ()):
                continue
            if any(name in names for names in libraries):
                self._guard(entry_of, attributes, name, f"{path}.{name}")
            else:
                self._unnamed.append(Attribute(entry_of, attributes, name, path, False, readers))
        if hasattr(kind, "_fed_entries"):
            self._fed.update((id(group), key) for group, key in value._fed_entries())
            self._lazy.update(map(id, value._lazy_containers()))
