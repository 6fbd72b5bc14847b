"""MultiheadAttention and the Transformer layers against PyTorch's, from equal weights."""

import numpy as np
import pytest
import torch

import minifw
from minifw import nn
from minifw.nn import functional as F
from tests.kernels.helpers import launches
from tests.nn.test_layers import twins
from tests.oracle import assert_close, make, normal

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mism")

X, MEMORY = normal(5, 3, 16), normal(7, 3, 16)  # positions, batch, features
FUTURE = np.triu(np.ones((5, 5), bool), 1)
ADDED_FUTURE = np.where(FUTURE, -np.inf, 0).astype("float32")
PADDING, MEMORY_PADDING = np.arange(5) > [[4], [2], [0]], np.arange(7) > [[1], [6], [3]]


def by_batch(array):
    return array.swapaxes(0, 1).copy()


def compare(build, arrays, options, device, compiled=False, autocast=False):
    """An array given twice is one tensor, as in self-attention. The first result has gradients."""
    results = []
    models = twins(build, device)
    assert [*models[0].state_dict()] == [*models[1].state_dict()]
    for library, model, where in zip((minifw, torch), models, (device, "cpu"), strict=True):
        tensors = {id(x): make(library, x, where, True) for x in arrays}
        named = {
            name: make(library, x, where) if isinstance(x, np.ndarray) else x
            for name, x in options.items()
        }
        call = minifw.compile(model, fullgraph=True) if compiled and library is minifw else model
        for _ in range(1 + compiled):
            with library.autocast(where, library.bfloat16, enabled=autocast):
                outputs = call(*(tensors[id(x)] for x in arrays), **named)
            outputs = outputs if isinstance(outputs, tuple) else [outputs]
            outputs = [y for y in outputs if y is not None]
            upstream = [make(library, normal(*y.shape, seed=9) / 4, where).to(y) for y in outputs]
            leaves = [*tensors.values(), *model.parameters()]
            gradients = library.autograd.grad(outputs, leaves, upstream)
        results.append([*outputs, *gradients])
    for found, wanted in zip(*results, strict=True):
        assert_close(found, wanted, precision="bfloat16" if autocast else None)


ATTENTIONS = {
    "self": ({}, [X] * 3, {}),
    "batch first": ({"batch_first": True, "bias": False}, [by_batch(X)] * 3, {}),
    "unbatched": ({}, [X[:, 0]] * 3, {"key_padding_mask": PADDING[1], "attn_mask": FUTURE}),
    "causal": ({}, [X] * 3, {"attn_mask": ADDED_FUTURE, "is_causal": True}),
    "mixed masks": ({}, [X] * 3, {"attn_mask": normal(6, 5, 5), "key_padding_mask": PADDING}),
    "cross": ({}, [X, MEMORY, MEMORY], {"key_padding_mask": MEMORY_PADDING}),
    "each head": ({}, [X, MEMORY, -MEMORY], {"average_attn_weights": False}),
    "other widths": ({"kdim": 4, "vdim": 6}, [X, normal(7, 3, 4), normal(7, 3, 6)], {}),
    "added keys": (
        {"add_bias_kv": True, "add_zero_attn": True},
        [X] * 3,
        {"attn_mask": FUTURE, "key_padding_mask": PADDING, "is_causal": True},
    ),
}


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_multihead_attention(name, need_weights):
    settings, arrays, options = ATTENTIONS[name]
    options = {**options, "need_weights": need_weights}
    compare(lambda lib: lib.nn.MultiheadAttention(16, 2, **settings), arrays, options, "cpu")


def encoder_layer(library, **settings):
    return library.nn.TransformerEncoderLayer(16, 2, 24, 0.0, **settings)


def decoder_layer(library, **settings):
    return library.nn.TransformerDecoderLayer(16, 2, 24, 0.0, **settings)


def transformer(library, **settings):
    return library.nn.Transformer(16, 2, 1, 1, 24, 0.0, **settings)


def with_replaced_parts(library):
    layer = decoder_layer(library, activation=library.tanh)
    layer.norm1, layer.dropout2 = library.nn.RMSNorm(16, 0.1), library.nn.Tanh()
    return layer


def with_overridden_blocks(library):
    class Doubled(library.nn.TransformerEncoderLayer):
        def _sa_block(self, x, *masks, **options):
            return super()._sa_block(x, *masks, **options) / 2

        def _ff_block(self, x):
            return super()._ff_block(x).tanh()

    return Doubled(16, 2, 24, 0.0, norm_first=True)


ALL_MASKS = {
    "tgt_mask": ADDED_FUTURE,
    "src_key_padding_mask": MEMORY_PADDING,
    "tgt_key_padding_mask": PADDING,
    "memory_key_padding_mask": MEMORY_PADDING,
}
MODELS = {
    "encoder layer": (encoder_layer, [X], {"src_key_padding_mask": PADDING}),
    "pre-norm": (
        lambda lib: encoder_layer(lib, activation="gelu", norm_first=True, batch_first=True),
        [by_batch(X)],
        {"src_mask": FUTURE, "is_causal": True},
    ),
    "unbatched, no biases": (
        lambda lib: encoder_layer(lib, activation=lib.nn.GELU("tanh"), bias=False),
        [X[:, 0]],
        {},
    ),
    "decoder layer": (
        lambda lib: decoder_layer(lib, norm_first=True, layer_norm_eps=0.1),
        [X, MEMORY],
        {"memory_mask": normal(5, 7)},
    ),
    "encoder": (
        lambda lib: lib.nn.TransformerEncoder(encoder_layer(lib), 2),
        [X],
        {"mask": ADDED_FUTURE},
    ),
    "transformer": (transformer, [MEMORY, X], ALL_MASKS),
    "replaced parts": (with_replaced_parts, [X, MEMORY], {}),
    "overridden blocks": (with_overridden_blocks, [X], {}),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_models(name, compiled):
    compare(*MODELS[name], "cpu", compiled)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_transformer_on_cuda(cuda, compiled):
    compare(*MODELS["transformer"], cuda, compiled)


def test_autocast_keeps_the_residual_stream_in_float32(device):
    compare(lambda lib: encoder_layer(lib, activation="gelu"), [X], {}, device, autocast=True)


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_blocks_draw_the_masks_that_their_parts_would(norm_first):
    layer = nn.TransformerDecoderLayer(16, 2, 24, 0.3, norm_first=norm_first)
    layer.dropout2.p, layer.dropout3.training = 0.6, False
    inputs, results = [minifw.tensor(x) for x in (X, MEMORY)], []
    for _ in range(2):
        minifw.manual_seed(0)
        results.append(layer(*inputs))
        for name in ("norm1", "norm2", "norm3"):
            setattr(layer, name, nn.Sequential(getattr(layer, name)))
    assert_close(*results)
    assert not minifw.allclose(results[0], layer.eval()(*inputs), atol=0.01)


def test_a_patched_forward_is_called():
    layer, seen = encoder_layer(minifw), []
    stock = layer.self_attn.forward
    layer.self_attn.forward = lambda *args, **kwargs: seen.append(args) or stock(*args, **kwargs)
    layer(minifw.tensor(X))
    assert len(seen) == 1


@pytest.mark.parametrize("need_weights", [False, True])
def test_is_causal_needs_no_mask_and_never_overrides_one(need_weights):
    layer, x = nn.MultiheadAttention(16, 2, 0.3), minifw.tensor(X)
    hidden, future = minifw.eye(5).flip(0) > 0, minifw.tensor(FUTURE)

    def attend(mask, is_causal):
        minifw.manual_seed(0)
        return layer(x, x, x, None, need_weights, mask, is_causal=is_causal)[0]

    assert_close(attend(None, True), attend(future, False))
    assert_close(attend(hidden, True), attend(future | hidden, False))


def test_the_fused_encoder_layer_equals_the_module():
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.2, batch_first=True)
    attention = [*layer.self_attn.parameters(), *layer.norm1.parameters()]
    mlp = [x for part in (layer.linear1, layer.linear2, layer.norm2) for x in part.parameters()]
    x, future = minifw.tensor(by_batch(X)), minifw.tensor(FUTURE)
    minifw.manual_seed(0)
    expected = layer(x, future)
    minifw.manual_seed(0)
    assert minifw.equal(
        F.fused_encoder_layer(x, attention, mlp, 2, ~future, dropout_p=0.2), expected
    )


def test_a_seed_sets_the_scale_of_the_weights_as_in_pytorch():
    ours, theirs = (lib.nn.Transformer(64, 2, 1, 1, 128).state_dict() for lib in (minifw, torch))
    for name, weight in theirs.items():
        assert ours[name].std().item() == pytest.approx(weight.std().item(), rel=0.3), name


def test_the_subsequent_mask(device):
    mask = nn.Transformer.generate_square_subsequent_mask(5, device, minifw.float64)
    assert_close(mask, make(torch, ADDED_FUTURE).double())


@pytest.mark.parametrize(
    ("match", "arrays", "options"),
    [
        ("batch_first", [X, by_batch(MEMORY), by_batch(MEMORY)], {}),
        ("features", [X[..., :8]] * 3, {}),
        ("key_padding_mask", [X] * 3, {"key_padding_mask": PADDING.T}),
        ("attn_mask", [X] * 3, {"attn_mask": FUTURE.astype("int64")}),
        ("attn_mask", [X] * 3, {"attn_mask": normal(3, 5, 5)}),
    ],
)
def test_refusals(match, arrays, options):
    named = {name: minifw.tensor(x) for name, x in options.items()}
    with pytest.raises(RuntimeError, match=f"MultiheadAttention: .*{match}"):
        nn.MultiheadAttention(16, 2)(*map(minifw.tensor, arrays), **named)


def test_refused_settings():
    with pytest.raises(ValueError, match="multiple of num_heads=3"):
        nn.MultiheadAttention(16, 3)
    with pytest.raises(RuntimeError, match="TransformerEncoderLayer: activation"):
        encoder_layer(minifw, activation="swish")


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_launches_besides_the_products(cuda, norm_first, batch_first):
    """No copy is among them, in either order of the dimensions."""
    settings = {"batch_first": batch_first, "norm_first": norm_first, "device": cuda}
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.1, **settings)
    x = minifw.tensor(X, device=cuda, requires_grad=True)
    with launches() as forward:
        out = layer(x)
    with launches() as backward:
        minifw.autograd.grad(out, x, x.detach())
    epilogues = 3 if norm_first else 1
    assert forward == {"attention_forward": 1, "epilogue_forward": epilogues, "norm_forward": 2}
    sums = {"map": 2}  # of the gradients through each block's branch and around it
    expected = {"attention_backward": 1, "epilogue_backward": epilogues, "norm_backward": 2}
    assert backward == expected | sums
