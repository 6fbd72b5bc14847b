"""Keys and values whose heads are repeated are read where they are."""

import pytest

import minifw
from minifw.nn import functional as F
from tests.compiler import patterns
from tests.compiler.patterns import fused, near_misses

B, T, H, D = 2, 3, 4, 8


def trained(body, device="cpu", **options):
    def merged(x, m):
        q, k, v = (each.view(B, T, H, D).transpose(1, 2) for each in (x, x.sin(), x.cos()))
        return body(q, k[:, :2] * 1, v[:, 2:] * 1).transpose(1, 2).reshape(x.shape)

    return patterns.trained(merged, device, shape=(B, T, H * D), **options)


def expanded(x):
    return x[:, :, None].expand(B, 2, 2, T, D).reshape(B, H, T, D)


def by_position(x):
    return x.transpose(1, 2)[:, :, :, None].expand(B, T, 2, 2, D).flatten(2, 3).transpose(1, 2)


def by_hand(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 0.2) @ v


REPEATS = {  # with whether neighbouring heads share
    "expand": (expanded, True),
    "by position": (by_position, True),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, 1), True),
    "one head": (lambda x: x[:, :1].expand(B, H, T, D).contiguous(), True),
    "tiled": (lambda x: x.repeat(1, 2, 1, 1), False),
    "over the batch": (lambda x: x.flatten(0, 1).expand(B, H, T, D).contiguous(), False),
}


@pytest.mark.parametrize("attend", [by_hand, F.scaled_dot_product_attention])
@pytest.mark.parametrize(("repeat", "is_grouped"), REPEATS.values(), ids=REPEATS)
def test_it_fires(attend, repeat, is_grouped):
    compiled = trained(lambda q, k, v: attend(q, repeat(k), repeat(v)))
    assert compiled.fusion_stats["grouped_queries"] == is_grouped


def test_nothing_is_repeated_or_summed_under_autocast(cuda):
    @minifw.autocast(cuda, minifw.bfloat16)
    def body(q, k, v):
        return by_hand(q, expanded(k), expanded(v)).float()

    compiled = trained(body, cuda, precision="bfloat16")
    assert fused(compiled.fusion_stats) == {"attention": 1, "grouped_queries": 1}
    assert "sum" not in [node.name for node, _ in compiled._cache.recordings[0].program._steps]


def meddled(meddle):
    def body(q, k, v):
        return meddle(expanded(k), lambda z: F.scaled_dot_product_attention(q, z, expanded(v)))

    return body


@pytest.mark.parametrize(
    "meddle",
    [patterns.another_user, patterns.written_through_an_alias, patterns.hooked, patterns.detached],
)
def test_it_holds_back(meddle):
    compiled = trained(meddled(meddle))
    assert fused(compiled.fusion_stats) == {}
    assert "grouped_queries" in near_misses(compiled)


def test_it_holds_back_from_a_value_on_another_device(cuda):
    assert trained(meddled(patterns.moved_to(cuda)), warns="moves a tensor").fusion_stats == {}
