"""Philox's bits, and the distributions made from them. Seeds are fixed, so no test is flaky."""

import itertools

import numpy as np
import pytest
from scipy import stats

import minifw
from minifw.nn import functional as F
from minifw.ops.philox import CHUNK, draws, philox
from tests.oracle import assert_close, values

UNLIKELY = 1e-3

# Random123's known-answer vectors: counter, key, output.
KNOWN_ANSWERS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def words(text):
    return np.array([int(word, 16) for word in text.split()], np.uint32)


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_philox_gives_the_published_vectors(counter, key, output):
    np.testing.assert_array_equal(philox(words(counter)[None], words(key))[0], words(output))


def test_the_first_draw_of_seed_zero_is_the_first_vector(device):
    expected = (words(KNOWN_ANSWERS[0][2]) >> 8) / 2**24
    np.testing.assert_array_equal(values(minifw.rand(4, device=device)), expected)


def test_counters_run_on_across_chunks():
    last = philox(np.array([[CHUNK, 0, 0, 0]], np.uint32), words("0 0"))[0]
    np.testing.assert_array_equal(values(minifw.rand(4 * CHUNK + 4)[-4:]), (last >> 8) / 2**24)


def test_every_device_gives_the_same_bits(device):
    def draws(where):
        minifw.manual_seed(2**63 + 2**32 + 5)
        kinds = minifw.float32, minifw.float64, minifw.bfloat16, minifw.float16
        return [
            *(minifw.rand(1001, dtype=kind, device=where) for kind in kinds),
            minifw.randint(-(2**40), 2**40, (1001,), device=where),
            F.dropout(minifw.ones(7, 143, device=where), 0.5),
            minifw.randperm(50, device=where),
        ]

    for found, wanted in zip(draws(device), draws("cpu"), strict=True):
        assert_close(found, wanted, exact=True)


def test_bits_follow_the_logical_index_and_not_the_strides(device):
    expected = minifw.rand(3, 5)
    minifw.manual_seed(0)
    assert_close(minifw.empty(5, 3, device=device).t().uniform_(), expected, exact=True)


@pytest.mark.parametrize("name", ["float32", "float64"])
def test_uniform_and_normal_have_their_distributions(name, device):
    options = {"dtype": getattr(minifw, name), "device": device}
    first, second = (values(minifw.rand(20_000, **options)) for _ in range(2))
    assert stats.kstest(first, "uniform").pvalue > UNLIKELY
    assert stats.pearsonr(first, second).pvalue > UNLIKELY
    assert stats.kstest(values(minifw.randn(20_001, **options)), "norm").pvalue > UNLIKELY
    shifted = values(minifw.empty(5000, **options).normal_(3, 0.5))
    assert stats.kstest(shifted, stats.norm(3, 0.5).cdf).pvalue > UNLIKELY
    scaled = values(minifw.empty(5000, **options).uniform_(-1, 3))
    assert stats.kstest(scaled, stats.uniform(-1, 4).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_half_fraction_never_rounds_up_to_one(name, device):
    fractions = values(minifw.rand(20_000, dtype=getattr(minifw, name), device=device))
    assert (fractions.min(), fractions.max() < 1) == (0, True)


def assert_frequencies(samples, weights):
    counts, weights = np.bincount(samples.ravel(), minlength=len(weights)), np.array(weights)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * samples.size
    assert stats.chisquare(counts[weights > 0], expected).pvalue > UNLIKELY


def test_randint_and_bernoulli_have_their_frequencies(device):
    assert_frequencies(values(minifw.randint(2, 7, (5000,), device=device)), [0, 0] + [1] * 5)
    chances = minifw.tensor([0, 0.3, 1], device=device).expand(5000, 3)
    outcomes = values(minifw.bernoulli(chances)).astype(int)
    for column, weights in zip(outcomes.T[:2], ([1, 0], [7, 3]), strict=True):
        assert column.mean() == pytest.approx(weights[1] / sum(weights), abs=0.02)
    assert not outcomes[:, 0].any() and outcomes[:, 2].all()


def test_randperm_gives_all_orders_equally_often():
    orders = list(itertools.permutations(range(4)))
    drawn = [orders.index(tuple(minifw.randperm(4).tolist())) for _ in range(1200)]
    assert_frequencies(np.array(drawn), [1] * 24)


WEIGHTS = [0, 5, 0, 1, 2, 0.5, 0]


@pytest.mark.parametrize("scale", [1e-300, 1, 3e307])
def test_multinomial_follows_unnormalised_weights(scale, device):
    weights = minifw.tensor(WEIGHTS, dtype=minifw.float64, device=device) * scale
    assert_frequencies(values(minifw.multinomial(weights, 1000, True)), WEIGHTS)
    assert_frequencies(values(minifw.multinomial(weights.expand(400, -1), 1)), WEIGHTS)


def test_multinomial_without_replacement_draws_from_what_is_left(device):
    weights = minifw.tensor(WEIGHTS, device=device).expand(500, -1)
    drawn = values(minifw.multinomial(weights, 4))
    assert (np.sort(drawn) == [1, 3, 4, 5]).all()
    assert_frequencies(drawn[:, 0], WEIGHTS)
    assert_frequencies(drawn[drawn[:, 0] == 1, 1], [0, 0, *WEIGHTS[2:]])


def test_dropout_keeps_the_right_share_and_draws_anew(device):
    ones = minifw.ones(20_000, device=device)
    first, second = (values(F.dropout(ones, 0.2)) for _ in range(2))
    assert set(first) == {0, 1.25}
    pairs = 2 * (first > 0) + (second > 0)
    assert_frequencies(pairs, [0.2 * 0.2, 0.2 * 0.8, 0.8 * 0.2, 0.8 * 0.8])


def test_backward_draws_the_forward_mask_again(device):
    ones = minifw.ones(5, 37, device=device, requires_grad=True)
    kept = F.dropout(ones, 0.4)
    minifw.manual_seed(99)
    F.dropout(ones, 0.4)
    kept.sum().backward()
    assert_close(ones.grad, kept, exact=True)


@pytest.mark.parametrize("span", [7, 2**32 + 1, 2**63 - 1])
def test_integers_are_the_span_times_a_fraction_of_64_bits(span, device):
    minifw.manual_seed(5)
    found = minifw.randint(span, (50,), device=device).tolist()
    bits = draws(np.array([5, 0]), 0, 50, 64).tolist()
    assert found == [each * span >> 64 for each in bits]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("row", [[1, 1, -1], [1, 1, np.nan], [1, 1, np.inf], [0, 0, 0]], ids=str)
def test_multinomial_names_the_row_of_bad_weights(row, count, device):
    weights = minifw.tensor([[1.0, 2, 3], [1, 2, 0], row], device=device)
    with pytest.raises(RuntimeError if device == "cpu" else IndexError, match="row 2 of"):
        weights.multinomial(count).tolist()


def test_bernoulli_takes_only_the_shape_if_it_is_given_a_chance(device):
    drawn = minifw.bernoulli(minifw.full((5000,), 7.0, device=device), 0.2)
    assert_frequencies(values(drawn.long()), [8, 2])
