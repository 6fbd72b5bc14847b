"""Eigenvalues and eigenvectors of symmetric matrices, by LAPACK."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.tape import Gradients
from minifw.ops.creation import eye
from minifw.ops.matmul import product

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Eigenpairs(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Eigh(Op):
    """x = vectors @ diag(values) @ vectors.mT, from x's lower or upper triangle."""

    outputs = ("values", "vectors")

    def infer(self, x: Layout, *, triangle: Any) -> Any:
        return Layout.dense(x.dtype, x.shape[:-1]), Layout.dense(x.dtype, x.shape)

    def reference(self, x: Array, *, triangle: Any) -> Any:
        try:
            return tuple(np.linalg.eigh(x, triangle))
        except np.linalg.LinAlgError:
            raise RuntimeError("eigh: it did not converge. Is every element finite?") from None

    def grad_x(self, grads: Gradients, values: Tensor, vectors: Tensor) -> Tensor:
        """In the eigenvectors' basis, the values' gradient is the diagonal. The vectors' is the
        antisymmetric part of theirs, over the gaps between eigenvalues.
        """
        of_values, of_vectors = grads
        diagonal = eye(values.shape[-1], dtype=dtypes.bool, device=values.device)
        inner = vectors.new_zeros(vectors.shape)
        if of_vectors is not None:
            turns = product(vectors.mT, of_vectors)
            gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
            inner = (turns - turns.mT) / (2 * gaps.masked_fill(diagonal, 1))
        if of_values is not None:
            inner = of_values.unsqueeze(-2).where(diagonal, inner)
        return product(product(vectors, inner), vectors.mT)


EIGH = Eigh()


def eigh(A: Tensor, UPLO: str = "L") -> Eigenpairs:
    """Ascending eigenvalues, and eigenvectors as columns, of real symmetric matrices.

    Only the lower ("L") or upper ("U") triangle is read. Each vector's sign is arbitrary. A GPU
    tensor is solved on the CPU, with a warning.
    """
    is_square = A.ndim > 1 and A.shape[-1] == A.shape[-2]
    if not is_square or A.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(
            "eigh: expected square matrices of float32 or float64, but got "
            f"{tuple(A.shape)}, {A.dtype}."
        )
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"eigh: UPLO must be 'L' or 'U', not {UPLO!r}.")
    if not A.is_cuda:
        return Eigenpairs(*EIGH.all_outputs(A, triangle=UPLO.upper()))
    warnings.warn(
        f"eigh: minifw has no solver for {A.device}, so the matrices go to the CPU and back. "
        "Pass A.cpu() to do that yourself.",
        stacklevel=2,
    )
    return Eigenpairs(*(x.to(A.device) for x in eigh(A.cpu(), UPLO)))
