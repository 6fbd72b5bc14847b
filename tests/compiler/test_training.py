"""Twenty steps of a small GPT and a small Llama, written once for both frameworks."""

import functools

import numpy as np
import pytest
import torch

import minifw
from minifw.core.op import find_plan
from minifw.kernels.cpu import CpuBackend
from tests.compiler.twins import counts
from tests.oracle import make, values

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH, BATCH, STEPS = 24, 32, 2, 2, 8, 2, 20


def build(fw, kind, dropout):
    nn, F, is_gpt = fw.nn, fw.nn.functional, kind == "gpt"
    norm = functools.partial(nn.LayerNorm if is_gpt else nn.RMSNorm, WIDTH, eps=1e-5)
    linear = functools.partial(nn.Linear, bias=is_gpt)

    def rotate(x, angles):
        (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
        return fw.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention_norm, self.mlp_norm, self.dropout = norm(), norm(), nn.Dropout(dropout)
            self.qkv, self.out = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)
            self.up, self.down = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)
            self.gate = None if is_gpt else linear(WIDTH, WIDTH)

        def forward(self, x, angles):
            parts = self.qkv(self.attention_norm(x)).split(WIDTH, dim=2)
            q, k, v = (part.view(BATCH, LENGTH, HEADS, -1).transpose(1, 2) for part in parts)
            if not is_gpt:
                q, k = rotate(q, angles), rotate(k, angles)
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
            x = x + self.dropout(self.out(y.transpose(1, 2).contiguous().view(x.shape)))
            h = self.mlp_norm(x)
            h = F.gelu(self.up(h)) if is_gpt else F.silu(self.gate(h)) * self.up(h)
            return x + self.dropout(self.down(h))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = (
                nn.Embedding(VOCABULARY, WIDTH),
                nn.Embedding(LENGTH, WIDTH),
            )
            self.blocks = nn.ModuleList([Block() for _ in range(LAYERS)])
            self.norm, self.head = norm(), nn.Linear(WIDTH, VOCABULARY, bias=False)
            if is_gpt:
                self.head.weight = self.tokens.weight
            self.register_buffer("frequencies", 0.5 ** fw.arange(WIDTH // HEADS // 2).float())

        def forward(self, inputs, targets):
            places = fw.arange(LENGTH, device=inputs.device)
            x = self.tokens(inputs) + self.positions(places) if is_gpt else self.tokens(inputs)
            for block in self.blocks:
                x = block(x, fw.outer(places.float(), self.frequencies))
            logits = self.head(self.norm(x))
            return F.cross_entropy(logits.view(-1, VOCABULARY), targets.reshape(-1))

    model, random = Model(), np.random.default_rng(0)
    for _, parameter in sorted(model.named_parameters(), key=lambda named: named[0]):
        start = random.normal(parameter.ndim == 1, 0.1, tuple(parameter.shape))
        parameter.data.copy_(make(fw, start.astype(np.float32)))
    return model


@functools.cache
def train(fw, device, kind, *, half=False, dropout=0.0, compiled=None):
    """The losses, and what was compiled: the "step" or the "model"."""
    model = build(fw, kind, dropout).to(device)
    optimizer = fw.optim.AdamW(model.parameters(), betas=(0.9, 0.95), eps=1e-5, weight_decay=0.1)
    forward = fw.compile(model) if compiled == "model" else model

    def step(inputs, targets):
        optimizer.zero_grad()
        with fw.autocast(device, dtype=fw.bfloat16, enabled=half):
            loss = forward(inputs, targets)
        loss.backward()
        fw.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    step = fw.compile(step) if compiled == "step" else step
    fw.manual_seed(1)
    random, losses = np.random.default_rng(1), []
    for i in range(STEPS):
        starts = random.integers(4, size=(BATCH, 1))
        text = make(fw, (starts + np.arange(LENGTH + 1)) % VOCABULARY, device)
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, (i + 1) / 5)
        losses.append(step(text[:, :-1], text[:, 1:]))
    return np.array([values(loss) for loss in losses]), forward if compiled == "model" else step


@pytest.mark.filterwarnings("error:minifw.compile")
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "compiled"),
    [("gpt", None), ("gpt", "step"), ("gpt", "model"), ("llama", None), ("llama", "step")],
)
def test_losses_match_pytorchs(device, kind, half, compiled):
    expected, _ = train(torch, "cpu", kind, half=half)
    actual, function = train(minifw, device, kind, half=half, compiled=compiled)
    assert expected[-5:].mean() < expected[:5].mean() * 0.8  # or any update would pass
    np.testing.assert_allclose(actual, expected, rtol=3e-2 if half else 5e-5)
    assert compiled is None or counts(function) == (1, 0)


@pytest.fixture
def no_kernels(monkeypatch):
    """As on a machine with no compiler, where a trace expands every definition."""
    monkeypatch.setattr(CpuBackend, "planners", {})
    monkeypatch.setattr(CpuBackend, "can_fuse", lambda self, tensors: False)
    find_plan.cache_clear()
    yield
    find_plan.cache_clear()


@pytest.mark.parametrize("compiled", ["step", "model"])
@pytest.mark.parametrize("kind", ["gpt", "llama"])
def test_losses_match_pytorchs_without_kernels(kind, compiled, no_kernels):
    actual, function = train.__wrapped__(minifw, "cpu", kind, compiled=compiled)
    np.testing.assert_allclose(actual, train(torch, "cpu", kind, half=False)[0], rtol=5e-5)
    assert counts(function) == (1, 0)


@pytest.mark.parametrize("compiled", ["step", "model"])
def test_with_dropout_compiled_losses_match_eager_ones(device, compiled):
    expected, _ = train(minifw, device, "gpt", dropout=0.2)
    actual, function = train(minifw, device, "gpt", dropout=0.2, compiled=compiled)
    np.testing.assert_allclose(actual, expected, rtol=5e-5)
    assert counts(function) == (1, 0)


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(("kind", "norms", "activations"), [("gpt", 4, 2), ("llama", 4, 0)])
def test_every_block_is_fused(device, kind, norms, activations, half):
    stats = train(minifw, device, kind, half=half, compiled="step")[1].fusion_stats
    assert (stats["add_norm"], stats["bias_act_dropout"]) == (norms, activations)
