"""Products with elementwise work inside them. Only Hopper has the kernel."""

import pytest

import minifw
from minifw.nn import functional as F
from tests.kernels.helpers import relative_error

pytestmark = pytest.mark.gpu


def swiglu_by_rows(x, w, gate, bias):
    """With untransposed weights, and one more operand."""
    return F.silu(x @ gate.t().contiguous()) * (x @ w.t().contiguous()) + bias.detach()


def packed_swiglu(x, w, gate, _):
    up, gates = F.linear(x, minifw.cat([w, gate])).chunk(2, -1)
    return F.silu(gates) * up


BLOCKS = {  # each with whether backward works the activation out again
    "gelu": (lambda x, w, _, bias: F.gelu(F.linear(x, w), "tanh"), True),
    "biased relu": (lambda x, w, _, bias: F.relu(F.linear(x, w, bias)), True),
    "swiglu": (lambda x, w, gate, _: F.silu(F.linear(x, gate)) * F.linear(x, w), False),
    "swiglu by rows": (swiglu_by_rows, False),
    "swiglu of one layer": (packed_swiglu, False),
    "geglu": (lambda x, w, gate, _: F.gelu(F.linear(x, gate), "tanh") * F.linear(x, w), True),
    "a number and a row": (lambda x, w, _, bias: (F.linear(x, w) * bias * 0.25).tanh(), False),
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(
    ("rows", "inner", "columns", "dtype"),
    [
        (8192, 384, 1536, minifw.bfloat16),
        (18_001, 72, 264, minifw.float16),
    ],
)
def test_it_gives_what_separate_kernels_give_in_float32(name, rows, inner, columns, dtype, cuda):
    block, recomputes = BLOCKS[name]
    shapes = (1, rows, inner), (columns, inner), (columns, inner), (columns,), (inner, columns)
    # Few bits each, so that the first product is exact and a ReLU's sign cannot differ.
    leaves = [(minifw.randint(-1, 2, shape, device=cuda) / 4).to(dtype) for shape in shapes]
    leaves = [x.requires_grad_() for x in leaves]
    upstream = minifw.randn(shapes[0], device=cuda).to(dtype) / 16

    def step(leaves=leaves):
        out = F.linear(block(*leaves[:4]), leaves[4])
        found = minifw.autograd.grad(out, leaves, upstream.to(out), allow_unused=True)
        return [out.detach(), *(x for x in found if x is not None)]

    compiled, expected = minifw.compile(step), step([x.float() for x in leaves])
    for _ in range(3):
        assert max(map(relative_error, compiled(), expected)) < 2**-8
    on_hopper = minifw.cuda.get_device_capability() == (9, 0)
    assert compiled.fusion_stats["product_epilogue"] == 2 * on_hopper
    assert ("twin_product_map" in compiled.explain()) == ("glu" in name and on_hopper)
    assert compiled.fusion_stats["recomputation"] == recomputes * on_hopper
