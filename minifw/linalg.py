"""Linear algebra."""

from minifw.core.missing import module_getattr
from minifw.ops.eigen import eigh
from minifw.ops.vector_norms import norm, vector_norm

__all__ = ["eigh", "norm", "vector_norm"]
__getattr__ = module_getattr(__name__)
