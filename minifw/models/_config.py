"""The keys of a config.json that change results: each has a default, and values that are taken."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Key(NamedTuple):
    default: Any
    wanted: str
    accepts: Callable[[Any], bool]


def size(default: int | None) -> Key:
    """With a default of None, the other sizes decide it."""
    return Key(
        default, "an integer of 1 or more", lambda x: x is default or (type(x) is int and x >= 1)
    )


def number(default: float | None, most: float = math.inf) -> Key:
    wanted = "a number of 0 or more" if most == math.inf else f"a number from 0 to {most}"
    return Key(default, wanted, lambda x: _is_number(x) and 0 <= x <= most)


def positive(default: float | None) -> Key:
    return Key(default, "a number above 0", lambda x: _is_number(x) and x > 0)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def one_of(*values: Any) -> Key:
    """The first is the default."""
    return Key(values[0], " or ".join(map(repr, values)), lambda x: x in values)


def token(default: int | None) -> Key:
    return Key(default, "a token id or None", lambda x: x is None or type(x) is int)


def tokens(default: int | None) -> Key:
    def accepts(value: Any) -> bool:
        return all(map(token(None).accepts, value if isinstance(value, list) else [value]))

    return Key(default, "a token id, a list of them or None", accepts)


def table() -> Key:
    return Key(None, "a dict or None", lambda x: x is None or isinstance(x, dict))


COMMON_KEYS = {
    "initializer_range": number(0.02),
    "pad_token_id": token(None),
    "is_causal": one_of(True),
    "sliding_window": one_of(None),
    "quantization_config": one_of(None),
    "auto_map": one_of(None),  # names code in the repository that defines the model
}


def completed(owner: str, given: Mapping[str, Any], keys: Mapping[str, Key]) -> dict[str, Any]:
    """The given values, checked, and the defaults of the others."""
    if unknown := [name for name in given if name not in keys]:
        raise TypeError(f"{owner} has no setting {unknown[0]!r}. It has: {', '.join(keys)}.")
    config = {name: given.get(name, key.default) for name, key in keys.items()}
    for name, value in config.items():
        if not keys[name].accepts(value):
            raise ValueError(f"{owner}: {name} must be {keys[name].wanted}, not {value!r}.")
    return config
