"""Layers and small models against PyTorch's, from equal weights."""

import pytest
import torch

import minifw
from tests.oracle import assert_close, make, normal, values


def twins(build, device):
    """One model under each library, with the same weights, none of them left at 0 or 1."""
    ours, theirs = build(minifw).to(device), build(torch)
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.data = make(torch, normal(*parameter.shape, seed=seed) / 3)
    ours.load_state_dict({k: make(minifw, values(x)) for k, x in theirs.state_dict().items()})
    return ours, theirs


def assert_same_model(build, arrays, device, autocast=False):
    results = []
    for library, model, where in zip(
        (minifw, torch), twins(build, device), (device, "cpu"), strict=True
    ):
        inputs = [make(library, x, where, x.dtype.kind == "f") for x in arrays]
        with library.autocast(where, library.bfloat16, enabled=autocast):
            out = model(*inputs)
        out.backward(make(library, normal(*out.shape, seed=9), where))
        tracked = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
        results.append([out, *(x.grad for x in tracked)])
    for found, wanted in zip(*results, strict=True):
        assert_close(found, wanted, precision="bfloat16" if autocast else None)


X = normal(2, 3, 8)
IDS = (abs(normal(2, 6)) * 10).astype("int64") % 5
LAYERS = {
    "Linear": (lambda nn: nn.Linear(8, 5), [X]),
    "Linear without bias": (lambda nn: nn.Linear(8, 5, bias=False), [X]),
    "Linear on an empty batch": (lambda nn: nn.Linear(3, 2), [normal(0, 3)]),
    "Embedding": (lambda nn: nn.Embedding(5, 8, padding_idx=-2), [IDS]),
    "LayerNorm": (lambda nn: nn.LayerNorm(8), [X]),
    "LayerNorm without bias": (lambda nn: nn.LayerNorm([3, 8], 0.1, bias=False), [X]),
    "LayerNorm without weights": (lambda nn: nn.LayerNorm(8, elementwise_affine=False), [X]),
    "RMSNorm": (lambda nn: nn.RMSNorm(8, eps=0.1), [X]),
    "GELU": (lambda nn: nn.GELU("tanh"), [X]),
    "ReLU in place": (lambda nn: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)), [X]),
    "SiLU": (lambda nn: nn.SiLU(), [X]),
    "Tanh": (lambda nn: nn.Tanh(), [X]),
    "Sigmoid": (lambda nn: nn.Sigmoid(), [X]),
    "Softmax": (lambda nn: nn.Softmax(1), [X]),
    "Identity": (lambda nn: nn.Identity(8, unused=True), [X]),
    "Dropout in eval": (lambda nn: nn.Dropout(0.5).eval(), [X]),
    "MSELoss": (lambda nn: nn.MSELoss(reduction="sum"), [X, X[::-1]]),
    "CrossEntropyLoss": (
        lambda nn: nn.CrossEntropyLoss(ignore_index=1, reduction="none", label_smoothing=0.1),
        [normal(6, 5), IDS[0]],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, device):
    build, arrays = LAYERS[name]
    assert_same_model(lambda library: build(library.nn), arrays, device)


def test_dropout_follows_the_mode(device):
    layer, x = minifw.nn.Dropout(0.5), minifw.ones(100, device=device)
    assert set(layer(x).tolist()) == {0, 2}
    assert layer.eval()(x) is x
    with pytest.raises(ValueError, match="between 0 and 1"):
        minifw.nn.Dropout(2)


def test_layer_norm_does_not_cancel(device):
    layer = minifw.nn.LayerNorm(2, device=device)
    minifw.nn.init.constant_(layer.bias, 0.5)
    out = layer(minifw.tensor([[9999.0, 10001.0], [7.0, 7.0]], device=device))
    assert out.flatten().tolist() == pytest.approx([-0.5, 1.5, 0.5, 0.5], abs=1e-5)


def llama(library):
    """One block, with rotary positions, grouped heads, a gated MLP and a tied head."""
    nn, F = library.nn, library.nn.functional
    width, heads, size = 32, 4, 8

    def rotated(x):
        rates = 10000 ** (-library.arange(0, size, 2, device=x.device) / size)
        angles = library.outer(library.arange(x.shape[2], device=x.device).float(), rates)
        a, b = x[..., ::2], x[..., 1::2]
        pairs = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        return library.stack(pairs, -1).flatten(3).type_as(x)

    class Llama(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(5, width), nn.Linear(width, 5, bias=False)
            self.head.weight = self.embed.weight
            self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(3))
            self.qkv = nn.Linear(width, 2 * heads * size, bias=False)
            self.out = nn.Linear(heads * size, width, bias=False)
            self.up, self.down = nn.Linear(width, 16, bias=False), nn.Linear(8, width, bias=False)

        def forward(self, ids):
            h = self.embed(ids)
            qkv = self.qkv(self.norms[0](h)).unflatten(-1, (-1, size)).transpose(1, 2)
            q, k, v = qkv.split([heads, heads // 2, heads // 2], 1)
            mixed = F.scaled_dot_product_attention(
                rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
            )
            h = h + self.out(mixed.transpose(1, 2).flatten(2))
            gate, value = self.up(self.norms[1](h)).chunk(2, -1)
            h = h + self.down(F.silu(gate) * value)
            logits = self.head(self.norms[2](h))
            return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())

    return Llama()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_llama_block(autocast, device):
    assert_same_model(llama, [IDS], device, autocast)
