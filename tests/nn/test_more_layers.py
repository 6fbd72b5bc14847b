"""The layers of GANs, classifiers and agents, against PyTorch's from equal weights."""

import importlib

import pytest
import torch

import minifw
from minifw import nn
from tests.nn.test_layers import assert_same_model, twins
from tests.oracle import assert_close, assert_same_as_torch, make, normal

IMAGES, X, Y = normal(2, 4, 3, 5), normal(3, 4), normal(3, 4, seed=1)
CHANCES = 1 / (1 + X**2), 1 / (1 + Y**2)
WEIGHTS = abs(normal(4))
LAYERS = {
    "ConvTranspose2d": (lambda lib: lib.nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2), [IMAGES]),
    "ConvTranspose1d": (lambda lib: lib.nn.ConvTranspose1d(3, 2, 2, bias=False), [IMAGES[0]]),
    "GroupNorm": (lambda lib: lib.nn.GroupNorm(2, 4, 0.1), [IMAGES]),
    "Upsample": (lambda lib: lib.nn.Upsample(scale_factor=1.5), [IMAGES]),
    "Unflatten": (lambda lib: lib.nn.Unflatten(1, (2, -1)), [X]),
    "Dropout2d": (lambda lib: lib.nn.Dropout2d(0.3).eval(), [IMAGES]),
    "LeakyReLU": (
        lambda lib: lib.nn.Sequential(lib.nn.Linear(4, 4), lib.nn.LeakyReLU(0.2, True)),
        [X],
    ),
    "ELU": (lambda lib: lib.nn.Sequential(lib.nn.Linear(4, 4), lib.nn.ELU(0.5, True)), [X]),
    "Softplus": (lambda lib: lib.nn.Softplus(2.0, 1.0), [X]),
    "LogSigmoid": (lambda lib: lib.nn.LogSigmoid(), [X]),
    "LogSoftmax": (lambda lib: lib.nn.LogSoftmax(dim=0), [X]),
    "CosineSimilarity": (lambda lib: lib.nn.CosineSimilarity(0), [X, Y]),
    "L1Loss": (lambda lib: lib.nn.L1Loss(reduction="sum"), [X, Y]),
    "SmoothL1Loss": (lambda lib: lib.nn.SmoothL1Loss(beta=0.5), [X, Y]),
    "KLDivLoss": (lambda lib: lib.nn.KLDivLoss(reduction="batchmean", log_target=True), [X, Y]),
    "BCELoss": (lambda lib: lib.nn.BCELoss(make(lib, WEIGHTS)), CHANCES),
    "BCEWithLogitsLoss": (
        lambda lib: lib.nn.BCEWithLogitsLoss(pos_weight=make(lib, WEIGHTS)),
        [X, CHANCES[1]],
    ),
    "NLLLoss": (
        lambda lib: lib.nn.NLLLoss(make(lib, WEIGHTS), ignore_index=int(Y[0].argmax())),
        [X, Y.argmax(1)],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, device):
    build, arrays = LAYERS[name]
    assert_same_model(build, arrays, device)
    if torch.__version__.startswith("2.13."):
        assert repr(build(minifw)) == repr(build(torch))


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4), (2, 3, 4, 5)])
def test_softmax_guesses_a_missing_dim_as_pytorch_does(shape):
    def scenario(library, device):
        for layer in (library.nn.Softmax(), library.nn.LogSoftmax()):
            with pytest.warns(UserWarning, match="dim"):
                result = layer(make(library, normal(*shape)))
            yield result

    assert_same_as_torch(scenario, "cpu")


def test_a_transposed_convolution_meets_an_output_size():
    ours, theirs = twins(lambda lib: lib.nn.ConvTranspose2d(4, 2, 3, 2, 1), "cpu")
    for size in ((6, 9), (2, 2, 5, 10)):
        assert_close(ours(make(minifw, IMAGES), size), theirs(make(torch, IMAGES), size))
    with pytest.raises(ValueError, match="output_size"):
        ours(make(minifw, IMAGES), (7, 9))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_compiled_generator_equals_the_eager_one(autocast, device):
    model = nn.Sequential(
        *(
            nn.ConvTranspose2d(4, 8, 4, 2, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.LeakyReLU(0.2, True),
        ),
        *(nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh()),
    ).to(device, memory_format=minifw.channels_last)

    def step(x):
        with minifw.autocast(device, minifw.bfloat16, enabled=autocast):
            logits = model(x)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, minifw.ones_like(logits))
        return loss, *minifw.autograd.grad(loss, list(model.parameters()))

    compiled = minifw.compile(step, fullgraph=True)
    for seed in range(2):
        x = make(minifw, normal(2, 4, 3, 3, seed=seed), device)
        for found, wanted in zip(compiled(x), step(x), strict=True):
            assert found.dtype is minifw.float32
            assert_close(found, wanted, precision="bfloat16" if autocast else None)


def test_an_embedding_from_given_rows():
    def scenario(library, device):
        rows = make(library, X)
        frozen, trained = (library.nn.Embedding.from_pretrained(rows, x, 1) for x in (True, False))
        trained(library.tensor([1, 2])).sum().backward()
        return frozen.weight, frozen.weight.requires_grad, trained.weight.grad, repr(trained)

    assert_same_as_torch(scenario, "cpu")


def test_flattening_parameters_changes_nothing():
    layer, x = nn.LSTM(4, 2), make(minifw, X)
    before = layer(x)[0]
    layer.flatten_parameters()
    assert_close(layer(x)[0], before, exact=True)


@pytest.mark.parametrize("name", nn.modules.__all__)
def test_layers_are_at_pytorchs_paths(name):
    path = getattr(torch.nn, name).__module__.replace("torch", "minifw")
    assert getattr(importlib.import_module(path), name) is getattr(nn, name)
