import gc
from unittest import mock

import numpy as np
import pytest

import minifw
from minifw.core.backend import backend_for
from minifw.models import GPT, Llama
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


def lively_llama(device, context=CONTEXT):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 7}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = Llama(**sizes, **heads, max_position_embeddings=context, initializer_range=0.3)
    return model.to(device).eval()


@pytest.mark.parametrize("build", [lively_model, lively_llama])
@pytest.mark.parametrize("first", [1, 3])
@minifw.no_grad()
def test_cached_logits_equal_uncached_ones(device, build, first):
    model, ids = build(device), minifw.randint(0, 7, (1, CONTEXT)).to(device)
    cache, parts = model._new_cache(1, CONTEXT, minifw.float32), [first] + [1] * (CONTEXT - first)
    features = [model._cached_features(part, cache) for part in ids.split(parts, 1)]
    np.testing.assert_allclose(
        model.head(minifw.cat(features, 1)).cpu(), model(ids).cpu(), atol=2e-5
    )


@pytest.mark.gpu
@pytest.mark.parametrize("grouped", [False, True])
@minifw.no_grad()
def test_cached_logits_equal_uncached_ones_in_bfloat16(cuda, grouped):
    model = GPT(65, context=256, layers=2, heads=6, width=384, device=cuda).eval()
    if grouped:
        sizes = {"vocab_size": 65, "num_hidden_layers": 2, "hidden_size": 384, "device": cuda}
        model = Llama(**sizes, intermediate_size=512, num_attention_heads=6, num_key_value_heads=2)
    ids, cache = minifw.randint(0, 65, (1, 256)).to(cuda), model._new_cache(1, 256, minifw.bfloat16)
    decode = minifw.compile(
        lambda column: model.head(model._cached_features(column, cache)), fullgraph=True
    )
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
    pieces = Generation(model, length, count, Sampling(2)).after(prompt, seed=1)
    found = [token for piece in pieces for token in piece]
    assert found == by_whole_windows(model, prompt, count, 2)


@pytest.mark.parametrize("build", [lively_model, lively_llama])
def test_tokens_are_replays_that_the_host_does_not_wait_for(cuda, build):
    model, backend = build(cuda), backend_for(cuda)
    gc.collect()  # an earlier test's step would take the shared arena with it
    generation = Generation(model, 2, 10, Sampling(2))
    with (
        mock.patch.object(backend, "download", wraps=backend.download) as download,
        mock.patch.object(backend, "capture", wraps=backend.capture) as capture,
    ):
        (tokens,) = generation.after([3, 1], seed=1)
    assert (download.call_count, capture.call_count) == (1, 0)
    assert tokens == by_whole_windows(model.cpu(), [3, 1], 10, 2)


def test_generate_is_greedy_unless_asked_to_draw():
    model, ids = lively_model("cpu", context=40).train(), minifw.tensor([[1, 2]])
    model.blocks[0].eval()
    greedy = model.generate(ids, 12)
    assert model.training and not model.blocks[0].training
    assert greedy[0, 2:].tolist() == model.eval()(greedy)[0, 1:-1].argmax(-1).tolist()
    for settings in {"top_k": 1}, {"temperature": 0}, {"temperature": 9, "do_sample": False}:
        assert model.generate(ids, 12, **settings).equal(greedy)
    draws = []
    for seed in 1, 1, 2:
        minifw.manual_seed(seed)
        draws.append(model.generate(ids.expand(2, 2), 12, temperature=9).tolist())
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]
    assert model.generate(ids, 0).equal(ids)


@pytest.mark.parametrize("element", [minifw.bfloat16, minifw.float64])
def test_generate_works_in_the_models_dtype_and_under_autocast(element):
    model, ids = lively_llama("cpu"), minifw.tensor([[1, 2, 3]])
    first = model(ids)[0, -1].argmax().item()
    with minifw.autocast("cpu"):
        assert model.generate(ids, 2)[0, 3].item() == first
    assert model.to(element).generate(ids, 2)[0, 3].item() == first


@pytest.mark.parametrize(
    ("ids", "settings", "cause"),
    [
        ([1], {}, r"shape \(batch, length\)"),
        ([[]], {}, "at least one"),
        ([[1.0]], {}, "integer ids"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_k": -1}, "top_k"),
        ([[1]], {"top_p": 0}, "top_p"),
    ],
)
def test_generate_names_bad_arguments(ids, settings, cause):
    with pytest.raises(ValueError, match=cause):
        lively_model("cpu").generate(minifw.tensor(ids), **settings)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_gives_an_error_instead_of_text(temperature):
    model = lively_model("cpu")
    model.norm.weight.detach().fill_(np.nan)
    with pytest.raises(RuntimeError, match="not finite"):
        model.generate(minifw.tensor([[1]]), 3, temperature=temperature)
