"""No in-place method writes twice to one place, or reads what it has already overwritten."""

import re

import pytest

import minifw
from tests.compiler.twins import randn
from tests.ops.running import Case
from tests.ops.table import TABLE
from tests.ops.table.entry import Input
from tests.ops.test_table import in_place_name
from tests.oracle import assert_close

WRITE_NOTHING = "detach_", "squeeze_", "t_", "transpose_", "unsqueeze_"


def in_place_calls(device):
    """Each method's name, with a typical target and its other arguments."""
    for entry in TABLE:
        name = in_place_name(entry).removeprefix("Tensor.")
        name = entry.name.removeprefix("Tensor.") if re.search("[a-z]_$", entry.name) else name
        sample = entry.samples[0]
        if hasattr(minifw.Tensor, name) and sample.args and isinstance(sample.args[0], Input):
            call, _ = Case(sample, entry.dtypes[0]).arguments(minifw, device, requires_grad=False)
            yield name, call.args[0], call.args[1:], call.kwargs


def test_every_in_place_method_refuses_an_expanded_target(device):
    refused = set()
    for name, x, args, kwargs in in_place_calls(device):
        if name not in WRITE_NOTHING and x.shape[0] > 1:
            with pytest.raises(RuntimeError, match="single memory location"):
                getattr(x[:1].expand(x.shape), name)(*args, **kwargs)
                pytest.fail(f"{name} wrote to it")
            refused.add(name)
    assert len(refused) > 50 and {"add_", "scatter_add_", "uniform_"} <= refused


@pytest.mark.parametrize("compile", [lambda x: x, minifw.compile], ids=["eager", "compiled"])
def test_a_target_whose_dimensions_only_interleave_takes_a_write(compile, device):
    def step(x):
        y = x.clone()
        y.unfold(0, 2, 1).diagonal(-1, -2, -1).mul_(3)  # (6, 2), with strides (4, 5)
        return y

    factors = minifw.ones(28, device=device)
    factors[1:22:4] = factors[6::4] = 3
    step = compile(step)
    for _ in range(2):
        x = randn(7, 4).to(device).requires_grad_()
        y = step(x)
        y.sum().backward()
        assert_close(y, x * factors.view(7, 4))
        assert_close(x.grad, factors.view(7, 4))


def every_row(x):
    return minifw.arange(len(x), device=x.device).flip(0)


WRITES = {
    "lerp": lambda x, y: x.lerp_(y, 0.25),
    "clamp": lambda x, y: x.clamp_(y - 1, y),
    "addcmul": lambda x, y: x.addcmul_(y, y),
    "index_add": lambda x, y: x.index_add_(0, every_row(x), y),
    "index_put": lambda x, y: x.index_put_((every_row(x),), y),
}


@pytest.mark.parametrize("compile", [lambda x: x, minifw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", WRITES)
def test_a_source_that_overlaps_the_target_is_read_first(name, compile, device):
    start = randn(24, 24)
    expected = WRITES[name](start.clone(), start.t())
    step = compile(lambda x: WRITES[name](x, x.t()))
    for _ in range(2):
        assert_close(step(start.to(device, copy=True)), expected)


@pytest.mark.parametrize("write", ["v.mul_(3)", "v.relu_()", "v[0] += 1", "v.fill_(1)"])
def test_a_view_from_no_grad_cannot_drop_its_bases_history(write, device):
    base = minifw.ones(3, device=device, requires_grad=True) * 2
    with minifw.no_grad():
        view = base[:2]
    with pytest.raises(RuntimeError, match="view was created in no_grad mode"):
        exec(write, {"v": view})
