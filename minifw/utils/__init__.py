"""Tools around training: `data`, `checkpoint` and `tensorboard`, each imported on first use."""

from minifw.core.missing import module_getattr

__all__: list[str] = []  # `import *` must not need an extra
__getattr__ = module_getattr(__name__)
