"""Attention and the transformer's blocks. Where PyTorch lacks an op, its formula judges it."""

import itertools

import torch
from torch.nn import functional as F

from tests.ops.table.entry import FLOATS, Entry, Sample, exactly, inf, mask, refuses, t
from tests.ops.table.fused import ACTIVATIONS, drop
from tests.ops.table.layers import small


def heads(queries=3, keys=5, key_heads=2):
    return small(1, 2, queries, 8), small(1, key_heads, keys, 8), small(1, key_heads, keys, 8)


def by_position(queries=3, keys=5, key_heads=2):
    return small(1, queries, 2, 8), small(1, keys, key_heads, 8), small(1, keys, key_heads, 8)


def in_float64(formula):
    """The formula on widened floats, with its result in the first argument's type."""

    def wide(x):
        if isinstance(x, list):
            return [*map(wide, x)]
        return x.double() if torch.is_tensor(x) and x.is_floating_point() else x

    def oracle(*args, **kwargs):
        return formula(*map(wide, args), **kwargs).to(args[0].dtype)

    return oracle


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    if not (dropout_p or (is_causal and attn_mask is not None)):
        return F.scaled_dot_product_attention(q, k, v, attn_mask, 0.0, is_causal, scale=scale)
    scores = q @ k.mT * (scale or max(q.shape[-1], 1) ** -0.5)
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    if attn_mask is not None:
        scores = scores + (attn_mask.double().log() if attn_mask.dtype is torch.bool else attn_mask)
    return drop(scores.softmax(-1), dropout_p) @ v


def memory_efficient_attention(
    q, k, v, attn_bias=None, dropout_p=0.0, is_causal=False, scale=None, of_q=None, of_k=None
):
    if of_q is not None:
        bounds = [itertools.pairwise(x.tolist()) for x in (of_q, of_q if of_k is None else of_k)]
        parts = []
        for (a, b), (c, d) in zip(*bounds, strict=True):
            bias = None if attn_bias is None else attn_bias[..., a:b, c:d]
            segment = q[:, a:b], k[:, c:d], v[:, c:d]
            parts.append(memory_efficient_attention(*segment, bias, 0.0, is_causal, scale))
        return torch.cat(parts, 1)
    if k.shape[2] != q.shape[2]:
        k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    operands = (x.transpose(1, 2) for x in (q, k, v))
    return attention(*operands, attn_bias, dropout_p, is_causal, scale).transpose(1, 2)


def packed_self_attention(qkv, scale=None):
    q, k, v = qkv.unbind(2)
    return memory_efficient_attention(q, k, v, scale=scale)


def multihead_matmul(x, weight, bias, num_heads, attn_mask=None, scale=None, p=0.0, causal=False):
    qkv = F.linear(x, weight, bias).view(*x.shape[:2], 3, num_heads, x.shape[2] // num_heads)
    return memory_efficient_attention(*qkv.unbind(2), attn_mask, p, causal, scale).flatten(2)


def block(x, branch, ln, dropout_p=0.0, norm_first=False, add_residual=True, eps=1e-5):
    def norm(h):
        return F.layer_norm(h, h.shape[-1:], *ln, eps)

    h = drop(branch(norm(x) if norm_first else x), dropout_p) + (x if add_residual else 0)
    return h if norm_first else norm(h)


def fused_attention(x, *args, attn_mask=None, is_causal=False, attn_dropout_p=0.0, **options):
    def branch(u):
        mixed = multihead_matmul(u, *args[:2], args[6], attn_mask, None, attn_dropout_p, is_causal)
        return F.linear(mixed, *args[2:4])

    return block(x, branch, args[4:6], **options)


def fused_feedforward(x, *args, act="relu", act_dropout_p=0.0, **options):
    def branch(u):
        return F.linear(drop(ACTIVATIONS[act](F.linear(u, *args[:2])), act_dropout_p), *args[2:4])

    return block(x, branch, args[4:6], **options)


def fused_encoder_layer(
    x, first, second, num_heads, is_causal=False, act="relu", dropout_p=0.1, training=True, **rest
):
    p = rest["dropout_p"] = dropout_p * training
    x = fused_attention(x, *first, num_heads, is_causal=is_causal, attn_dropout_p=p, **rest)
    return fused_feedforward(x, *second, act=act, act_dropout_p=p, **rest)


def weight(*shape):
    return t(*shape, low=-0.25, high=0.25)


def offsets(*values, dtype="int32"):
    return exactly(list(values), dtype)


def packed(*cu_seqlens, causal=False, bias=None, keys=5):
    return *by_position(5, keys), bias, 0.0, causal, None, *cu_seqlens


X, QKV = t(1, 5, 16), (weight(48, 16), weight(48))
NORM = t(16, low=0.5, high=1), weight(16)
ATTENTION_PARAMETERS = [*QKV, weight(16, 16), weight(16), *NORM]
MLP_PARAMETERS = [weight(12, 16), weight(12), weight(16, 12), weight(16), *NORM]
BLOCK, MLP = (X, *ATTENTION_PARAMETERS, 2), (X, *MLP_PARAMETERS)
LAYER = X, ATTENTION_PARAMETERS, MLP_PARAMETERS, 2
WIDE = ("float32", "float64")  # rarer samples: on CUDA, each type is several builds

ENTRIES = [
    Entry(
        "F.scaled_dot_product_attention",
        [
            Sample(*heads()),
            Sample(*heads(5, 5), is_causal=True),
            Sample(*heads(), is_causal=True, scale=0.7),
            Sample(*heads(key_heads=1), enable_gqa=True),
            Sample(small(1, 4, 3, 8), *heads()[1:], enable_gqa=True),
            Sample(small(2, 3, 8), small(1, 5, 8), small(1, 5, 8), enable_gqa=True, only=WIDE),
            Sample(*heads(keys=1)),
            Sample(*heads(), mask(3, 5)),
            Sample(*heads(), t(2, 1, 5)),
            Sample(*heads(2, 2), exactly([[True, False], [False, False]], "bool")),
            Sample(*heads(2, 2), exactly([[0, -inf], [-inf, -inf]])),
            Sample(small(2, 3, 4), small(1, 5, 4), small(1, 5, 6)),
            Sample(small(3, 4), small(5, 4), small(5, 6)),
            Sample(small(2, 3, 2, 3, 8), *heads()[1:], t(3, 1, 3, 5), only=WIDE),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "do not fit", t(3, 4), t(5, 6), t(5, 6)),
            refuses(RuntimeError, "one float dtype", t(3, 4), t(5, 4, dtype="float64"), t(5, 4)),
            refuses(
                RuntimeError, "do not divide", t(3, 2, 4), t(2, 2, 4), t(2, 2, 4), enable_gqa=True
            ),
            refuses(RuntimeError, "attn_mask", *heads(), t(3, 5, dtype="int64")),
            refuses(RuntimeError, "attn_mask.*broadcast", *heads(), mask(5, 3)),
        ],
    ),
    Entry(
        "F.scaled_dot_product_attention with dropout",
        [
            Sample(*heads(), dropout_p=0.3),
            Sample(*heads(5, 5), t(5, 5), dropout_p=0.5, is_causal=True, only=WIDE),
        ],
        FLOATS,
        oracle=in_float64(attention),
    ),
    Entry(
        "F.memory_efficient_attention",
        [
            Sample(*by_position()),
            Sample(*by_position(key_heads=1), t(2, 1, 5), 0.3, True, 0.7, only=WIDE),
            Sample(*packed(offsets(0, 2, 2, 5), causal=True)),
            Sample(*packed(offsets(0, 1, 5), offsets(0, 4, 7, dtype="int64"), keys=7), only=WIDE),
            Sample(*packed(offsets(0, 3, 5), offsets(0, 1, 5), causal=True), only=WIDE),
            Sample(*packed(offsets(0, 3, 5), bias=t(5, 5)), only=WIDE),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "batch, positions", t(3, 2, 8), t(3, 2, 8), t(3, 2, 8), own=True),
            refuses(RuntimeError, "attn_bias", *by_position(), t(5, 3)),
            refuses(RuntimeError, "int32 or int64", *packed(t(3)), own=True),
            refuses(RuntimeError, "one length", *packed(offsets(0, 5), offsets(0, 1, 5)), own=True),
            refuses(RuntimeError, "cu_seqlens_q None", *packed(None, offsets(0, 5)), own=True),
            refuses(
                RuntimeError,
                "batch of 1",
                *[t(2, 5, 2, 8)] * 3,
                *packed(offsets(0, 5))[3:],
                own=True,
            ),
            *(
                refuses(
                    IndexError, f"must rise.* hold {bad}[.]", *packed(offsets(*values)), own=True
                )
                for bad, values in [(1, (1, 5)), (4, (0, 4)), (2, (0, 3, 2, 5)), (99, (0, 99))]
            ),
            refuses(
                IndexError, "must rise", *packed(offsets(0, 2, 5), offsets(0, -9, 5)), own=True
            ),
            refuses(IndexError, "must rise", *packed(offsets(0)), own=True),
        ],
        oracle=in_float64(memory_efficient_attention),
        takes_0d=False,
    ),
    Entry(
        "F.packed_self_attention",
        [Sample(small(1, 5, 3, 2, 8)), Sample(small(2, 4, 3, 1, 3), 0.7, only=WIDE)],
        FLOATS,
        [refuses(RuntimeError, "unflatten", t(2, 5, 48), own=True)],
        oracle=in_float64(packed_self_attention),
        takes_0d=False,
    ),
    Entry(
        "F.multihead_matmul",
        [
            Sample(X, *QKV, 2),
            Sample(t(5, 5, 16), QKV[0], None, 2, t(5, 1, 1, 5), 0.2, only=WIDE),
            Sample(t(5, 5, 16), *QKV, 2, mask(1, 1, 5, 5), only=WIDE),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "multihead_matmul.*qkv_weight", X, t(16, 48), None, 2),
            refuses(RuntimeError, "qkv_bias", X, QKV[0], t(16), 2),
            refuses(RuntimeError, "num_heads=3", X, *QKV, 3),
            refuses(RuntimeError, "padding mask", t(2, 5, 16), *QKV, 2, mask(2, 5)),
        ],
        oracle=in_float64(multihead_matmul),
        takes_0d=False,
    ),
    Entry(
        "F.fused_attention",
        [
            Sample(*BLOCK),
            Sample(*BLOCK, norm_first=True, attn_dropout_p=0.3, dropout_p=0.2, only=WIDE),
            Sample(*BLOCK, attn_mask=mask(5, 5), add_residual=False, eps=0.1, only=WIDE),
            Sample(X, QKV[0], None, weight(16, 16), None, None, None, 2, is_causal=True, only=WIDE),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "fused_attention.*out_weight", X, *QKV, t(16, 8), *BLOCK[4:]),
            refuses(ValueError, "fused_attention.*between", *BLOCK, dropout_p=2),
        ],
        oracle=in_float64(fused_attention),
        takes_0d=False,
    ),
    Entry(
        "F.fused_feedforward",
        [
            Sample(*MLP, act="gelu"),
            Sample(*MLP, act_dropout_p=0.3, dropout_p=0.3, norm_first=True, only=WIDE),
            Sample(t(16), *MLP_PARAMETERS, act=None, add_residual=False, only=WIDE),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "w2 must be .16, 12", *MLP[:3], t(12, 16), *MLP[4:]),
            refuses(ValueError, "fused_feedforward: act", *MLP, act="swish", own=True),
        ],
        oracle=in_float64(fused_feedforward),
        takes_0d=False,
    ),
    Entry(
        "F.fused_encoder_layer",
        [
            Sample(*LAYER, act="gelu"),
            Sample(*LAYER, is_causal=True, norm_first=True, training=False, only=WIDE),
        ],
        FLOATS,
        [refuses(ValueError, "hold 2 and 6", X, list(QKV), MLP_PARAMETERS, 2, own=True)],
        oracle=in_float64(fused_encoder_layer),
        takes_0d=False,
    ),
]
