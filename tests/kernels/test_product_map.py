"""Products with elementwise work inside them. Only Hopper has the kernel."""

import pytest

import minifw
from minifw.nn import functional as F
from tests.kernels.helpers import relative_error

pytestmark = pytest.mark.gpu

BLOCKS = {  # each with the number of products that it fuses
    "gelu": (lambda x, w, _, bias: F.gelu(F.linear(x, w), "tanh"), 2),
    "biased relu": (lambda x, w, _, bias: F.relu(F.linear(x, w, bias)), 2),
    "swiglu": (lambda x, w, gate, _: F.silu(F.linear(x, gate)) * F.linear(x, w), 2),
    "a number and a row": (lambda x, w, _, bias: (F.linear(x, w) * bias * 0.25).tanh(), 2),
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(
    ("rows", "inner", "columns", "dtype"),
    [(8192, 384, 1536, minifw.bfloat16), (18_001, 72, 264, minifw.float16)],
)
def test_it_gives_what_the_separate_kernels_give(name, rows, inner, columns, dtype, cuda):
    block, products = BLOCKS[name]
    shapes = (1, rows, inner), (columns, inner), (columns, inner), (columns,), (inner, columns)
    # Few bits each, so that the first product is exact and a ReLU's sign cannot differ.
    leaves = [(minifw.randint(-1, 2, shape, device=cuda) / 4).to(dtype) for shape in shapes]
    leaves = [x.requires_grad_() for x in leaves]
    upstream = minifw.randn(shapes[0], device=cuda).to(dtype) / 16

    def step():
        out = F.linear(block(*leaves[:4]), leaves[4])
        found = minifw.autograd.grad(out, leaves, upstream, allow_unused=True)
        return [out.detach(), *(x for x in found if x is not None)]

    compiled, expected = minifw.compile(step), step()
    for _ in range(3):
        assert max(map(relative_error, compiled(), expected)) < 2**-8
    on_hopper = minifw.cuda.get_device_capability() == (9, 0)
    assert compiled.fusion_stats["product_epilogue"] == products * on_hopper
