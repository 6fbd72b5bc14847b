"""A compiled Module inside an eager loop: forward and backward replay apart."""

import copy
import pickle

import pytest

import minifw
from minifw import nn, optim
from minifw.autograd import Function, grad
from minifw.compiler import recorder
from minifw.nn import functional as F
from tests.compiler.twins import check, counts, grads, mlp, randn
from tests.oracle import assert_close


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.spare = mlp(dropout=0.25), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        h = x + self.inner(x)
        return self.norm(h), {"h": h, "side": self.spare(x), "best": x.argmax(-1)}


@pytest.mark.parametrize("overlapping", [1, 3])
def test_training_with_calls_that_overlap(device, overlapping):
    def scenario(compile):
        model = compile(mlp(device, dropout=0.25))
        optimizer = optim.SGD(model.parameters(), 0.1)
        for i in range(5):
            optimizer.zero_grad()
            inputs = [randn(4, 8, device=device, seed=3 * i + j) for j in range(overlapping)]
            losses = [F.mse_loss(model(x), x) for x in inputs]
            model(inputs[0] * 2)  # never differentiated
            for loss in losses:
                loss.backward()
            optimizer.step()
            yield losses, list(model.parameters())

    check(scenario, traces=1)


def test_several_results_and_inputs_that_require_grad():
    def scenario(compile):
        model = compile(Block())
        for i in range(8):
            model.zero_grad()
            x = randn(4, 8, seed=i, requires_grad=True)
            y, extras = model(x * 2 if i % 2 else x)
            used = [[y], [extras["h"]], [extras["side"]], [y, extras["h"], extras["side"]]][i // 2]
            minifw.autograd.backward(used, [randn(4, 8, seed=9)] * len(used))
            yield y, extras, x.grad, grads(model)

    check(scenario, traces=2)


def test_a_module_applied_to_its_own_result_with_retain_graph_and_hooks():
    def scenario(compile):
        model = compile(mlp())
        model.get_submodule("0").bias.register_hook(lambda g: g * 2)
        for i in range(3):
            y = x = randn(4, 8, seed=i, requires_grad=True)
            for _ in range(3):
                (y := model(y)).register_hook(lambda g: g + 1)
            yield grad(y.sum(), x, retain_graph=True), grads(model)
            y.square().sum().backward()
            yield x.grad, grads(model)
            with pytest.raises(RuntimeError, match="a second time"):
                y.sum().backward()

    check(scenario, traces=2)


def test_train_and_eval_reach_the_original_from_a_parent():
    def scenario(compile):
        parent = nn.Sequential(compile(mlp(dropout=0.5)), nn.ReLU())
        for training in (True, False) * 3:
            parent.train(training)
            yield parent(randn(4, 8)), parent[0].training, parent.state_dict()

    check(scenario, traces=2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights_and_plain_keys(duplicate):
    model, other, x = minifw.compile(mlp()), mlp(), randn(4, 8)
    before = model(x)
    twin = duplicate(model)
    assert list(twin.state_dict()) == list(other.state_dict())
    assert_close(twin(x), before)
    twin.load_state_dict(other.state_dict())
    assert_close(twin(x), other(x))
    assert_close(model(x), before)
    assert counts(twin) == counts(model) == (1, 0)


def test_a_weight_changed_between_forward_and_backward_raises():
    original = mlp()
    model = minifw.compile(original)
    for _ in range(3):
        model(randn(4, 8)).sum().backward()
        loss = model(randn(4, 8)).sum()
        with minifw.no_grad():
            original[3].weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_half_copies_of_weights_never_outlive_a_call(device):
    def scenario(compile):
        original, x = mlp(device), randn(4, 8, device=device)
        model = compile(original)
        for _ in range(4):
            with minifw.autocast(device, minifw.bfloat16):
                y = model(x)
            original[3].weight.data.mul_(-1)
            yield y, grad(y.sum(), original[0].weight)

    check(scenario, traces=1, precision="bfloat16")


def test_a_tensor_stored_on_the_module_is_another_output():
    class Router(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            self.penalty, self.given = y.square().mean(), x
            self.calls += 1
            return y

    def scenario(compile):
        original = Router(8, 8)
        original.register_buffer("calls", minifw.zeros(()))
        model = compile(original)
        for i in range(6):
            (model(randn(4, 8, seed=i)).sum() + model.penalty).backward()
            yield model.penalty, model.given, model.calls, grads(model)

    check(scenario, traces=2, eager_calls=1)


def test_what_cannot_reach_inside_raises():
    f, x = minifw.compile(lambda x: (h := x * 2, h.exp().sum())), randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph=True cannot reach"):
        grad(f(x)[1], x, create_graph=True)
    h, loss = f(x)
    with pytest.raises(RuntimeError, match="miss part of its gradient"):
        grad(loss + h.sum(), h)
    h.retain_grad()
    with pytest.raises(RuntimeError, match="miss part of its gradient"):
        loss.backward()


def function(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), members).apply


def uses(apply, compile, between=lambda i: None):
    w = randn(3, requires_grad=True)
    f = compile(lambda x: apply(x, w) * 2)
    for i in range(6):
        y = f(x := randn(3, seed=i, requires_grad=True))
        between(i)
        y.backward(randn(3, seed=9))
        yield y, x.grad, w.grad


def saving(ctx, x, w):
    ctx.save_for_backward(x, w, x.exp())
    return x * w


@pytest.mark.parametrize(
    "backward",
    [
        lambda ctx, g: (g * ctx.saved_tensors[1], g * ctx.saved_tensors[2]),
        lambda ctx, g: ctx.saved_tensors[::2],
        lambda ctx, g: (g * minifw.rand(3), None),
    ],
)
def test_custom_functions(backward):
    check(lambda compile: uses(function(saving, backward), compile), traces=1)


def test_a_custom_backward_reads_python_state_when_it_runs():
    def scenario(compile):
        scale = [1]
        apply = function(saving, lambda ctx, g: (g * scale[0], None))
        return uses(apply, compile, lambda i: scale.__setitem__(0, i // 2))

    check(scenario)


def test_a_custom_backward_with_a_side_effect_has_it_every_time():
    def scenario(compile):
        log = []
        yield from uses(function(saving, lambda ctx, g: (log.append(g * 1), g)), compile)
        yield log

    check(scenario, warns=r"backward .* stays eager, because it changes len\(log\)")


@pytest.mark.parametrize("keep", [lambda x, y: x, lambda x, y: y, lambda x, y: x + 1])
def test_a_tensor_on_ctx_is_never_the_first_calls(keep):
    def forward(ctx, x, w):
        ctx.kept = keep(x, y := x * w)
        return y

    apply = function(forward, lambda ctx, g: (g * ctx.kept, g))
    check(lambda compile: uses(apply, compile), warns="instead of calling save_for_backward")


def test_a_function_that_recomputes_in_backward():
    def scenario(compile):
        model = mlp()

        def forward(ctx, x):
            ctx.save_for_backward(x)
            return model(x)

        @minifw.enable_grad()
        def backward(ctx, g):
            model(x := ctx.saved_tensors[0].detach().requires_grad_()).backward(g)
            return x.grad

        f = compile(function(forward, backward))
        for i in range(6):
            if i % 3 == 2:
                model.zero_grad()
            f(x := randn(4, 8, seed=i, requires_grad=True)).square().sum().backward()
            yield x.grad, grads(model)

    check(scenario, traces=1)


def test_a_large_result_is_not_copied_and_is_still_the_callers(device, monkeypatch):
    monkeypatch.setattr(recorder, "LARGEST_COPIED_RESULT", 0)
    f = minifw.compile(lambda x: ((y := x.exp()), y.sum()))
    inputs = [randn(4, 8, device=device, seed=i, requires_grad=True) for i in range(3)]
    results = [f(x) for x in inputs]
    with minifw.no_grad():
        results[2][0].mul_(2)
    for x, (y, total) in zip(inputs[:2], results, strict=False):
        total.backward()
        assert minifw.equal(y, x.exp()) and minifw.equal(x.grad, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results[2][1].backward()


def test_gradients_that_the_caller_keeps_are_not_overwritten(device):
    f = minifw.compile(lambda x: x.sin().sum())
    inputs = [randn(4, 8, device=device, seed=i, requires_grad=True) for i in range(3)]
    kept = [minifw.autograd.grad(f(x), x)[0] for x in inputs]
    assert all(minifw.allclose(found, x.cos()) for found, x in zip(kept, inputs, strict=True))


def test_a_value_that_two_layers_cast_is_saved_once(device):
    def scenario(compile):
        layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)).to(device)

        @compile
        def forward(x):
            with minifw.autocast(device, minifw.bfloat16):
                return (layers[0](h := x.sin()) * layers[1](h)).sum()

        for i in range(2):
            forward(x := randn(4, 8, device=device, seed=i, requires_grad=True)).backward()
            yield x.grad, grads(layers)

    assert check(scenario, precision="bfloat16").fusion_stats["common_subexpressions"] == 1
