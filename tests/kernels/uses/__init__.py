"""Per family, a `use(backend, dtype)` that asks for each of its kernels, for NVRTC to compile."""

import importlib
import pkgutil

USES = [
    importlib.import_module(module.name).use
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
]
