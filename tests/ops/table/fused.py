"""Dropout and the fused ops, against their formulas. The mask is plain dropout's on the CPU."""

import functools

import torch
from torch.nn import functional as F

import minifw
from tests.ops.table.entry import FLOATS, ONCE, Entry, Sample, exactly, refuses, t
from tests.oracle import make, values

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def drop(x, p, training=True):
    factors = minifw.nn.functional.dropout(minifw.ones(x.shape, dtype=minifw.float64), p, training)
    return x * make(torch, values(factors))


def biased(x, bias):
    return x.double() if bias is None else x.double() + bias


def dropout(x, p=0.5, training=True):
    return drop(x, p).to(x.dtype) if training and p else F.dropout(x, p, training)


def bias_dropout_add(x, residual, bias=None, p=0.0, training=True):
    result = residual + drop(biased(x, bias), p, training)
    return result.to(torch.promote_types(x.dtype, residual.dtype))


def bias_act_dropout(x, bias=None, act="gelu", p=0.0, training=True):
    return drop(ACTIVATIONS[act](biased(x, bias)), p, training).to(x.dtype)


def bias_dropout_add_layer_norm(
    x, residual, bias=None, weight=None, shift=None, p=0.0, return_sum=False, eps=1e-5
):
    h = bias_dropout_add(x, residual, bias, p)
    affine = (None if term is None else term.double() for term in (weight, shift))
    result = F.layer_norm(h.double(), h.shape[-1:], *affine, eps).to(h.dtype)
    return (result, h) if return_sum else result


def rotary_embedding(x, cos, sin, interleaved=False):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = torch.complex(a.double(), b.double()) * torch.complex(cos.double(), sin.double())
    members = turned.real, turned.imag
    return (torch.stack(members, -1).flatten(-2) if interleaved else torch.cat(members, -1)).to(x)


MASTER = {"dtype": "float32"}  # under autocast, the residual and the vectors stay float32

ENTRIES = [
    Entry(
        "F.dropout",
        [
            Sample(t(3, 8), 0.3),
            Sample(t(2, 3, 5)),
            Sample(t(8), 0.0),
            Sample(t(8), 1.0),
            Sample(t(8), 0.5, False),
        ],
        FLOATS,
        [refuses(ValueError, "between 0 and 1", t(3), p) for p in (-0.1, 1.5)],
        oracle=dropout,
    ),
    Entry(
        "F.bias_dropout_add",
        [
            Sample(t(3, 8), t(3, 8), t(8), 0.3),
            Sample(t(2, 3, 5), t(2, 3, 5), t(5), 0.5),
            Sample(t(3, 8), t(3, 8)),
            Sample(t(3, 8), t(3, 8), t(8), 1.0, only=ONCE),
            Sample(t(3, 8, constant=True), t(3, 8), t(8), 0.5, False),
            Sample(t(3, 8), t(3, 8, **MASTER), t(8, **MASTER), 0.3, only=["bfloat16"]),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "equal in shape", t(3, 8), t(8), own=True),
            refuses(RuntimeError, "bias has shape", t(3, 8), t(3, 8), t(3), own=True),
            refuses(RuntimeError, "floating", t(8, dtype="int64"), t(8), own=True),
        ],
        oracle=bias_dropout_add,
        takes_0d=False,
    ),
    Entry(
        "F.bias_act_dropout",
        [
            Sample(t(3, 8), t(8), "gelu", 0.3),
            *(Sample(t(2, 3, 5), t(5), act, 0.5) for act in (None, "relu", "silu")),
            Sample(t(3, 8), act="gelu_tanh"),
            Sample(t(3, 8), t(8), "gelu", 1.0, only=ONCE),
            Sample(exactly([[1.0, -2.0, 0.0]]), exactly([-1.0, 2.0, 0.5]), "relu", only=ONCE),
            Sample(t(3, 8), t(8, **MASTER), "gelu", 0.3, only=["bfloat16"]),
        ],
        FLOATS,
        [refuses(ValueError, "act must be", t(8), act="swish", own=True)],
        oracle=bias_act_dropout,
        takes_0d=False,
    ),
    Entry(
        "F.bias_dropout_add_layer_norm",
        [
            Sample(t(3, 8), t(3, 8), t(8), t(8), t(8), 0.3, True),
            Sample(t(2, 3, 5), t(2, 3, 5), t(5), t(5), p=0.5, eps=0.1),
            Sample(t(3, 8), t(3, 8)),
            Sample(t(3, 8), t(3, 8), t(8), t(8), t(8), 1.0, True, only=ONCE),
            Sample(t(3, 8), t(3, 8, **MASTER), *[t(8, **MASTER)] * 3, 0.3, True, only=["bfloat16"]),
        ],
        FLOATS,
        [refuses(RuntimeError, "ln_weight has shape", t(3, 8), t(3, 8), None, t(3), own=True)],
        oracle=bias_dropout_add_layer_norm,
    ),
    Entry(
        "F.rotary_embedding",
        [
            Sample(t(2, 3, 16), t(3, 8), t(3, 8)),
            Sample(t(2, 3, 16), t(3, 8), t(3, 8), True),
            *(Sample(t(3, 2, 6), t(3, 1, 3), t(1), pairs) for pairs in (False, True)),
            Sample(t(3, 16), t(3, 8, **MASTER), t(3, 8, **MASTER), only=["bfloat16"]),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "even number", t(3, 5), t(2), t(2), own=True),
            refuses(RuntimeError, "pass one half", t(3, 8), t(3, 8), t(3, 8), own=True),
        ],
        oracle=rotary_embedding,
        takes_0d=False,
    ),
]
