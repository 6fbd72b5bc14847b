"""Bad indices, huge offsets and a full card."""

import copy

import pytest

import minifw
from minifw import nn
from minifw.nn import functional as F

OPTIMIZERS = {
    "adamw": minifw.optim.AdamW,
    "amsgrad": lambda weights: minifw.optim.Adam(weights, amsgrad=True),
    "sgd": lambda weights: minifw.optim.SGD(weights, momentum=0.9, weight_decay=0.1),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("token", "target", "message"),
    [
        (7, 0, "embedding: index 7"),
        (-1, 0, "embedding: index -1"),
        (0, 4, "cross_entropy: index 4"),
    ],
)
def test_a_bad_index_is_named_and_leaves_the_weights_alone(
    token, target, message, compiled, kind, device
):
    model = nn.Embedding(5, 4).to(device)
    optimizer = OPTIMIZERS[kind](model.parameters())

    def step(tokens, targets):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), targets)
        loss.backward()
        optimizer.step()
        return loss

    def train(*pair):
        return run(*(minifw.tensor([1, value], device=device) for value in pair)).item()

    run = minifw.compile(step) if compiled else step
    train(0, 0)
    train(0, 0)
    before, state = model.weight.detach().clone(), copy.deepcopy(optimizer.state[model.weight])
    with pytest.raises(IndexError, match=message):
        train(token, target)
    assert minifw.equal(model.weight, before)
    assert all(minifw.equal(x, state[name]) for name, x in optimizer.state[model.weight].items())
    assert train(0, 0) > 0
    assert not minifw.equal(model.weight, before)


def test_a_later_bad_index_does_not_stop_an_earlier_update(device):
    weight = minifw.ones(4, device=device, requires_grad=True)
    optimizer = minifw.optim.Adam([weight], lr=0.5)

    @minifw.compile
    def step(table, ids):
        weight.sum().backward()
        optimizer.step()
        return F.embedding(ids, table)

    with pytest.raises(IndexError):
        step(minifw.ones(2, 2, device=device), minifw.tensor([5], device=device)).tolist()
    assert weight.tolist() == pytest.approx([0.5] * 4)


def test_an_index_setting_must_be_an_integer(device):
    ids, table = minifw.tensor([1], device=device), minifw.ones(1, 3, device=device)
    with pytest.raises(TypeError):
        F.cross_entropy(table, ids, ignore_index=1.0)
    with pytest.raises(TypeError):
        F.embedding(ids, table.t(), padding_idx=1.0)


@pytest.mark.gpu
def test_offsets_past_32_bits(cuda):
    x = minifw.zeros(66_000, 32_768, dtype=minifw.bfloat16, device=cuda)
    x[-1] = 3
    x[::65_999, 5] += 1  # a small view with a huge stride
    assert x[::65_999, 5].tolist() == [1, 4]
    assert x.sum(1, dtype=minifw.float32)[[0, -1]].tolist() == [1, 3 * 32_768 + 1]
    assert (x + 1)[-1, -1].item() == 4
    assert x.softmax(-1)[-1].argmax().item() == 5
    assert F.embedding(minifw.tensor([65_999], device=cuda), x)[0, 5].item() == 4
    assert F.rms_norm(x.view(-1, 512), [512])[-1, -1].item() == 1
    assert sorted(set(F.dropout(x, 0.5)[-1, 6:].tolist())) == [0, 6]


@pytest.mark.gpu
def test_a_full_card_gives_the_sizes(cuda):
    with pytest.raises(minifw.cuda.OutOfMemoryError, match="memory: asked for 4,194,304 MiB"):
        minifw.empty(2**40, device=cuda)
    assert minifw.ones(3, device=cuda).sum().item() == 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [minifw.bfloat16, minifw.float16, minifw.float32])
@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(2048, 384, 65), (65, 4096, 128), (1, 1, 1)]
)
def test_a_timed_product_gives_the_exact_result(rows, inner, columns, dtype, cuda):
    a, b = (minifw.randint(-2, 3, (n, inner)).to(dtype) for n in (rows, columns))
    bias = minifw.randint(-2, 3, (columns,)).to(dtype)
    expected = F.linear(a.double(), b.double(), bias.double()).to(dtype)
    linear = minifw.compile(F.linear)
    for _ in range(2):
        assert minifw.equal(linear(a.to(cuda), b.to(cuda), bias.to(cuda)).cpu(), expected)
