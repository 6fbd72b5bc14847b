"""Ready-made models, written in plain layers."""

from minifw.core.missing import module_getattr
from minifw.models._gpt import GPT

__all__ = ["GPT"]
__getattr__ = module_getattr(__name__)
