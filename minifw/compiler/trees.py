"""Nested tuples, lists, dicts and dataclasses, taken apart and put together again."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, TypeAlias

from minifw._tensor import Tensor
from minifw.compiler.guards import ATOMS

Structure: TypeAlias = "tuple[type, Any, tuple[Structure, ...]] | None"  # None stands for a leaf


def _is_plain_data(value: Any) -> bool:
    """A batch or a configuration is. A trainer that happens to be a dataclass is not."""
    if isinstance(value, (Tensor, *ATOMS)):
        return True
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain_data, value.values() if isinstance(value, dict) else value))
    is_dataclass = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_dataclass and not callable(value) and _is_plain_data(vars(value))


def classes_in(structure: Structure) -> Iterator[type]:
    if structure is not None:
        kind, _, parts = structure
        yield kind
        for part in parts:
            yield from classes_in(part)


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Append the tree's leaves to `leaves`, and return its hashable structure."""
    kind = type(tree)
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        keys, children = None, tree
    elif kind in (dict, OrderedDict):
        keys, children = tuple(tree), tree.values()
    elif dataclasses.is_dataclass(kind) and _is_plain_data(tree):
        keys, children = tuple(vars(tree)), vars(tree).values()
    else:
        leaves.append(tree)
        return None
    return kind, keys, tuple(flatten(child, leaves) for child in children)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    children = [unflatten(part, leaves) for part in parts]
    if keys is None:
        return kind(children) if kind in (tuple, list) else kind(*children)
    if kind in (dict, OrderedDict):
        return kind(zip(keys, children, strict=True))
    instance: Any = object.__new__(kind)
    vars(instance).update(zip(keys, children, strict=True))
    return instance
