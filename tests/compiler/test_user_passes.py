"""Listing passes, switching them off, and registering more."""

import copy
import re
from pathlib import Path

import pytest

import minifw
from minifw import compiler, nn
from minifw.nn import functional as F
from tests.compiler.patterns import HOLDS_BACK, near_misses, trained, viewed
from tests.compiler.twins import check, randn


class Softplus(compiler.Pass):
    name = "softplus"

    def rewrite(self, node, match):
        exp = match.producer(node, 0, "exp") if node.name == "log1p" else None
        if exp is None:
            return False
        (x,) = match.inputs(exp)
        return match.replace([exp, node], lambda: x.relu() + (-x.abs()).exp().log1p())


@pytest.fixture
def register():
    before = compiler.list_passes()
    yield compiler.register_pass
    for name in set(compiler.list_passes()) - set(before):
        compiler.unregister_pass(name)


def test_a_registered_pass_runs_first_and_is_counted(register):
    register(Softplus())
    assert compiler.list_passes()[0] == "softplus"
    assert trained(lambda x, m: m.linear(x).exp().log1p()).fusion_stats["softplus"] == 1
    assert minifw.compile(lambda x: x.exp().log1p())(minifw.tensor([200.0])).item() == 200


@pytest.mark.parametrize("meddle", [meddle for meddle in HOLDS_BACK if meddle is not viewed])
def test_a_registered_pass_holds_back(register, meddle):
    class Doubled(compiler.Pass):
        name = "doubled"

        def rewrite(self, node, match):
            sin = match.producer(node, 0, "sin") if node.name == "neg" else None
            return bool(sin) and match.replace([sin, node], lambda: (-match.inputs(sin)[0]).sin())

    register(Doubled())
    compiled = trained(lambda x, m: meddle(x.sin(), minifw.neg))
    assert compiled.fusion_stats["doubled"] == 0
    assert (HOLDS_BACK[meddle] or "") in near_misses(compiled)


def test_a_pass_suits_only_its_devices(register, device):
    new = Softplus()
    new.devices = ["cuda"]
    register(new)
    stats = trained(lambda x, m: x.exp().log1p(), device).fusion_stats
    assert stats["softplus"] == (device == "cuda")


def test_a_pass_may_rely_on_a_weight_while_it_is_unchanged(register, device):
    class TimesOne(compiler.Pass):
        name = "times_one"

        def rewrite(self, node, match):
            values = match.constant(node, 1) if node.name == "mul" else None
            is_one = values is not None and (values == 1).all()
            return is_one and match.replace([node], lambda: match.inputs(node)[0])

    register(TimesOne())
    seen = []

    def scenario(compile):
        gain = minifw.zeros(8, device=device)
        f = compile(lambda x: x * gain.exp())
        for step in (0, 0, 1, 1, 1):
            gain.add_(step)
            yield f(randn(4, 8, device=device))
            seen.append(getattr(f, "fusion_stats", {}).get("times_one"))

    check(scenario, traces=2)
    assert seen[5:] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("wrong", "message"), [(minifw.sum, r"shape \(\)"), (minifw.Tensor.detach, "grad=False")]
)
def test_a_replacement_of_another_kind_is_refused(register, wrong, message):
    class Wrong(compiler.Pass):
        name = "wrong"

        def rewrite(self, node, match):
            return match.replace([node], lambda: wrong(match.inputs(node)[0]))

    register(Wrong())
    with pytest.raises(RuntimeError, match=f"pass wrong: sin at .*{message}"):
        minifw.compile(minifw.sin)(randn(4, requires_grad=True))


def test_refusals(register):
    register(Softplus())
    with pytest.raises(ValueError, match="already"):
        register(Softplus())
    with pytest.raises(ValueError, match="no name"):
        register(compiler.Pass())
    with pytest.raises(TypeError, match="instance"):
        register(Softplus)
    with pytest.raises(ValueError, match="without"):
        compiler.unregister_pass("add_norm")
    with pytest.raises(ValueError, match=r"no pass 'addnorm'.*add_norm"):
        minifw.compile(minifw.sin, without=["addnorm"])


@pytest.mark.parametrize("name", compiler.list_passes())
def test_any_pass_can_be_switched_off(name):
    def scenario(compile):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

        def step(x):
            loss = F.gelu(layer(x)).square().sum()
            return minifw.autograd.grad(loss, list(layer.parameters()))

        f = compile(step, without=[name])
        yield from (f(randn(2, 3, 8, seed=i)) for i in range(2))

    assert name not in check(scenario, traces=1).fusion_stats


def test_a_copy_of_a_compiled_module_keeps_its_passes_off():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    twin = copy.deepcopy(minifw.compile(model, without="bias_act_dropout"))
    twin(randn(4, 8))
    assert "bias_act_dropout" not in twin.fusion_stats


def test_the_manual_lists_every_pass():
    manual = (Path(__file__).parents[2] / "docs" / "passes.md").read_text()
    assert set(compiler.list_passes()) <= set(re.findall(r"`(\w+)`", manual))
