"""Optimizers against PyTorch's over several steps, and their state."""

import copy

import numpy as np
import pytest
import torch

import minifw
from minifw import nn, optim
from tests.oracle import assert_close, assert_same_as_torch, make, normal, values

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"weight_decay": 0.1, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"betas": (0.0, 0.95), "weight_decay": 0.5}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "eps": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.3, "weight_decay": 0.1, "initial_accumulator_value": 2.0}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]


def start(library, device, name, settings, dtype="float32"):
    """Parameters that are plain, transposed, misaligned, 0-d and empty, in two groups."""
    shapes = (4, 8), (5, 3), (38,), (), (0, 2)
    a, b, c, *rest = (make(library, normal(*shape, dtype=dtype), device) for shape in shapes)
    parameters = [library.nn.Parameter(x) for x in (a, b.t(), c[1:], *rest)]
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.05, "label": "rest"}]
    return parameters, getattr(library.optim, name)(groups, lr=0.1, **settings)


def advance(library, parameters, optimizer, steps, dtype="float32"):
    """The rate changes. Gradients have other strides than parameters, and one is often absent."""
    for step in steps:
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        for position, parameter in enumerate(parameters):
            array = normal(*parameter.shape[::-1], dtype=dtype, seed=step + 1)
            if position != 2 or step % 2:
                grad = make(library, array, parameter.device).t()
                parameter.grad = grad if position == 0 else grad.contiguous()
        before = [values(p.grad).tobytes() for p in parameters if p.grad is not None]
        optimizer.step()
        assert [values(p.grad).tobytes() for p in parameters if p.grad is not None] == before


def assert_same_steps(name, settings, device, dtype):
    def scenario(library, device):
        parameters, optimizer = start(library, device, name, settings, dtype)
        advance(library, parameters, optimizer, range(5), dtype)
        state = sorted(optimizer.state_dict()["state"].items())
        if name == "SGD":  # with dampening, ours counts steps too
            state = [(key, {"buffer": entry["momentum_buffer"]}) for key, entry in state]
        entries = [part for _, entry in state for pair in sorted(entry.items()) for part in pair]
        return [*parameters, *entries]

    assert_same_as_torch(scenario, device)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_steps_and_state_are_pytorchs(name, settings, device):
    assert_same_steps(name, settings, device, "float32")


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_other_dtypes(name, dtype, device):
    assert_same_steps(name, {}, device, dtype)


@pytest.mark.parametrize("name", ["RMSprop", "Adadelta"])
def test_a_float16_gradients_square_may_overflow_if_its_share_does_not(name, device):
    parameter = nn.Parameter(minifw.ones(2, dtype=minifw.float16, device=device))
    optimizer = getattr(optim, name)([parameter])
    parameter.grad = minifw.full_like(parameter, 300)
    optimizer.step()
    share = {"RMSprop": 0.01, "Adadelta": 0.1}[name]
    assert optimizer.state[parameter]["square_avg"].tolist() == [round(300**2 * share)] * 2
    assert (parameter < 1).all()


def test_a_tiny_rate_is_not_rounded_to_the_parameters_type(device):
    weight = nn.Parameter(minifw.zeros(2, dtype=minifw.float16, device=device))
    weight.grad = minifw.full_like(weight, 2.0**14)
    optim.SGD([weight], lr=2.0**-26).step()
    assert weight.tolist() == [-(2.0**-12)] * 2


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_step_invalidates_values_saved_for_backward(name, device):
    weight = nn.Parameter(minifw.ones(2, device=device))
    loss = (weight * weight).sum()
    loss.backward(retain_graph=True)
    getattr(optim, name)([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_tied_weight_is_stepped_once_with_both_gradients(device):
    model = nn.Sequential(nn.Linear(1, 1, False), nn.Linear(1, 1, False))
    model[1].weight = nn.init.constant_(model[0].weight, 3)
    optimizer = optim.SGD(model.to(device).parameters(), lr=0.25)

    def closure():
        loss = model(minifw.ones(1, device=device))
        loss.backward()
        return loss

    assert optimizer.step(closure).item() == 9
    assert model[0].weight.item() == model[1].weight.item() == 3 - 0.25 * 6


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(("source", "target"), [(torch, minifw), (minifw, torch)])
@pytest.mark.parametrize(("name", "settings"), [SETTINGS[i] for i in (1, 4, 7, 9, 11, 13)])
def test_training_continues_in_the_other_library(name, settings, source, target, steps, device):
    first, first_optimizer = start(source, device, name, settings)
    advance(source, first, first_optimizer, range(steps))
    state = copy.deepcopy(first_optimizer.state_dict())
    for entry in state["state"].values():
        entry.update({key: make(target, values(x)) for key, x in entry.items()})
    second, second_optimizer = start(target, device, name, settings if name == "Adagrad" else {})
    second_optimizer.load_state_dict(state)
    for parameter, reached in zip(second, first, strict=True):
        parameter.data.copy_(make(target, values(reached)))
    advance(target, second, second_optimizer, range(2, 4))
    advance(source, first, first_optimizer, range(2, 4))
    for found, wanted in zip(second, first, strict=True):
        assert_close(found, wanted)


def test_state_from_older_pytorch():
    weight = nn.Parameter(minifw.ones(2))
    weight.grad = minifw.ones(2)
    optimizer = optim.AdamW([weight])
    moments = {"step": 7, "exp_avg": minifw.ones(2), "exp_avg_sq": minifw.ones(2)}
    group = {"lr": minifw.tensor(0.5), "params": [140233], "decoupled_weight_decay": False}
    optimizer.load_state_dict({"state": {140233: moments}, "param_groups": [group]})
    optimizer.step()
    assert optimizer.state[weight]["step"].item() == 8
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"}]
)
def test_muon(settings, device):
    """The iteration is in bfloat16 and magnifies roundings, so its result is judged by norm."""
    moves, buffers = {}, {}
    for library in (minifw, torch):
        arrays = normal(24, 8), normal(8, 16)
        parameters = [library.nn.Parameter(make(library, x, device)) for x in arrays]
        optimizer = library.optim.Muon(parameters, lr=0.1, **settings)
        advance(library, parameters, optimizer, range(3))
        moves[library] = [values(p) - x for p, x in zip(parameters, arrays, strict=True)]
        buffers[library] = optimizer.state[parameters[0]]["momentum_buffer"]
    assert_close(buffers[minifw], buffers[torch])
    for ours, theirs in zip(moves[minifw], moves[torch], strict=True):
        assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("name", "settings"), [*(SETTINGS[i] for i in (1, 2, 9, 11, 13)), ("Muon", {})]
)
def test_a_compiled_step_follows_settings_with_one_trace(name, settings, device):
    def run(wrap):
        weight = nn.Parameter(make(minifw, normal(8, 8), device))
        optimizer = getattr(optim, name)([weight], **settings)

        @wrap
        def step(grad):
            optimizer.zero_grad()
            (weight * grad).sum().backward()
            optimizer.step()

        (group,) = optimizer.param_groups
        for index, momentum in enumerate([0.9, 0.5, 0, 0.7]):
            group["lr"] = 0.01 / (index + 1)
            if "momentum" in group:
                group["momentum"] = momentum
            step(make(minifw, normal(8, 8, seed=index), device))
        return weight, step

    compiled, step = run(minifw.compile)
    assert "1 traces, 0 eager calls" in step.explain()
    eager, _ = run(lambda function: function)
    if name == "Muon":
        np.testing.assert_allclose(values(compiled), values(eager), atol=3e-4)
    else:
        assert_close(compiled, eager)


def test_named_parameters():
    def scenario(library, device):
        optimizer = library.optim.SGD(library.nn.Linear(2, 2).named_parameters())
        (group,) = optimizer.state_dict()["param_groups"]
        return group["params"], group["param_names"]

    assert_same_as_torch(scenario, "cpu")


def test_a_users_optimizer_may_skip_the_constructor_and_keep_shared_state():
    class Both(optim.Optimizer):
        def __init__(self, *parts):
            self.param_groups = [group for part in parts for group in part.param_groups]
            self.state = {"calls": 3}

    weight = nn.Parameter(minifw.ones(2))
    weight.grad = minifw.ones(2)
    both = Both(optim.SGD([weight], lr=1))
    both.zero_grad()
    optim.lr_scheduler.ExponentialLR(both, 0.5).step()
    saved, both.state = both.state_dict(), {}
    both.load_state_dict(saved)
    assert (weight.grad, both.param_groups[0]["lr"], both.state) == (None, 0.5, {"calls": 3})


@pytest.mark.parametrize(("name", "settings"), [SETTINGS[1], SETTINGS[6]])
def test_a_resumed_run_equals_a_straight_one(name, settings, device, tmp_path):
    def fresh():
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8)).to(device)
        return model, getattr(optim, name)(model.parameters(), lr=0.1, **settings)

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(minifw.randn(4, 8, device=device)).square().mean().backward()
            optimizer.step()
        return [parameter.tolist() for parameter in model.parameters()]

    model, optimizer = fresh()
    train(model, optimizer)
    path = tmp_path / "run.safetensors"
    minifw.save([model.state_dict(), optimizer.state_dict(), minifw.get_rng_state()], path)
    expected = train(model, optimizer)
    weights, moments, random_state = minifw.load(path, map_location="cpu")
    for _ in range(2):  # training must not change the state that it was loaded from
        model, optimizer = fresh()
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        minifw.set_rng_state(random_state)
        assert train(model, optimizer) == expected


def test_a_users_optimizer():
    def scenario(library, device):
        class Signum(library.optim.Optimizer):
            @library.no_grad()
            def step(self):
                for group in self.param_groups:
                    for p in (p for p in group["params"] if p.grad is not None):
                        total = self.state[p].setdefault("total", library.zeros_like(p))
                        p.add_(total.lerp_(p.grad, 0.5).sign(), alpha=-group["lr"])

        parameters, _ = start(library, device, "SGD", {})
        optimizer = Signum(parameters[:2], {"lr": 0.1})
        optimizer.add_param_group({"params": parameters[2]})
        advance(library, parameters, optimizer, range(3))
        optimizer.zero_grad(set_to_none=False)
        return [*parameters, parameters[0].grad, optimizer.state_dict()["param_groups"]]

    assert_same_as_torch(scenario, "cpu")


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda optim, p: optim.SGD([]), ValueError),
        (lambda optim, p: optim.SGD(p), TypeError),
        (lambda optim, p: optim.SGD([1.0]), TypeError),
        (lambda optim, p: optim.SGD([p * 2]), ValueError),
        (lambda optim, p: optim.SGD([{"params": {p}}]), TypeError),
        (lambda optim, p: optim.SGD([{"params": p}, {"params": [p]}]), ValueError),
        (lambda optim, p: optim.SGD([p], lr=-1), ValueError),
        (lambda optim, p: optim.SGD([p], nesterov=True), ValueError),
        (lambda optim, p: optim.Adam([p], betas=(0.9, 1.0)), ValueError),
        (lambda optim, p: optim.AdamW([p], weight_decay=-1), ValueError),
        (lambda optim, p: optim.Muon([p]), ValueError),
        (lambda optim, p: optim.Adadelta([p], rho=2), ValueError),
        (lambda optim, p: optim.SGD([("a", p), p.detach()]), ValueError),
        (lambda optim, p: optim.SGD([p]).load_state_dict({"param_groups": []}), ValueError),
    ],
)
def test_misuse_raises_as_in_pytorch(misuse, error):
    for library in (minifw, torch):
        with pytest.raises(error):
            misuse(library.optim, library.ones(2, requires_grad=True))


@pytest.mark.parametrize(("name", "settings"), [SETTINGS[1], SETTINGS[6]])
def test_state_from_another_model_is_refused(name, settings, device):
    def stepped(size, state=None):
        weight = nn.Parameter(minifw.ones(size, device=device))
        weight.grad = minifw.ones_like(weight)
        optimizer = getattr(optim, name)([weight], **settings)
        if state:
            optimizer.load_state_dict(state)
        optimizer.step()
        return optimizer.state_dict()

    with pytest.raises(RuntimeError, match=r"shape|cannot grow"):
        stepped(3, stepped(1))
