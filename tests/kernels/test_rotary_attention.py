"""Rotary positions inside attention's backward. Only Hopper has the kernel."""

import pytest

import minifw
from minifw.nn import functional as F
from tests.kernels.helpers import relative_error

pytestmark = pytest.mark.gpu
BATCH, HEADS, LENGTH = 3, 4, 300
EPSILON = {minifw.bfloat16: 2**-7, minifw.float16: 2**-10}


def by_halves(x, cos, sin):
    return x * cos + minifw.cat([-x[..., 32:], x[..., :32]], -1) * sin


def interleaved(x, cos, sin):
    return F.rotary_embedding(x, cos, sin, interleaved=True)


def by_position(x, cos, sin):
    return F.rotary_embedding(x.transpose(1, 2), cos[:, None], sin[:, None]).transpose(1, 2)


ROTATIONS = {  # with the tables' shape, and whether the kernel takes them
    "halves": (F.rotary_embedding, (LENGTH, 32), True),
    "interleaved": (interleaved, (LENGTH, 32), True),
    "whole rows of angles": (by_halves, (BATCH, 1, LENGTH, 64), True),
    "before the transpose": (by_position, (LENGTH, 32), True),
    "angles per head": (F.rotary_embedding, (HEADS, LENGTH, 32), False),
}


@pytest.mark.parametrize("name", ROTATIONS)
@pytest.mark.parametrize(
    ("dtype", "table_type", "key_heads"),
    [(minifw.bfloat16, minifw.float32, HEADS), (minifw.float16, minifw.float16, 2)],
    ids=["bfloat16", "float16, grouped"],
)
def test_it_gives_what_separate_kernels_give_in_float32(name, dtype, table_type, key_heads, cuda):
    rotate, table_shape, is_taken = ROTATIONS[name]
    key_heads = key_heads if is_taken else HEADS
    angles = 3 * minifw.randn(table_shape, device=cuda)
    cos, sin = angles.cos().to(table_type), angles.sin().to(table_type)
    packed = minifw.randn(BATCH, LENGTH, HEADS + 2 * key_heads, 64, device=cuda).to(dtype)
    upstream = minifw.randn(BATCH, HEADS, LENGTH, 64, device=cuda).to(dtype)

    def step(packed, cos, sin):
        q, k, v = (x.transpose(1, 2) for x in packed.split([HEADS, key_heads, key_heads], 2))
        q, k = (rotate(x, cos, sin).to(v) for x in (q, k))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return minifw.autograd.grad(out, packed, upstream.to(out))[0]

    inputs = packed.requires_grad_(), cos, sin
    compiled, expected = minifw.compile(step), step(*(x.float() for x in inputs))
    for _ in range(2):
        assert relative_error(compiled(*inputs), expected) < EPSILON[dtype]
    on_hopper = minifw.cuda.get_device_capability() == (9, 0)
    assert compiled.fusion_stats["rotary_into_attention"] == (is_taken and on_hopper)
