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


@pytest.mark.parametrize("last", [minifw.sin, minifw.sum, minifw.mean, minifw.amax, minifw.t])
def test_inner_values_are_freed(last):
    inner = []

    def function(x):
        y = x.exp()
        inner.append(weakref.ref(y._storage))
        return last(y.sin())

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


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_module_inside_draws_the_same_mask(in_place):
    dropout = nn.Dropout()
    compiled = dropout if in_place else minifw.compile(dropout)
    if in_place:
        dropout.compile()
    for _ in range(3):
        x = minifw.ones(64, requires_grad=True)
        y = checkpoint(compiled, x)
        assert minifw.equal(y, *grad(y.sum(), x))


@pytest.mark.filterwarnings("ignore:minifw.compile")
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_trace_that_turns_eager_is_no_change_of_work(is_inside):
    layer, x = nn.Linear(4, 4), minifw.randn(3, 4, requires_grad=True)

    def block(x):
        y = layer(x).tanh()
        assert not y.isnan().any()
        return y

    inner = minifw.compile(block, disable=not is_inside)
    step = minifw.compile(lambda x: grad(checkpoint(inner, x).sum(), x), disable=is_inside)
    for _ in range(4):
        minifw.testing.assert_close(step(x), grad(block(x).sum(), x))


def test_a_held_value_needs_both_runs_compiled_alike():
    held, layer = [], nn.Linear(4, 4)

    @minifw.compile
    def block(x):
        held.append(layer(x))
        return held[-1].sin()

    checkpoint(block, minifw.ones(3, 4)).sum().backward()
    with pytest.warns(match="stays eager"):
        y = checkpoint(block, minifw.ones(3, 4))
    with pytest.raises(RuntimeError, match="Detach that value"):
        y.sum().backward()


def test_a_variable_or_mode_that_changed_is_an_error():
    layers, x = [nn.Linear(2, 2) for _ in range(2)], minifw.ones(3, 2)
    for layer in layers:
        x = checkpoint(lambda x: layer(x), x)  # noqa: B023 - the mistake under test
    with pytest.raises(RuntimeError, match="other work in backward"):
        x.sum().backward()
    norm = nn.BatchNorm1d(2)
    y = checkpoint(norm, minifw.randn(3, 2))
    norm.eval()
    with pytest.raises(RuntimeError, match="other work in backward"):
        y.sum().backward()
    y = checkpoint(layers[0], minifw.ones(2, requires_grad=True))
    layers[0].requires_grad_(False)
    with pytest.raises(RuntimeError, match="other work in backward"):
        y.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_inner_values_that_are_held_get_their_whole_gradients(compiled):
    def gradients(x, wrap):
        held, seen = [], []

        def function(x):
            a = x.sin()
            b = (a * 2).exp()
            b.register_hook(lambda g: g * 3)
            held.append(a)
            c = b.cos()
            return c, (c * c + a).tanh().T, None

        c, d, _ = wrap(function, x)
        a = held[0]
        a.register_hook(seen.append)
        return *grad((c + d).sum() + a.prod(), [x, a, c]), *seen

    x = minifw.randn(2, 2, requires_grad=True)
    found = minifw.compile(gradients, fullgraph=True, disable=not compiled)(x, checkpoint)
    minifw.testing.assert_close(found, gradients(x, plain))


def test_an_output_that_a_hook_keeps_is_the_one_that_is_returned():
    layer, outputs = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda module, args, output: outputs.append(output))
    y = checkpoint(layer, minifw.ones(2))
    outputs[0].retain_grad()
    (y * 3).sum().backward()
    assert y.grad_fn.held == {} and outputs[0].grad.tolist() == layer.bias.grad.tolist() == [3, 3]


def test_draws_from_a_generator_of_its_own_are_repeated_too():
    own, x = minifw.Generator().manual_seed(1), minifw.ones(8, requires_grad=True)
    y = checkpoint(lambda x: x * minifw.rand(8, generator=own), x)
    position = own.get_state()
    y.sum().backward()
    assert x.grad.tolist() == y.tolist() and own.get_state().equal(position)


@pytest.mark.parametrize("seeds_inside", [False, True])
def test_seeding_changes_neither_the_second_run_nor_later_draws(seeds_inside):
    def block(x):
        if seeds_inside:
            minifw.manual_seed(1)
        return x * minifw.rand(8)

    x = minifw.ones(8, requires_grad=True)
    y = checkpoint(block, x)
    position = minifw.manual_seed(2).get_state()
    y.sum().backward()
    assert x.grad.tolist() == y.tolist() and minifw.get_rng_state().equal(position)


@pytest.mark.parametrize("view", [lambda x: x[:, 1::2], lambda x: x[1].expand(4, 6)])
def test_a_compiled_step_runs_it_again_on_the_same_strides(view):
    def gradient(x):
        y = checkpoint(lambda x: x.softmax(-1), view(x * 2))
        return minifw.autograd.grad(y.square().sum(), x)[0]

    x = minifw.randn(4, 6, requires_grad=True)
    minifw.testing.assert_close(minifw.compile(gradient, fullgraph=True)(x), gradient(x))
