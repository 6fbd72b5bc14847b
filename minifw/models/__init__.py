"""Ready-made models, written in plain layers."""

from minifw.core.missing import module_getattr
from minifw.models._gpt import GPT
from minifw.models._gpt2 import GPT2
from minifw.models._llama import Llama
from minifw.models._resnet import ResNet

__all__ = ["GPT", "GPT2", "Llama", "ResNet"]
__getattr__ = module_getattr(__name__)
