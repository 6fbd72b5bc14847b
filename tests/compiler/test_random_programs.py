"""Random programs give the same values and gradients, eager and compiled."""

from collections import Counter

import pytest

from tests.compiler import blocks
from tests.compiler.programs import compare


def test_random_programs_on_the_cpu():
    assert sum(compare(seed, "cpu") for seed in range(40)) >= 32


def test_random_programs_on_cuda(cuda):
    assert sum(compare(seed, cuda) for seed in (0, 1)) == 2


def test_random_blocks_on_the_cpu():
    fired = sum((blocks.compare(seed, "cpu") for seed in range(40)), Counter())
    assert fired.keys() >= {"attention", "rotary", "norm_by_hand", "add_norm", "chunked_head"}


@pytest.mark.gpu
def test_random_blocks_on_a_gpu():
    assert sum(blocks.compare(seed, "cuda")["row_group"] for seed in range(12))


@pytest.mark.gpu
def test_more_random_programs_on_a_gpu():
    assert sum(compare(seed, "cuda") for seed in range(4, 24)) >= 15
