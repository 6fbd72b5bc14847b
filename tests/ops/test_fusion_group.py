"""fusion_group equals its function, or refuses it."""

import pytest

import minifw
from minifw.autograd import Function, grad
from minifw.core.op import find_plan
from minifw.kernels.cpu import accepting
from minifw.nn import functional as F
from tests.oracle import assert_close


def leaves(*shapes, device="cpu", dtype=minifw.float32):
    return [minifw.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def results(function, inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    tracked = [y for y in outputs if y.requires_grad]
    upstream = [minifw.full_like(y, 0.5 + number) for number, y in enumerate(tracked)]
    return [*outputs, *grad(tracked, inputs, upstream, allow_unused=True)]


def assert_equals_plain(fn, inputs, wrap=lambda function: function):
    found = results(wrap(lambda *given: F.fusion_group(fn, *given)), inputs)
    for ours, plain in zip(found, results(fn, inputs), strict=True):
        assert (ours is None) == (plain is None)
        if plain is not None:
            assert ours.requires_grad == plain.requires_grad
            assert_close(ours, plain)


def without_history(x, y):
    with minifw.no_grad():
        scale = (x * y).exp()
    return x * scale + y, scale


def twice(x, y):
    product = x * y
    return [product, product, product.detach(), x]


FUNCTIONS = {
    "straight through": lambda x, y: (x * y).round().detach() + x - x.detach(),
    "no_grad": without_history,
    "repeated results": twice,
    "views of inputs": lambda x, y: F.swiglu(*x.chunk(2, -1)) * y[:, ::2],
    "casts": lambda x, y: ((x.bfloat16() * 3).float() + y, (x * 4).long()),
    "zero slope": lambda x, y: x.sign() + y.floor(),
    "constants": lambda x, y: (
        x * minifw.ones_like(y) + minifw.tensor(2.0, device=x.device),
        minifw.zeros_like(x),
    ),
    "choices": lambda x, y: minifw.where(x > y, x**3, y.clamp(-0.5, 0.5)),
    "unused input": lambda x, y: (y.exp(), x + 1)[1],
    "nested": lambda x, y: F.fusion_group(minifw.mul, x.sin(), y) + x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_equals_the_function(name):
    assert_equals_plain(FUNCTIONS[name], leaves((3, 8), (3, 8)))


@pytest.mark.parametrize("name", ["repeated results", "casts", "zero slope", "constants"])
def test_the_kernel_equals_the_function(name, cuda):
    assert_equals_plain(FUNCTIONS[name], leaves((3, 8), (3, 8), device=cuda))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_equals_the_function_when_compiled(name):
    def compiled(function):
        step = minifw.compile(lambda *x: [y * 1 for y in as_list(function(*x))], fullgraph=True)
        step(*leaves((3, 8), (3, 8)))
        return step

    assert_equals_plain(FUNCTIONS[name], leaves((3, 8), (3, 8)), compiled)


def as_list(result):
    return result if isinstance(result, tuple | list) else [result]


@pytest.mark.parametrize("has_compiler", [True, False])
def test_large_inputs_on_the_cpu(has_compiler, monkeypatch, request):
    monkeypatch.setattr(accepting, "is_available", lambda: has_compiler)
    find_plan.cache_clear()
    request.addfinalizer(find_plan.cache_clear)
    inputs = leaves((accepting.SMALLEST_MAP,), (accepting.SMALLEST_MAP,))
    assert_equals_plain(lambda x, y: (x * y).sigmoid() + F.silu(x), inputs)


def test_a_0d_tensor_does_not_promote(device):
    inputs = leaves((8,), device=device) + leaves((), device=device, dtype=minifw.float64)
    found, plain = (
        results(function, inputs)
        for function in (lambda x, y: F.fusion_group(lambda: x * y.exp()), lambda x, y: x * y.exp())
    )
    for pair in zip(found, plain, strict=True):
        assert_close(*pair, precision="float32")


def test_fresh_functions_and_new_numbers_share_one_kernel(cuda):
    (x,) = leaves((5,), device=cuda)

    def check(scale, shift):
        y = F.fusion_group(lambda x: (x * scale + shift).relu(), x)
        (slope,) = grad(y, x, x)
        plain = x.detach().cpu() * scale + shift
        assert_close(y, plain.relu())
        assert_close(slope, x.detach().cpu() * scale * (plain > 0))

    check(2.0, 1.0)
    plans = find_plan.cache_info().misses
    check(3.0, 3.0)
    check(-0.25, 1.0)
    assert find_plan.cache_info().misses == plans


def test_only_the_inputs_are_saved_and_they_are_watched():
    x, y = (leaf * 1 for leaf in leaves((4,), (4,)))
    for result in F.swiglu(x, y), F.fusion_group(lambda x: (x * y).exp().sin(), x):
        assert {each.storage for each in result._edge[0].saved_tensors()} == {
            x._storage,
            y._storage,
        }
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_ties_split_evenly(device):
    x, y = (minifw.ones(2, device=device, requires_grad=True) for _ in range(2))
    F.fusion_group(lambda x, y: x.maximum(y) + 2 * x.minimum(y), x, y).sum().backward()
    assert x.grad.tolist() == y.grad.tolist() == [1.5, 1.5]


class Reversed(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 0)
    return y + 1


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x @ x, "it calls matmul"),
        (lambda x: (x + 1).T, "a view"),
        (lambda x: (x + 1)[0] * 2, "a view"),
        (lambda x: x.detach().mul_(2), "in place"),
        (lambda x: (x + 1).mul_(2), "in place"),
        (lambda x: F.dropout(x), "random"),
        (lambda x: x * (x[0, 0] + 1).item(), "reads a tensor's value"),
        (lambda x: minifw.empty_like(x) + 1, "not filled"),
        (lambda x: Reversed.apply(x) + 1, "history of its own"),
        (hooked, "hook"),
        (lambda x: (x * 1j).abs(), "complex"),
    ],
)
def test_other_work_is_refused_and_changes_nothing(fn, reason):
    (x,) = leaves((3, 3))
    before = x.tolist()
    with pytest.raises(RuntimeError, match=f"fusion_group: .*{reason}.*minifw.compile"):
        F.fusion_group(fn, x)
    assert (x + 0).tolist() == before


def test_a_value_that_escapes_says_so():
    kept = []
    F.fusion_group(lambda x: kept.append(x + 1) or x * 2, minifw.ones(2))
    for use in kept[0].tolist, kept[0].exp, lambda: F.fusion_group(kept[0].exp):
        with pytest.raises(RuntimeError, match="kept from inside fn"):
            use()
    with pytest.raises(TypeError, match="returned a dict"):
        F.fusion_group(lambda x: {"y": x + 1}, minifw.ones(2))
