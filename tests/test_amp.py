"""GradScaler against PyTorch's, whose scaler also works on the CPU."""

import math

import pytest
import torch

import minifw
from tests.oracle import assert_close, make, normal

SPIKES = [math.inf, 1, 1, 1, math.nan, 1, 1]  # each multiplies a step's loss


def own_optimizer(library, parameters):
    class Halving(library.optim.SGD):
        def step(self):
            super().step()
            parameters[0].data.mul_(0.5)

    return Halving(parameters, lr=0.1)


OPTIMIZERS = {
    "adamw": lambda library, p: library.optim.AdamW(p, lr=0.1),
    "amsgrad": lambda library, p: library.optim.Adam(p, lr=0.1, amsgrad=True),
    "sgd": lambda library, p: library.optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.5),
    "rmsprop": lambda library, p: library.optim.RMSprop(p, momentum=0.5),
    "own": own_optimizer,
}


@pytest.fixture(autouse=True)
def gpu_is_found(monkeypatch):
    monkeypatch.setattr(minifw.cuda, "is_available", lambda: True)


def train(library, device, name, wrap=lambda function: function, count=4):
    """The CPU's kernels take four small parameters, and leave fewer to NumPy."""
    weights = [library.nn.Parameter(make(library, normal(5, seed=i), device)) for i in range(count)]
    optimizer = OPTIMIZERS[name](library, weights)
    scaler = library.amp.GradScaler(device, init_scale=64.0, growth_interval=2)

    @wrap
    def step(spike):
        optimizer.zero_grad()
        scaler.scale(library.cat(weights).sin().sum() * spike).backward()
        scaler.unscale_(optimizer)
        library.nn.utils.clip_grad_norm_(weights, 3.0)
        scaler.step(optimizer)
        scaler.update()

    states = []
    for spike in SPIKES:
        step(make(library, spike, device).float())
        states.append(scaler.state_dict())
    return library.cat(weights), states, step


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_overflows_are_skipped_as_in_pytorch(name, device):
    weights, states, _ = train(minifw, device, name)
    expected, expected_states, _ = train(torch, "cpu", name)
    assert_close(weights, expected)
    assert states == expected_states
    assert [state["scale"] for state in states] == [32, 32, 64, 64, 32, 32, 64]


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsprop"])
def test_a_compiled_step_replays_without_reading_a_value(name, count, device):
    weights, states, step = train(minifw, device, name, minifw.compile(fullgraph=True), count)
    expected, expected_states, _ = train(torch, "cpu", name, count=count)
    assert_close(weights, expected)
    assert states == expected_states
    assert "1 traces, 0 eager calls" in step.explain()


def test_it_passes_through_without_a_gpu(monkeypatch):
    monkeypatch.setattr(minifw.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="no GPU"):
        scaler = minifw.amp.GradScaler(enabled=True)
    weight = minifw.ones((), requires_grad=True)
    optimizer = minifw.optim.SGD([weight], lr=0.25)
    scaler.scale(weight * 2).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert (weight.item(), scaler.get_scale(), scaler.state_dict()) == (0.5, 1, {})


def test_state_loads_before_and_after_the_first_use():
    saved = torch.amp.GradScaler("cpu", 8.0, 4.0).state_dict() | {"_growth_tracker": 3}
    for is_used in (False, True):
        scaler = minifw.amp.GradScaler("cpu")
        if is_used:
            scaler.scale(minifw.ones(()))
        scaler.load_state_dict(saved)
        assert [x.item() for x in scaler.scale([minifw.ones(())])] == [8]
        assert scaler.state_dict() == saved
    scaler.update(2.0)
    assert scaler.get_scale() == 2


@pytest.mark.parametrize("calls", [("unscale_",) * 2, ("step", "unscale_"), ("step",) * 2])
def test_calls_out_of_order_raise(calls):
    for library in (minifw, torch):
        weight = library.ones((), requires_grad=True)
        optimizer, scaler = library.optim.SGD([weight]), library.amp.GradScaler("cpu")
        scaler.scale(weight).backward()
        getattr(scaler, calls[0])(optimizer)
        with pytest.raises(RuntimeError):
            getattr(scaler, calls[1])(optimizer)
