"""Inverses and decompositions: by LAPACK through NumPy, or on a GPU by cuSOLVER through CuPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.state import interrupt_trace, state
from minifw.core.tape import Gradients
from minifw.ops.creation import eye
from minifw.ops.matmul import product

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Eigenpairs(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SingularTriplets(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class LinAlgError(RuntimeError):
    """A matrix is singular, or a solver could not converge on it."""


class Solver(Op):
    """`solve(linalg, x, **settings)` gives the outputs, with NumPy's `linalg` or with CuPy's."""

    solve: Callable[..., Any]
    failure = "it did not converge. Is every element finite?"

    def __init__(self) -> None:
        super().__init__()
        self.kernel = "solver"

    def all_outputs(self, *inputs: Any, **settings: Any) -> Sequence[Any]:
        if inputs[0].is_cuda:
            interrupt_trace(f"it calls linalg.{self.name}, which waits for the GPU")
        return super().all_outputs(*inputs, **settings)

    def _solved(self, linalg: Any, x: Any, **settings: Any) -> tuple[Any, ...]:
        try:
            return tuple(self.solve(linalg, x, **settings))
        except np.linalg.LinAlgError:
            raise self._error() from None

    def _error(self) -> LinAlgError:
        return LinAlgError(f"{self.name}: {self.failure}")

    def reference(self, x: Array, **settings: Any) -> Any:
        return self._solved(np.linalg, x, **settings)

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        solve = functools.partial(self._solved, **signature.settings)
        return {"solver": self.name, "solve": solve, "error": self._error}


class Inv(Solver):
    failure = "a matrix is singular, and so has no inverse."

    def infer(self, x: Layout) -> Layout:
        return Layout.dense(x.dtype, x.shape)

    def solve(self, linalg: Any, x: Any) -> Any:
        return [linalg.inv(x)]

    def grad_x(self, grad: Tensor, out: Tensor) -> Tensor:
        return -product(product(out.mT, grad), out.mT)


def _finite(x: Any) -> Any:
    """An SVD may never end on other input."""
    if not (abs(x) < math.inf).all():
        raise np.linalg.LinAlgError
    return x


class Svdvals(Solver):
    def infer(self, x: Layout) -> Layout:
        return Layout.dense(x.dtype, (*x.shape[:-2], min(x.shape[-2:])))

    def solve(self, linalg: Any, x: Any) -> Any:
        return [linalg.svd(_finite(x), compute_uv=False)]


class Svd(Solver):
    """x = u @ diag(s) @ vh. With `full`, u and vh are square."""

    outputs = ("u", "s", "vh")

    def infer(self, x: Layout, *, full: bool) -> Any:
        *batch, m, n = x.shape
        k = min(m, n)
        shapes = (m, m if full else k), (k,), (n if full else k, n)
        return [Layout.dense(x.dtype, (*batch, *shape)) for shape in shapes]

    def solve(self, linalg: Any, x: Any, *, full: bool) -> Any:
        return linalg.svd(_finite(x), full_matrices=full)

    def grad_x(self, grads: Gradients, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
        """The vectors that `full` adds are arbitrary, and their gradients are ignored."""
        (of_u, of_s, of_vh), k = grads, s.shape[-1]
        u, vh = u[..., :k], vh[..., :k, :]
        left = u.new_zeros(u.shape) if of_s is None else u * of_s.unsqueeze(-2)
        if of_u is not None:
            left = left + _through_vectors(u, s, of_u[..., :k])
        grad = product(left, vh)
        if of_vh is not None:
            grad = grad + product(u, _through_vectors(vh.mT, s, of_vh[..., :k, :].mT).mT)
        return grad


def _through_vectors(vectors: Tensor, s: Tensor, grad: Tensor) -> Tensor:
    """One side's share of an SVD's gradient, still to be multiplied by the other side's vectors.

    The vectors turn among themselves, over the gaps between squared values, and out of their span.
    """
    row, turns = s.unsqueeze(-2), product(vectors.mT, grad)
    diagonal = eye(s.shape[-1], dtype=dtypes.bool, device=s.device)
    gaps = (row - row.mT).masked_fill(diagonal, 1)
    sums = (row + row.mT).masked_fill(diagonal, 1)
    within = product(vectors, (turns - turns.mT) / gaps * (row / sums))
    if vectors.shape[-2] == s.shape[-1]:
        return within
    return within + (grad - product(vectors, turns)) / row


class Eigh(Solver):
    """x = vectors @ diag(values) @ vectors.mT, from x's lower or upper triangle."""

    outputs = ("values", "vectors")

    def infer(self, x: Layout, *, triangle: Any) -> Any:
        return Layout.dense(x.dtype, x.shape[:-1]), Layout.dense(x.dtype, x.shape)

    def solve(self, linalg: Any, x: Any, *, triangle: Any) -> Any:
        return linalg.eigh(x, triangle)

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


INV, SVDVALS, SVD, EIGH = Inv(), Svdvals(), Svd(), Eigh()


def _check_matrices(op: str, x: Tensor, *, square: bool) -> None:
    fits = x.ndim > 1 and (x.shape[-1] == x.shape[-2] or not square)
    if not fits or x.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(
            f"{op}: expected {'square ' * square}matrices of float32 or float64, but got "
            f"{tuple(x.shape)}, {x.dtype}."
        )


def inv(A: Tensor) -> Tensor:
    """The inverse of each real square matrix. A singular one raises `LinAlgError`."""
    _check_matrices("inv", A, square=True)
    inverse: Tensor = INV.all_outputs(A)[0]
    return inverse


def svd(A: Tensor, full_matrices: bool = True) -> SingularTriplets:
    """`A = U @ diag(S) @ Vh` for real matrices, with `S` descending.

    The signs of each pair of vectors are arbitrary. Their gradients diverge at equal values.
    """
    _check_matrices("svd", A, square=False)
    return SingularTriplets(*SVD.all_outputs(A, full=bool(full_matrices)))


def svdvals(A: Tensor) -> Tensor:
    """The singular values of real matrices, descending."""
    _check_matrices("svdvals", A, square=False)
    if A.requires_grad and state.grad_enabled:  # the gradient needs the vectors
        return svd(A, full_matrices=False).S
    values: Tensor = SVDVALS.all_outputs(A)[0]
    return values


def eigh(A: Tensor, UPLO: str = "L") -> Eigenpairs:
    """Ascending eigenvalues, and eigenvectors as columns, of real symmetric matrices.

    Only the lower ("L") or upper ("U") triangle is read. Each vector's sign is arbitrary.
    """
    _check_matrices("eigh", A, square=True)
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"eigh: UPLO must be 'L' or 'U', not {UPLO!r}.")
    return Eigenpairs(*EIGH.all_outputs(A, triangle=UPLO.upper()))
