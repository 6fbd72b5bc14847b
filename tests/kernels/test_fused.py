"""The fused kernels really launch, and are right on both sides of each choice made by size."""

import pytest

import minifw
from minifw.autograd import gradcheck
from minifw.nn import functional as F
from tests.kernels.helpers import launches, relative_error, values_and_gradients


def add_norm(x, residual, bias, weight, shift):
    out, h = F.bias_dropout_add_layer_norm(x, residual, bias, weight, shift, 0.25, return_sum=True)
    return minifw.stack([out, h])


def targets(x):
    return (minifw.arange(len(x), device=x.device) * 7919) % x.shape[-1]


def linear_norm(x, residual, bias, weight, shift):
    """The product is exact, so the same elements pass the relu in float32 and float64."""
    matrix = (minifw.arange(x.shape[-1], dtype=x.dtype, device=x.device) % 3 - 1).view(-1, 1)
    return F.linear_add_layer_norm(x[:, :1], matrix, bias, residual, weight, shift, "relu")


def scaled_norm(x, residual, *vectors):
    return minifw.stack(F.fused_layer_norm(x, *vectors, residual, 0.7))


def embedding_norm(tokens, positions, weight, shift):
    ids = (minifw.arange(2 * len(tokens), device=tokens.device) ** 2 % len(tokens)).view(2, -1)
    return F.embedding_sum_layer_norm([ids, ids[1]], [tokens, positions], weight, shift)


# Each: the function, how many matrices and then vectors it takes, and its kernels' name.
OPS = {
    "add_norm": (add_norm, 2, 3, "norm"),
    "rms_norm": (lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5), 1, 1, "norm"),
    "bias_act": (lambda x, bias: F.bias_act_dropout(x, bias, "gelu_tanh", 0.25), 1, 1, "epilogue"),
    "linear_norm": (linear_norm, 2, 3, "norm"),
    "scaled_norm": (scaled_norm, 2, 3, "norm"),
    "embedding_norm": (embedding_norm, 2, 2, "norm"),
    "softmax": (lambda x: x.softmax(-1), 1, 0, "softmax"),
    "loss": (lambda x: F.cross_entropy(x, targets(x), reduction="none"), 1, 0, "cross_entropy"),
}


def inputs_of(name, rows, width):
    _, matrices, vectors, _ = OPS[name]
    return [minifw.randn(shape) for shape in [(rows, width)] * matrices + [(width,)] * vectors]


def check(name, rows, width, cuda):
    inputs = inputs_of(name, rows, width)
    with launches() as counts:
        found = values_and_gradients(OPS[name][0], [x.to(cuda) for x in inputs])
    expected = values_and_gradients(OPS[name][0], [x.double() for x in inputs])
    assert max(map(relative_error, found, expected)) < 1e-5
    return [counts[f"{OPS[name][3]}_{direction}"] for direction in ("forward", "backward")]


VARIANTS = ("linear_norm", "scaled_norm", "embedding_norm")  # of add_norm's kernels
DISTINCT = [name for name in OPS if name not in VARIANTS]


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize(("rows", "width"), [(70, 6), (9, 512), (5, 516), (3, 1024), (3, 1025)])
def test_one_kernel_each_way(name, rows, width, cuda):
    assert check(name, rows, width, cuda) == [1, 1]


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("rows", "width"), [(70, 6), (5, 516)])
def test_the_variants_of_the_norm(name, rows, width, cuda):
    assert check(name, rows, width, cuda) == [1, 1]


@pytest.mark.parametrize(("width", "kernels"), [(16384, [1, 1]), (16388, [0, 0])])
def test_a_norm_too_wide_for_registers_runs_its_definition(width, kernels, cuda):
    assert check("rms_norm", 2, width, cuda) == kernels


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(("rows", "width"), [(70_000, 8), (3, 100_003), (4099, 384)])
def test_many_rows_and_long_ones(name, rows, width, cuda):
    check(name, rows, width, cuda)


@pytest.mark.parametrize("name", DISTINCT)
def test_float64_gradcheck_runs_the_kernels(name, cuda):
    def seeded(*inputs):
        minifw.manual_seed(1)
        return OPS[name][0](*inputs)

    inputs = [x.double().to(cuda).requires_grad_() for x in inputs_of(name, 3, 6)]
    with launches() as counts:
        assert gradcheck(seeded, inputs, fast_mode=True)
    assert counts[f"{OPS[name][3]}_backward"] == 1


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((40_000,), 0), ((5000, 8), 0), ((4500, 3), 0), ((3, 5000), 1), ((30, 4, 50), (0, 2))],
)
def test_reductions_that_are_split_or_vectorised(shape, dims, cuda):
    x = minifw.randint(-1000, 1000, shape).float()
    assert minifw.equal(x.to(cuda).sum(dims).cpu(), x.sum(dims))
    assert minifw.equal(x.to(cuda).amax(dims).cpu(), x.amax(dims))


def test_more_parameters_than_one_launch_holds(cuda):
    sizes = [0, 1, 4097, 9000, *range(2, 70)]
    values, grads = ([minifw.randn(size) for size in sizes] for _ in range(2))

    def stepped(device):
        parameters = [minifw.nn.Parameter(x.to(device, copy=True)) for x in values]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad.to(device, copy=True)
        norm = minifw.nn.utils.clip_grad_norm_(parameters, 1.0)
        minifw.optim.AdamW(parameters, lr=0.1, eps=1e-2).step()
        return norm, minifw.cat(parameters).detach()

    with launches() as counts:
        found = stepped(cuda)
    assert [counts[file] for file in ("sum_of_squares", "scale_all", "adam_step")] == [2, 2, 2]
    assert max(map(relative_error, found, stepped("cpu"))) < 1e-6
