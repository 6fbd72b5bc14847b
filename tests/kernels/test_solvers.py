"""The solvers that a GPU chooses by size."""

import numpy as np
import pytest

import minifw
from tests.oracle import make, values

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("size", [1, 3, 16, 32, 33])
def test_inverses_pivot(size, cuda):
    matrices = RANDOM.normal(size=(10, size, size))
    matrices[0] = np.eye(size)[RANDOM.permutation(size)]
    matrices[1, 0, 0] = 1e-30
    found = values(minifw.linalg.inv(make(minifw, matrices, cuda)))
    np.testing.assert_allclose(found, np.linalg.inv(matrices), rtol=1e-8, atol=1e-12)


def test_one_singular_matrix_in_a_batch_is_an_error_but_a_nan_is_not(cuda):
    matrices = minifw.eye(2, device=cuda).repeat(20, 1, 1)
    matrices[3, 0, 0] = np.nan
    assert minifw.linalg.inv(matrices).isnan().flatten(1).any(1).nonzero().tolist() == [[3]]
    matrices[11] = minifw.tensor([3.0, 1.0])
    with pytest.raises(minifw.linalg.LinAlgError, match="singular"):
        minifw.linalg.inv(matrices)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("shape", "rank"), [((90, 50), 50), ((50, 90), 7), ((40, 40), 0)], ids=str)
def test_singular_vectors_are_orthonormal_at_any_rank(shape, rank, full, cuda):
    matrix = RANDOM.normal(size=(shape[0], rank)) @ RANDOM.normal(size=(rank, shape[1]))
    u, s, vh = map(values, minifw.linalg.svd(make(minifw, matrix, cuda), full))
    np.testing.assert_allclose(s, np.linalg.svd(matrix, compute_uv=False), atol=1e-10)
    np.testing.assert_allclose(u[:, : len(s)] * s @ vh[: len(s)], matrix, atol=1e-10)
    for vectors in u.T, vh:
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(len(vectors)), atol=1e-10)
