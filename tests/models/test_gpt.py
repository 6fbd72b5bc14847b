import math

import pytest

import minifw
from minifw.models import GPT


def test_the_tiny_preset_has_its_published_size_and_deviations():
    model = GPT(65, context=64, layers=4, heads=4, width=128)
    assert sum(p.numel() for p in model.parameters()) == 804_096
    assert model.head.weight is model.tokens.weight
    block = model.blocks[0]
    for layer in model.tokens, model.positions, block.attention.qkv, block.up:
        assert layer.weight.std().item() == pytest.approx(0.02, rel=0.05)
    for layer in block.attention.out, block.down:
        assert layer.weight.std().item() == pytest.approx(0.02 / math.sqrt(8), rel=0.05)


def test_a_prefix_gives_the_same_logits_whatever_follows():
    model = GPT(7, context=8, layers=2, heads=2, width=8, dropout=0.5).eval()
    ids = minifw.randint(0, 7, (3, 8))
    assert model(ids).shape == (3, 8, 7)
    assert minifw.allclose(model(ids)[:, :5], model(ids[:, :5]), atol=1e-6)
    assert not minifw.allclose(model.train()(ids), model(ids))


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="width of 10 cannot be split among 4 heads"):
        GPT(7, context=8, layers=1, heads=4, width=10)
    with pytest.raises(ValueError, match=r"at most 8, but got \(1, 9\)"):
        GPT(7, context=8, layers=1, heads=1, width=4)(minifw.zeros(1, 9, dtype=minifw.int64))
