"""Clipping gradients, and batching sequences."""

from minifw.core.missing import module_getattr
from minifw.nn.utils import rnn
from minifw.nn.utils._clipping import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]
__getattr__ = module_getattr(__name__)
