"""Module: a tree of parameters, buffers and other modules, with a forward function."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from minifw._tensor import Tensor
from minifw.compiler.function import CompiledFunction, compile_function
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.core.layout import MemoryFormat
from minifw.core.missing import missing_name
from minifw.core.modes import no_grad
from minifw.nn.modules.hooks import Hook, HookHandle, call_with_hooks, of_kind
from minifw.nn.modules.loading import EXTRA_STATE, IncompatibleKeys, Loading
from minifw.nn.parameter import Parameter
from minifw.ops.conversion import destination
from minifw.ops.creation import empty_like

_REGISTRIES = {"_parameters": Parameter, "_buffers": Tensor, "_modules": None}


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _without_module(hook: Callable[..., Any], module: Module, *args: Any) -> Any:
    return hook(*args)


def _missing_forward(module: Module, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"Module [{type(module).__name__}] has no forward method.")


class Module:
    """Base class of layers and models. Assigning a Parameter or a Module registers it."""

    forward: Callable[..., Any] = _missing_forward
    training: bool
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _unsaved_buffers: set[str]
    _hooks: tuple[Hook, ...] = ()
    _compiled_call: Any = None
    _may_be_missing: tuple[str, ...] = ()  # entries that older state dicts lack

    def __init__(self) -> None:
        vars(self).update(
            training=True, _parameters={}, _buffers={}, _modules={}, _unsaved_buffers=set()
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled_call is not None:
            return self._compiled_call(*args, **kwargs)
        return call_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_hooks(self, args, kwargs)

    def compile(self, **options: Any) -> None:
        """Compile this module's calls in place. It takes the options of `minifw.compile`."""
        compiled = compile_function(self._call, **options)
        self._compiled_call = compiled if isinstance(compiled, CompiledFunction) else None

    # Hooks

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args)` before forward. What it returns replaces the arguments."""
        return HookHandle(self, Hook("before", hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> HookHandle:
        """Call `hook(module, args, output)` after forward. What it returns replaces the output."""
        return HookHandle(self, Hook("after", hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> HookHandle:
        """Call `hook(module, grad_output)` in backward. It may return another `grad_output`."""
        return HookHandle(self, Hook("before backward", hook), prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> HookHandle:
        """Call `hook(module, grad_input, grad_output)`. It may return another `grad_input`."""
        return HookHandle(self, Hook("after backward", hook), prepend)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Call `hook(module, state_dict, prefix, metadata, strict, missing, unexpected, errors)`
        before loading. It may change the dict, to rename or join weights.
        """
        return HookHandle(self, Hook("load", hook), prepend=False)

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> HookHandle:
        """PyTorch's older name, which scripts still use."""
        own = hook if with_module else functools.partial(_without_module, hook)
        return self.register_load_state_dict_pre_hook(own)

    # Attributes

    def _registry_of(self, name: str) -> str | None:
        return next((kind for kind in _REGISTRIES if name in vars(self).get(kind, ())), None)

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        for kind in _REGISTRIES:
            if name in own.get(kind, ()):
                return own[kind][name]
        raise missing_name(f"{type(self).__name__!r} object", name, self.__dir__)

    def __dir__(self) -> list[str]:
        members = (name for kind in _REGISTRIES for name in vars(self).get(kind, ()))
        return [*super().__dir__(), *(name for name in members if name.isidentifier())]

    def __setattr__(self, name: str, value: Any) -> None:
        current = self._registry_of(name)
        if isinstance(value, Parameter):
            kind = "_parameters"
        elif isinstance(value, Module) and current != "_parameters":
            kind = "_modules"
        elif current is not None:
            kind = current
        else:
            object.__setattr__(self, name, value)
            return
        if current != kind and (current is not None or name in vars(self)):
            delattr(self, name)
        self._register(kind, name, value)

    def __delattr__(self, name: str) -> None:
        if kind := self._registry_of(name):
            del vars(self)[kind][name]
            self._unsaved_buffers.discard(name)
        else:
            object.__delattr__(self, name)

    def _register(self, kind: str, name: str, value: Any) -> None:
        if kind not in vars(self):
            raise AttributeError(f"cannot assign '{name}' before Module.__init__() is called.")
        expected = _REGISTRIES[kind] or Module
        if value is not None and not isinstance(value, expected):
            raise TypeError(
                f"cannot assign a {type(value).__name__} to '{name}': "
                f"expected a {expected.__name__} or None."
            )
        if not name or "." in name:
            raise KeyError(f"{name!r} cannot be a name: it is empty or contains a dot.")
        if name not in vars(self)[kind] and hasattr(self, name):
            raise KeyError(f"attribute '{name}' already exists.")
        vars(self)[kind][name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Keep a tensor that moves with the module, and is saved unless `persistent` is False."""
        self._register("_buffers", name, tensor)
        self._unsaved_buffers = self._unsaved_buffers - {name} | (set() if persistent else {name})

    def add_module(self, name: str, module: Module | None) -> None:
        self._register("_modules", name, module)

    register_module = add_module

    # The tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        seen = {id(None)}
        for name, child in self._modules.items():
            if id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named_tensors(
        self, kind: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        for path, module in owners:
            for name, tensor in getattr(module, kind).items():
                if tensor is not None and not (remove_duplicate and id(tensor) in seen):
                    seen.add(id(tensor))
                    yield _joined(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named_tensors("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named_tensors("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        module = self
        for name in target.split(".") if target else ():
            module = getattr(module, name)
            if not isinstance(module, Module):
                raise AttributeError(f"'{name}' in '{target}' is not a Module.")
        return module

    def _member(self, kind: str, target: str) -> Any:
        path, _, name = target.rpartition(".")
        members = getattr(self.get_submodule(path), kind)
        if name not in members:
            raise AttributeError(f"'{target}' is not among the {kind.lstrip('_')}.")
        return members[name]

    def get_parameter(self, target: str) -> Parameter:
        parameter: Parameter = self._member("_parameters", target)
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        buffer: Tensor = self._member("_buffers", target)
        return buffer

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes and conversion

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be a bool, not {mode!r}.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter._clear_grad(set_to_none)

    def to(
        self,
        *args: Any,
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
        non_blocking: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Move everything, cast what is floating point, and reorder what has four dimensions.

        Parameters keep their identity.
        """
        device, dtype = destination(*args, device=device, dtype=dtype)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"Module.to takes floating point dtypes only, not {dtype}.")

        @functools.cache  # so that ties survive
        def converted(tensor: Tensor) -> Tensor:
            element = dtype if tensor.is_floating_point() else None
            order = memory_format if tensor.ndim == 4 else None
            return tensor.to(device, element, memory_format=order)

        return self._apply(converted)

    def to_empty(self, *, device: DeviceLike | None, recurse: bool = True) -> Self:
        """Give every tensor unwritten memory on a device, as a module built on `meta` needs."""
        emptied = functools.cache(functools.partial(empty_like, device=device))
        return self._apply(emptied) if recurse else self._apply(emptied, recurse)

    @no_grad()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Replace the values of every parameter, gradient and buffer."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for parameter in self.parameters(recurse=False):
            parameter.data = fn(parameter)
            if parameter.grad is not None:
                parameter.grad = fn(parameter.grad)
        for name, buffer in self._buffers.items():
            self._buffers[name] = None if buffer is None else fn(buffer)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: DeviceLike | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    # State

    def _saved_tensors(self) -> dict[str, Tensor]:
        members = {**self._parameters, **self._buffers}.items()
        return {
            name: x for name, x in members if x is not None and name not in self._unsaved_buffers
        }

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, tensor in self._saved_tensors().items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if hasattr(type(self), "get_extra_state"):
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Parameters and persistent buffers by name, sharing their memory."""
        destination = {} if destination is None else destination
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                own = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=own, keep_vars=keep_vars)
        return destination

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """This module's own share of `load_state_dict`. A subclass may extend it."""
        lists = missing_keys, unexpected_keys, error_msgs
        for hook in of_kind(self, "load"):
            hook.function(self, state_dict, prefix, local_metadata, strict, *lists)
        local_metadata["loading"].take(self, state_dict, prefix, missing_keys, error_msgs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy values in, or with `assign` take the tensors.

        An error changes nothing, unless a module extends `_load_from_state_dict`.
        """
        modules = list(self.named_modules(remove_duplicate=False))
        usual = Module._load_from_state_dict
        may_wait = all(type(module)._load_from_state_dict is usual for _, module in modules)
        return Loading(assign, may_wait).run(modules, state_dict, strict)

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._modules.items()]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = textwrap.indent("\n".join([*self.extra_repr().splitlines(), *children]), "  ")
        return f"{type(self).__name__}(\n{body}\n)"
