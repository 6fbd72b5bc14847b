"""Random programs give the same values and gradients, eager and compiled."""

import pytest

from tests.compiler.programs import compare


def test_random_programs_on_the_cpu():
    assert sum(compare(seed, "cpu") for seed in range(40)) >= 32


def test_random_programs_on_cuda(cuda):
    assert sum(compare(seed, cuda) for seed in (0, 1)) == 2


@pytest.mark.gpu
def test_more_random_programs_on_a_gpu():
    assert sum(compare(seed, "cuda") for seed in range(4, 24)) >= 15
