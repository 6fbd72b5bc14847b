"""Random steps made of what the passes look for give the same results, eager and compiled."""

from collections import Counter

import pytest

from tests.compiler import blocks


def test_random_blocks_on_the_cpu():
    fired = sum((blocks.compare(seed, "cpu") for seed in range(40)), Counter())
    assert fired.keys() >= {"attention", "rotary", "norm_by_hand", "add_norm", "chunked_head"}


@pytest.mark.gpu
def test_random_blocks_on_a_gpu():
    assert sum(blocks.compare(seed, "cuda")["row_group"] for seed in range(12))
