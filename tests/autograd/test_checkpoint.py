import gc
import weakref

import pytest

import minifw
from minifw import nn
from minifw.autograd import grad, gradcheck, gradgradcheck
from minifw.utils.checkpoint import checkpoint, checkpoint_sequential


def blocks(device, count=3, width=8):
    minifw.manual_seed(0)

    def block():
        layers = nn.LayerNorm(width), nn.Linear(width, 8 * width), nn.GELU(), nn.Dropout(0.3)
        return nn.Sequential(*layers, nn.Linear(8 * width, width))

    return nn.Sequential(*(block() for _ in range(count))).to(device)


def through(model, x, wrap):
    for block in model:
        x = x + wrap(block, x)
    return x.square().mean()


def plain(function, *args):
    return function(*args)


@pytest.mark.parametrize("mode", ["eager", "step", "forward"])
@pytest.mark.parametrize("mixed", [False, True])
def test_gradients_and_later_draws_are_those_of_the_plain_model(mode, mixed, device):
    def run(wrap, mode):
        model = blocks(device, 2)

        def forward(x):
            with minifw.autocast(device, minifw.bfloat16, enabled=mixed):
                return through(model, x, wrap)

        inner = minifw.compile(forward, fullgraph=True) if mode == "forward" else forward
        step = minifw.compile(lambda x: inner(x).backward(), fullgraph=True, disable=mode != "step")
        for _ in range(4):
            step(minifw.randn(4, 8, device=device))  # which does not require grad
        return [p.grad for p in model.parameters()], minifw.rand(1)

    (found, later), (expected, usual) = run(checkpoint, mode), run(plain, "eager")
    tolerance = 0 if mode == "eager" else 0.02 if mixed else 1e-5
    assert all(minifw.allclose(*pair, 0, tolerance) for pair in zip(found, expected, strict=True))
    assert minifw.equal(later, usual)


def test_inner_values_are_freed():
    inner = []

    def function(x):
        y = x.exp()
        inner.append(weakref.ref(y._storage))
        return y.sin()

    x = minifw.ones(3, requires_grad=True)
    gc.disable()
    try:
        kept, dropped = function(x), checkpoint(function, x)
        assert [each() is None for each in inner] == [False, True]
    finally:
        gc.enable()
    assert minifw.equal(grad(kept.sum(), x)[0], grad(dropped.sum(), x)[0])


def test_a_compiled_step_needs_less_memory():
    def arena_bytes(wrap):
        model = blocks("cpu", 8)
        step = minifw.compile(lambda x: through(model, x, wrap).backward())
        step(minifw.randn(64, 8))
        return step._cache.recordings[0].program.arena_bytes

    assert arena_bytes(checkpoint) < 0.5 * arena_bytes(plain)


def test_nesting_keywords_closures_and_higher_derivatives():
    def function(x, y):
        outer = y.exp()

        def inner(pair, *, scale):
            deeper = checkpoint(minifw.sin, pair[0] * outer)
            return {"a": deeper * scale, "same": pair[1], "view": deeper[:1], "count": 3}

        result = checkpoint(inner, (x, y), scale=y.sum(), use_reentrant=False)
        assert result["count"] == 3
        return result["a"] * result["same"] + result["view"]

    inputs = [minifw.randn(3, dtype=minifw.float64, requires_grad=True) for _ in range(2)]
    assert gradcheck(function, inputs) and gradgradcheck(function, inputs)


def test_a_changed_input_or_function_is_an_error():
    x = minifw.ones(3, requires_grad=True) * 2
    y = checkpoint(minifw.sin, x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    dropout = nn.Dropout()
    y = checkpoint(dropout, x)
    dropout.eval()
    with pytest.raises(RuntimeError, match="other work in backward"):
        y.sum().backward()


def test_sequential():
    model, x = blocks("cpu", 5).eval(), minifw.randn(2, 8, requires_grad=True)
    found = grad(checkpoint_sequential(model, 2, x, use_reentrant=False).sum(), x)
    assert minifw.equal(*found, *grad(model(x).sum(), x))
