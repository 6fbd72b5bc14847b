"""Module's tree and state. Most tests run one script under both libraries."""

import collections
import copy
import pickle

import pytest
import torch

import minifw
from minifw import nn
from tests.oracle import assert_same_as_torch


def build(library):
    nn = library.nn
    model = nn.Module()
    model.register_buffer("counts", library.arange(3))
    model.register_buffer("cache", library.ones(2), persistent=False)
    model.register_buffer("absent", None)
    model.scale = nn.Parameter(library.ones(1))
    model.embed = nn.Embedding(5, 4)
    shared = nn.Linear(4, 4)
    model.blocks = nn.ModuleList([nn.Sequential(nn.LayerNorm(4), shared, nn.GELU()), shared])
    model.parts = nn.ModuleDict({"norm": nn.RMSNorm(4), "head": nn.Linear(4, 5, bias=False)})
    model.parts.head.weight = model.embed.weight
    return model


def names(model):
    listings = (
        model.named_parameters(),
        model.named_parameters("model", remove_duplicate=False),
        model.named_parameters(recurse=False),
        model.named_buffers(),
        model.named_children(),
        model.named_modules(),
        model.state_dict().items(),
        model.state_dict(prefix="model.").items(),
    )
    return [[name for name, _ in listing] for listing in listings]


def test_names_and_their_order():
    assert names(build(minifw)) == names(build(torch))


def test_assignment_registers_replaces_and_removes():
    def scenario(library, device):
        model = build(library)
        model.plain = library.ones(1)
        model.promoted = None
        model.promoted = library.nn.Linear(1, 1)
        model.counts = library.zeros(2)
        model.absent = library.zeros(1)
        model.cache = library.nn.Parameter(library.ones(2))
        model.scale = None
        model.parts.norm = library.nn.Identity()
        del model.embed
        return [*names(model), model.counts, model.scale, hasattr(model, "embed")]

    assert_same_as_torch(scenario, "cpu")


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda model, library: setattr(model, "scale", library.ones(1)), TypeError),
        (lambda model, library: setattr(model, "scale", library.nn.ReLU()), TypeError),
        (lambda model, library: setattr(model, "embed", 3), TypeError),
        (lambda model, library: setattr(model, "counts", 3), TypeError),
        (lambda model, library: model.register_buffer("a.b", None), KeyError),
        (lambda model, library: model.register_buffer("scale", None), KeyError),
        (lambda model, library: model.missing, AttributeError),
        (lambda model, library: model.get_submodule("embed.weight"), AttributeError),
        (lambda model, library: model(), NotImplementedError),
        (lambda model, library: model.train("eval"), ValueError),
        (lambda model, library: model.to(library.int64), TypeError),
        (lambda model, library: model.blocks.append(len), TypeError),
        (lambda model, library: model.blocks[2], IndexError),
        (lambda model, library: model.parts["tail"], KeyError),
    ],
)
def test_misuse_raises_as_in_pytorch(misuse, error):
    for library in (minifw, torch):
        model = build(library)
        with pytest.raises(error):
            misuse(model, library)


def test_forgetting_the_base_constructor_is_named():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.ReLU()

    with pytest.raises(AttributeError, match=r"before Module.__init__"):
        Forgetful()


def test_apply_train_and_freezing():
    def scenario(library, device):
        model, visited = build(library), []
        assert model.apply(lambda module: visited.append(type(module).__name__)) is model
        assert model.eval() is model
        model.get_submodule("blocks.0").train().requires_grad_(False)
        modes = [module.training for module in model.modules()]
        return [visited, modes, [parameter.requires_grad for parameter in model.parameters()]]

    assert_same_as_torch(scenario, "cpu")


def test_containers():
    def scenario(library, device):
        nn = library.nn
        layers = nn.ModuleList(kind() for kind in (nn.ReLU, nn.Tanh))
        layers.append(nn.GELU()).insert(1, nn.SiLU())
        layers += [nn.Sigmoid(), nn.Identity()]
        layers[-1] = nn.Softmax(0)
        del layers[0]
        named = nn.Sequential(collections.OrderedDict(first=nn.Tanh(), second=nn.ReLU()))
        named.append(nn.Sigmoid())
        table = nn.ModuleDict([("b", nn.ReLU()), ("a", nn.Tanh())])
        table["c"] = layers[1:3]
        del table["b"]
        x = library.linspace(-1, 1, 3)
        return [
            *(names(each) for each in (layers, named[1:], table)),
            [type(layer).__name__ for layer in (*layers, *named, *table["c"])],
            [len(layers), len(table), "a" in table, "b" in table, list(table)],
            nn.Sequential(*layers)(x),
            named[:2](x),
        ]

    assert_same_as_torch(scenario, "cpu")


def test_text_is_pytorchs():
    def text(nn):
        inner = nn.Sequential(nn.GELU(), nn.Dropout(0.1), nn.ReLU(True), nn.RMSNorm(4))
        return repr(nn.Sequential(nn.Embedding(5, 4, 0), inner, nn.Linear(4, 2, False)))

    assert text(nn) == text(torch.nn)


def test_to_keeps_parameters_ties_and_integer_buffers(device):
    model = build(minifw)
    before = list(model.parameters())
    model.scale.sum().backward()
    assert model.to(device, minifw.float16) is model
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert model.parts.head.weight is model.embed.weight
    floats = [*before, model.cache, model.scale.grad]
    assert {(x.device.type, x.dtype) for x in floats} == {(device, minifw.float16)}
    assert (model.counts.device.type, model.counts.dtype) == (device, minifw.int64)
    model.zero_grad()
    model.scale.sum().backward()
    assert (model.scale.grad.dtype, model.scale.grad.item()) == (minifw.float16, 1)


def test_zero_grad():
    model = nn.Linear(2, 1)
    model(minifw.ones(2)).backward()
    model.zero_grad(set_to_none=False)
    assert model.weight.grad.tolist() == [[0, 0]]
    model.zero_grad()
    assert model.weight.grad is None


def contents(model):
    return {name: x.tolist() for name, x in model.state_dict().items()}


def test_state_dict_entries_share_memory_but_no_history():
    model = build(minifw)
    model.state_dict()["scale"].fill_(7)
    assert model.scale.item() == 7 and not model.state_dict()["scale"].requires_grad
    assert model.state_dict(keep_vars=True)["scale"] is model.scale


@pytest.mark.parametrize("assign", [False, True])
def test_loading_keeps_ties(assign, device):
    source, model = build(minifw), build(minifw).to(device)
    weight = model.embed.weight
    state = {f"_orig_mod.{name}": x for name, x in source.state_dict().items()}
    assert model.load_state_dict(state, assign=assign) == ([], [])
    assert contents(model) == contents(source)
    assert model.parts.head.weight is model.embed.weight and model.embed.weight.requires_grad
    assert (model.embed.weight is weight) != assign
    assert model.embed.weight.device.type == ("cpu" if assign else device)


def test_a_failed_load_names_every_problem_and_changes_nothing():
    model, state = build(minifw), build(minifw).state_dict()
    before = contents(model)
    state["extra"] = state.pop("scale")
    problems = r"(?s)Missing.*'scale'.*Unexpected.*'extra'.*size mismatch for counts"
    with pytest.raises(RuntimeError, match=problems):
        model.load_state_dict({**state, "counts": minifw.ones(1)})
    assert contents(model) == before
    assert model.load_state_dict(state, strict=False) == (["scale"], ["extra"])
    assert contents(model) != before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_separate_and_keeps_ties(duplicate, device):
    model = build(minifw).to(device)
    copied = duplicate(model)
    assert (names(copied), contents(copied)) == (names(model), contents(model))
    assert copied.parts.head.weight is copied.embed.weight
    nn.init.zeros_(copied.scale)
    assert model.scale.item() == 1
