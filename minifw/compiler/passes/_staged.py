"""The passes of further families, from each one's `PASSES`."""

import importlib
import importlib.util
from typing import Any


def staged(kind: type) -> list[Any]:
    names = [f"{__package__}.{name}" for name in ("convolution", "embeddings", "concat")]
    modules = [importlib.import_module(name) for name in names if importlib.util.find_spec(name)]
    return [each for module in modules for each in module.PASSES if isinstance(each, kind)]
