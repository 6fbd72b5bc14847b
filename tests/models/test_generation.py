from unittest import mock

import numpy as np
import pytest

import minifw
from minifw.core.backend import backend_for
from minifw.models import GPT
from minifw.models._generation import TOKENS_PER_WAIT, Generation, Sampling

CONTEXT = 6


def lively_model(device, context=CONTEXT):
    """Its weights are large enough that every token and position matters."""
    model = GPT(7, context=context, layers=2, heads=2, width=32, dropout=0.5)
    for weight in model.parameters():
        minifw.nn.init.normal_(weight, std=0.3 if weight.ndim == 2 else 1)
    return model.to(device).eval()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, None, [1, 4, 2, 3]),
        (0.5, None, None, [1, 16, 4, 9]),
        (0, None, None, [0, 1, 0, 0]),
        (1e-320, None, None, [0, 1, 0, 0]),
        (1, 2, None, [0, 4, 0, 3]),
        (1, 99, 1, [1, 4, 2, 3]),
        (1, None, 0.75, [0, 4, 2, 3]),
        (1, None, 0.01, [0, 1, 0, 0]),
        (1, 2, 0.5, [0, 1, 0, 0]),
    ],
)
def test_chances(device, temperature, top_k, top_p, weights):
    logits = minifw.tensor([1.0, 4, 2, 3], dtype=minifw.float64).log().to(device)
    got = Sampling(temperature, top_k, top_p).weights(logits).cpu().numpy()
    np.testing.assert_allclose(got / got.sum(), np.divide(weights, sum(weights)))


def test_no_draw_picks_a_token_without_a_chance():
    logits, fractions = minifw.tensor([0.0, 5, 0, 5, 0]), minifw.tensor(np.array([0, 1 - 2**-53]))
    assert [Sampling(1, top_k=2).pick(logits, x).item() for x in fractions] == [1, 3]


@minifw.no_grad()
def test_cached_logits_equal_uncached_ones(device):
    model, ids = lively_model(device), minifw.randint(0, 7, (1, CONTEXT)).to(device)
    cache = model._new_cache(1, minifw.float32)
    cached = minifw.cat([model._decode(column, cache) for column in ids.split(1, 1)], 1)
    np.testing.assert_allclose(cached.cpu(), model(ids).cpu(), atol=2e-5)


@pytest.mark.gpu
@minifw.no_grad()
def test_cached_logits_equal_uncached_ones_in_bfloat16(cuda):
    model = GPT(65, context=256, layers=2, heads=6, width=384, device=cuda).eval()
    ids, cache = minifw.randint(0, 65, (1, 256)).to(cuda), model._new_cache(1, minifw.bfloat16)
    decode = minifw.compile(lambda column: model._decode(column, cache), fullgraph=True)
    with minifw.autocast(cuda, minifw.bfloat16):
        cached = minifw.cat([decode(column.clone()) for column in ids.split(1, 1)], 1).float()
        whole = model(ids).float()
    assert (cached - whole).norm() < 0.02 * whole.norm()


def by_whole_windows(model, prompt, count, temperature):
    ids, random = list(prompt), np.random.default_rng(1)
    for _ in range(count):
        logits = model(minifw.tensor([ids[-model.context :]]))[0, -1].detach().double()
        ids.append(int(random.choice(7, p=(logits / temperature).softmax(0).numpy())))
    return ids[len(prompt) :]


@pytest.mark.parametrize("length", [1, 3, CONTEXT - 1, CONTEXT, CONTEXT + 2])
@pytest.mark.parametrize("count", [1, TOKENS_PER_WAIT + 3])
def test_the_text_is_that_of_the_model_on_its_window(length, count):
    model, prompt = lively_model("cpu"), minifw.randint(0, 7, (length,)).tolist()
    pieces = Generation(model, prompt, count, Sampling(2), seed=1, bfloat16=False)
    found = [token for piece in pieces for token in piece]
    assert found == by_whole_windows(model, prompt, count, 2)


def test_tokens_are_replays_that_the_host_does_not_wait_for(cuda):
    model, backend = lively_model(cuda), backend_for(cuda)
    generation = Generation(model, [3, 1], 10, Sampling(2), seed=1, bfloat16=False)
    with (
        mock.patch.object(backend, "download", wraps=backend.download) as download,
        mock.patch.object(backend, "capture", wraps=backend.capture) as capture,
    ):
        (tokens,) = generation
    assert (download.call_count, capture.call_count) == (1, 0)
    assert tokens == by_whole_windows(model.cpu(), [3, 1], 10, 2)
