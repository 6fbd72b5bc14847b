"""Linear algebra."""

from minifw.core.missing import module_getattr
from minifw.ops.solvers import LinAlgError, eigh, inv, svd, svdvals
from minifw.ops.vector_norms import norm, vector_norm

__all__ = ["LinAlgError", "eigh", "inv", "norm", "svd", "svdvals", "vector_norm"]
__getattr__ = module_getattr(__name__)
