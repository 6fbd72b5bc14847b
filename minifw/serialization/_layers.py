"""Whole modules that PyTorch pickled: which of its layers become minifw's."""

from __future__ import annotations

from typing import Any

from minifw import nn
from minifw.serialization._source import Unreadable

ADVICE = "In PyTorch, save the model's state_dict() instead"
# Those that keep their settings under PyTorch's names, and nothing else.
ALIKE = frozenset(
    [
        "Module",
        "Sequential",
        "ModuleList",
        "ModuleDict",
        "Identity",
        "Linear",
        "Embedding",
        "LayerNorm",
        "RMSNorm",
        "Dropout",
        "Flatten",
        "ReLU",
        "ReLU6",
        "LeakyReLU",
        "LogSoftmax",
        "ConvTranspose2d",
        "SiLU",
        "GELU",
        "Tanh",
        "Sigmoid",
        "Softmax",
        "Conv1d",
        "Conv2d",
        "BatchNorm1d",
        "BatchNorm2d",
        "MaxPool1d",
        "MaxPool2d",
        "AvgPool1d",
        "AvgPool2d",
        "AdaptiveAvgPool1d",
        "AdaptiveAvgPool2d",
    ]
)
# Settings that a layer here might not read, with the only value for which that is right.
ASSUMED: dict[str, dict[str, Any]] = {
    "Embedding": {"max_norm": None, "scale_grad_by_freq": False},
    "Conv1d": {"padding_mode": "zeros"},
    "Conv2d": {"padding_mode": "zeros"},
}


def counterpart(module: str, name: str) -> Any:
    """minifw's class or function for one of PyTorch's."""
    if module.startswith("torch.nn.modules.") and name in ALIKE:
        return getattr(nn, name)
    if module in ("torch.nn.functional", "torch._C._nn") and name in nn.functional.__all__:
        return getattr(nn.functional, name)
    if module == "torch":
        raise Unreadable(f"it holds torch.{name}, which minifw lacks")
    raise Unreadable(f"it holds {module}.{name}, which minifw cannot restore. {ADVICE}")


def is_pytorchs(target: object, state: object) -> bool:
    has_mark = isinstance(state, dict) and "_non_persistent_buffers_set" in state
    return has_mark and isinstance(target, nn.Module)


def restore(target: nn.Module, state: dict[str, Any]) -> None:
    kinds = [x.__name__ for x in type(target).__mro__ if x.__module__.startswith("minifw.nn.")]
    label, own = type(target).__name__, dict(state)
    if kinds[0] not in ALIKE:
        raise Unreadable(f"it holds {label}, a {kinds[0]}, which minifw cannot restore. {ADVICE}")
    for name, assumed in ASSUMED.get(kinds[0], {}).items():
        if state.get(name, assumed) != assumed:
            raise Unreadable(f"its {label} has {name}={state[name]!r}. {ADVICE}")
    for name in state:
        if name.startswith("_") and "_hook" in name and own.pop(name):
            raise Unreadable(f"its {label} has hooks. {ADVICE}")
    own["_unsaved_buffers"] = own.pop("_non_persistent_buffers_set")
    nn.Module.__init__(target)
    vars(target).update(own)
