"""Every launch that the fused row ops and blocks make, in each direction, and none besides."""

from collections import Counter

import pytest

import minifw
from minifw.autograd import gradcheck
from minifw.nn import functional as F
from tests.kernels.helpers import launches

ROWS, VECTOR = (3, 8), (8,)
EPILOGUE = {"epilogue_forward": 1}, {"epilogue_backward": 1, "finish_sums": 1}
NORM = {"norm_forward": 1}, {"norm_backward": 1, "finish_sums": 1}
MAP = {"map": 1}, {"map": 1}


def embedding_norm(tokens, positions, weight, shift):
    ids = minifw.tensor([[0, 2, 2], [1, 2, 0]], device=tokens.device)
    return F.embedding_sum_layer_norm([ids, ids[:, 1:2]], [tokens, positions], weight, shift)


def rotary(x):
    return F.rotary_embedding(x, *(minifw.tensor([[y] * 4], device=x.device) for y in (0.6, 0.8)))


def group(x, y):
    shared = (x * y + 0.5).tanh()
    return minifw.maximum(shared, x) / (1 + y**2), F.gelu(shared)


def feedforward(*inputs):
    return F.fused_feedforward(*inputs, "gelu", 0.3, 0.3)


def encoder_layer(x, *parameters):
    return F.fused_encoder_layer(x, parameters[:6], parameters[6:], 2, act="gelu")


def chained(*parts):
    """The launches of several ops together, forward and backward."""
    return [sum(map(Counter, direction), Counter()) for direction in zip(*parts, strict=True)]


X, QKV, HEADS = (1, 3, 8), [(24, 8), (24,)], (1, 3, 2, 4)
ATTENTION_PARAMETERS = [*QKV, (8, 8), *[VECTOR] * 3]
MLP_PARAMETERS = [(12, 8), (12,), (8, 12), *[VECTOR] * 3]
ATTENTION = {"attention_forward": 1}, {"attention_backward": 1}
BIAS, RESIDUAL = ({}, {"reduce": 1}), ({}, {"map": 1})  # both are sums of gradients
ATTENTION_BLOCK = chained(ATTENTION, BIAS, NORM, RESIDUAL)
MLP_BLOCK = chained(EPILOGUE, NORM, RESIDUAL)

# Each: the function, its inputs' shapes, and its launches forward and backward.
OPS = {
    "dropout": (lambda x: F.dropout(x, 0.3), [ROWS], EPILOGUE[0], {"epilogue_backward": 1}),
    "bias_dropout_add": (lambda *x: F.bias_dropout_add(*x, 0.3), [ROWS, ROWS, VECTOR], *EPILOGUE),
    "bias_act_dropout": (lambda *x: F.bias_act_dropout(*x, p=0.3), [ROWS, VECTOR], *EPILOGUE),
    "bias_dropout_add_layer_norm": (
        lambda *x: F.bias_dropout_add_layer_norm(*x, 0.3, True),
        [ROWS] * 2 + [VECTOR] * 3,
        *NORM,
    ),
    "skip_layer_norm": (F.skip_layer_norm, [ROWS] * 2 + [VECTOR] * 2, *NORM),
    "linear_add_layer_norm": (  # the products are cuBLASLt's
        lambda *x: F.linear_add_layer_norm(*x, "relu"),
        [(3, 4), (8, 4), VECTOR, ROWS, VECTOR, VECTOR],
        *NORM,
    ),
    "fused_layer_norm": (
        lambda *x: F.fused_layer_norm(*x, 1.5),
        [ROWS, *[VECTOR] * 3, ROWS],
        *NORM,
    ),
    "fused_rms_norm": (F.fused_rms_norm, [ROWS, *[VECTOR] * 3, ROWS], *NORM),
    "embedding_sum_layer_norm": (embedding_norm, [ROWS] * 2 + [VECTOR] * 2, *NORM),
    "rotary_embedding": (rotary, [ROWS], {"rotary": 1}, {"rotary": 1}),
    "swiglu": (F.swiglu, [ROWS] * 2, *MAP),
    "fusion_group": (lambda *x: F.fusion_group(group, *x), [ROWS] * 2, *MAP),
    "fusion_group with a broadcast": (
        lambda *x: F.fusion_group(group, *x),
        [ROWS, VECTOR],
        {"map": 1},
        {"map": 1, "reduce": 1},
    ),
    "scaled_dot_product_attention": (F.scaled_dot_product_attention, [HEADS] * 3, *ATTENTION),
    "memory_efficient_attention": (F.memory_efficient_attention, [HEADS] * 3, *ATTENTION),
    "packed_self_attention": (F.packed_self_attention, [(1, 3, 3, 2, 4)], *ATTENTION),
    "multihead_matmul": (
        lambda *x: F.multihead_matmul(*x, 2),
        [X, *QKV],
        *chained(ATTENTION, BIAS),
    ),
    "fused_attention": (
        lambda *x: F.fused_attention(*x, 2, attn_dropout_p=0.3, dropout_p=0.3),
        [X, *ATTENTION_PARAMETERS],
        *ATTENTION_BLOCK,
    ),
    "fused_feedforward": (feedforward, [X, *MLP_PARAMETERS], *MLP_BLOCK),
    "fused_encoder_layer": (
        encoder_layer,
        [X, *ATTENTION_PARAMETERS, *MLP_PARAMETERS],
        *chained(ATTENTION_BLOCK, MLP_BLOCK),
    ),
}


def leaves(shapes, device, dtype=minifw.float32):
    return [minifw.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


def launched_each_way(function, inputs):
    with launches() as forward:
        outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = [y.detach() for y in outputs]
    with launches() as backward:
        minifw.autograd.grad(outputs, inputs, upstream)
    return [forward, backward]


@pytest.mark.parametrize("name", OPS)
def test_launches(name, cuda):
    function, shapes, *expected = OPS[name]
    assert launched_each_way(function, leaves(shapes, cuda)) == expected


@pytest.mark.parametrize("name", OPS)
def test_float64_gradcheck_runs_the_kernels(name, cuda):
    function, shapes, forward, backward = OPS[name]

    def seeded(*inputs):
        minifw.manual_seed(1)
        return function(*inputs)

    inputs = leaves(shapes, cuda, minifw.float64)
    assert launched_each_way(seeded, inputs) == [forward, backward]
    with launches() as counts:
        assert gradcheck(seeded, inputs, fast_mode=True)
    assert counts.keys() >= {*forward, *backward}


def test_swiglu_reads_the_halves_of_a_packed_tensor_in_place(cuda):
    (packed,) = leaves([(3, 16)], cuda)
    halves = packed.chunk(2, -1)
    assert launched_each_way(F.swiglu, halves) == [*MAP]
    assert minifw.equal(F.swiglu(*halves), F.swiglu(*(half.contiguous() for half in halves)))


def test_int8_is_written_by_the_norm_kernel(cuda):
    x, weight = leaves([ROWS, VECTOR], cuda)
    with launches() as counts:
        F.fused_rms_norm(x, weight, quant_scale=0.5)
        F.fused_layer_norm(x, weight, weight, weight, x, 0.5, 0.4)
    assert counts == {"norm_forward": 2}


def test_autocast_launches_no_cast(cuda):
    (x,), (residual, weight) = leaves([ROWS], cuda, minifw.bfloat16), leaves([ROWS, VECTOR], cuda)

    @minifw.autocast(cuda, minifw.bfloat16)
    def norm(x, residual, weight):
        y, h = F.fused_rms_norm(x, weight, residual=residual)
        assert (y.dtype, h.dtype) == (minifw.bfloat16, minifw.float32)
        return y, h

    assert launched_each_way(norm, [x, residual, weight]) == [*NORM]
