"""Other names that PyTorch takes for a keyword."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

from minifw.core.state import Function


def aliases(**names: str) -> Callable[[Function], Function]:
    """With `aliases(axis="dim")`, a function takes `axis=` for `dim=`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            if not keywords:
                return function(*args)
            for alias in names.keys() & keywords.keys():
                if names[alias] in keywords:
                    raise TypeError(f"{function.__name__}: got both {alias} and {names[alias]}.")
                keywords[names[alias]] = keywords.pop(alias)
            return function(*args, **keywords)

        return cast(Function, call)

    return decorate


numpy_keywords = aliases(axis="dim", keepdims="keepdim")
