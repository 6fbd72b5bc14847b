"""The add-and-norm ops, SwiGLU and fusion groups, against their formulas in float64."""

import torch
from torch.nn import functional as F

from tests.ops.table.entry import FLOATS, Entry, Sample, exactly, index, positive, refuses, t


def wide(*terms):
    return [None if term is None else term.double() for term in terms]


def summed(x, bias, residual, alpha=1):
    """h, in the type that it is stored in."""
    h = x.double() if bias is None else x.double() + bias
    if residual is None:
        return h.to(x.dtype)
    if residual.shape != x.shape:
        raise RuntimeError("the op does not broadcast")
    return (h + alpha * residual.double()).to(torch.promote_types(x.dtype, residual.dtype))


def normed(h, weight, shift, eps):
    return F.layer_norm(h.double(), h.shape[-1:], *wide(weight, shift), eps)


def stored(y, h, residual, quant_scale=None, rounding="even", qmin=-127, qmax=127):
    """No sample comes near a tie: tests/ops/test_row_norms.py has those."""
    if quant_scale is None:
        y = y.to(h.dtype)
    else:
        y = (qmax * quant_scale * y).round().clamp(qmin, qmax).to(torch.int8)
    return y if residual is None else (y, h)


def skip_layer_norm(x, residual, weight=None, shift=None, eps=1e-5):
    h = summed(x, None, residual)
    return normed(h, weight, shift, eps).to(h.dtype)


def linear_add_layer_norm(x, matrix, bias, residual, weight=None, shift=None, act=None, eps=1e-5):
    z = F.linear(*wide(x, matrix)).to(x.dtype).double()  # the product is stored
    z = z if bias is None else z + bias
    h = ((z.relu() if act else z) + residual).to(residual.dtype)
    return normed(h, weight, shift, eps).to(h.dtype)


def fused_layer_norm(
    x, weight=None, shift=None, bias=None, residual=None, residual_alpha=1, eps=1e-5, **int8
):
    h = summed(x, bias, residual, residual_alpha)
    return stored(normed(h, weight, shift, eps), h, residual, **int8)


def fused_rms_norm(x, weight=None, norm_bias=None, bias=None, residual=None, eps=1e-5, **int8):
    h = summed(x, bias, residual)
    y = F.rms_norm(h.double(), h.shape[-1:], *wide(weight), eps)
    return stored(y if norm_bias is None else y + norm_bias, h, residual, **int8)


def embedding_sum_layer_norm(ids, tables, weight=None, shift=None, eps=1e-5):
    h = sum(F.embedding(each, table.double()) for each, table in zip(ids, tables, strict=True))
    return normed(h, weight, shift, eps).to(tables[0].dtype)


def swiglu(gate, up):
    return (F.silu(gate.double()) * up).to(torch.result_type(gate, up))


def fusion_group(fn, *inputs):
    results = fn(*wide(*inputs))

    def narrowed(y):
        return y.to(inputs[0].dtype) if y.is_floating_point() else y

    return tuple(map(narrowed, results)) if isinstance(results, tuple) else narrowed(results)


def gated(x, y, z):
    return (x * y + z).tanh() * x.sigmoid()


def several(x, y):
    shared = x.maximum(y) / 2
    return shared.relu() - y, shared.minimum(x * 0.25), x > y


MASTER = {"dtype": "float32"}  # under autocast, the residual and the vectors stay float32
ROWS, VECTOR = t(3, 8), t(8)
INT8_REFUSALS = [
    refuses(ValueError, "positive and finite, not -1.0. Pass None", ROWS, quant_scale=-1, own=True),
    refuses(ValueError, "'even' or 'away', not 0", ROWS, quant_scale=1, rounding=0, own=True),
    refuses(ValueError, "qmax 255 must .* fit in int8", ROWS, quant_scale=1, qmax=255, own=True),
]

ENTRIES = [
    Entry(
        "F.skip_layer_norm",
        [
            Sample(ROWS, ROWS, VECTOR, VECTOR),
            Sample(t(2, 3, 5), t(2, 3, 5), eps=0.1),
            Sample(ROWS, t(3, 8, **MASTER), t(8, **MASTER), only=["bfloat16"]),
        ],
        FLOATS,
        [refuses(RuntimeError, r"skip_layer_norm: .*\(8,\) must be equal", ROWS, VECTOR, own=True)],
        oracle=skip_layer_norm,
    ),
    Entry(
        "F.linear_add_layer_norm",
        [
            Sample(t(3, 4), t(8, 4, low=-0.5, high=0.5), VECTOR, ROWS, VECTOR, VECTOR, "relu"),
            Sample(t(2, 3, 2), t(5, 2, low=-0.5, high=0.5), None, t(2, 3, 5), act="relu", eps=0.1),
            Sample(t(4), t(8, 4, low=-0.5, high=0.5), VECTOR, VECTOR, VECTOR),
        ],
        FLOATS,
        [
            refuses(
                RuntimeError, "linear_add.*out_features", t(3, 4), t(4, 8), None, ROWS, own=True
            ),
            refuses(RuntimeError, r"residual \(8,\)", t(3, 4), t(8, 4), None, VECTOR, own=True),
            refuses(RuntimeError, "Cast", t(3, 4), t(8, 4, dtype="float16"), None, ROWS, own=True),
            refuses(
                ValueError, "one of .'relu'", t(3, 4), t(8, 4), None, ROWS, act="gelu", own=True
            ),
        ],
        oracle=linear_add_layer_norm,
    ),
    Entry(
        "F.fused_layer_norm",
        [
            Sample(ROWS, VECTOR, VECTOR, VECTOR, ROWS, 1.5),
            Sample(t(2, 3, 5), bias=t(5), eps=0.1),
            Sample(ROWS),
            Sample(ROWS, VECTOR, VECTOR, VECTOR, ROWS, 0.5, quant_scale=0.4),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "fused_layer_norm: bias has shape", ROWS, bias=t(3), own=True),
            *INT8_REFUSALS,
        ],
        oracle=fused_layer_norm,
    ),
    Entry(
        "F.fused_rms_norm",
        [
            Sample(ROWS, VECTOR, VECTOR, VECTOR, ROWS),
            Sample(t(2, 3, 5), norm_bias=t(5), eps=0.1),
            Sample(ROWS, t(8, **MASTER), residual=t(3, 8, **MASTER), only=["bfloat16"]),
            Sample(ROWS, VECTOR, quant_scale=0.5),
            Sample(t(3, 5), bias=t(5), quant_scale=0.9, rounding="away", qmin=-8, qmax=7),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "fused_rms_norm: norm_bias has", ROWS, None, t(3), own=True),
            *INT8_REFUSALS,
        ],
        oracle=fused_rms_norm,
    ),
    Entry(
        "F.embedding_sum_layer_norm",
        [
            Sample([index(4, 2, 3), index(5, 3)], [t(4, 8), t(5, 8)], VECTOR, VECTOR),
            Sample(
                [index(2, 2, 1), index(3, 3, dtype="int32"), index(4)],
                [t(2, 5), t(3, 5, constant=True), t(4, 5)],
                eps=0.1,
            ),
            Sample([index(3, 4)], [t(3, 8, constant=True)], VECTOR),
            Sample([index(3, 4)] * 2, [ROWS] * 2, t(8, **MASTER), only=["bfloat16"]),
        ],
        FLOATS,
        [
            *(
                refuses(
                    IndexError,
                    f"embedding_sum_layer_norm: index {wrong} is out of range for size 3",
                    [index(4, 2), exactly([0, wrong], "int64")],
                    [t(4, 8), ROWS],
                )
                for wrong in (3, -1)
            ),
            refuses(RuntimeError, "do not broadcast", [index(3, 2), index(3, 4)], [ROWS] * 2),
            refuses(RuntimeError, r"one E.*\(3, 5\)", [index(3, 2)] * 2, [ROWS, t(3, 5)]),
            refuses(RuntimeError, "long", [t(2)], [ROWS]),
            refuses(ValueError, "per table.*got 1 and 2", [index(3, 2)], [ROWS] * 2),
            refuses(TypeError, "must be lists", index(3, 2, 2), [ROWS] * 2, own=True),
        ],
        oracle=embedding_sum_layer_norm,
    ),
    Entry(
        "F.swiglu",
        [Sample(ROWS, ROWS), Sample(t(2, 3, 5), t(5)), Sample(t(3, 8, constant=True), ROWS)],
        FLOATS,
        [
            refuses(RuntimeError, "swiglu: shapes .* do not broadcast", ROWS, t(3, 4)),
            refuses(RuntimeError, "swiglu: .*int64", t(8, dtype="int64"), VECTOR, own=True),
        ],
        oracle=swiglu,
    ),
    Entry(
        "F.fusion_group",
        [
            Sample(gated, ROWS, ROWS, VECTOR),
            Sample(several, t(2, 3, 5), t(3, 1)),
            Sample(several, exactly([1.0, 0.0, -1.0]), exactly([1.0, 0.0, 2.0])),
            Sample(lambda x, y: (y.log(), x / y.sqrt()), t(2, 5), positive(5)),
        ],
        FLOATS,
        [
            refuses(RuntimeError, "fusion_group: .* calls sum", lambda x: x.sum(), ROWS, own=True),
            refuses(TypeError, "must be a function", ROWS, ROWS),
        ],
        oracle=fusion_group,
    ),
]
