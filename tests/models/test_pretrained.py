"""GPT2 and Llama against `transformers`, on tiny random models in a folder and on real ones."""

import json
import sys
from unittest import mock

import numpy as np
import pytest

import minifw
from minifw.models import GPT2, Llama
from minifw.nn import functional as F

TOKENS = {"vocab_size": 23, "bos_token_id": 1, "eos_token_id": None}
SIZES = {
    GPT2: {**TOKENS, "n_positions": 32, "n_layer": 2, "n_head": 2, "n_embd": 16},
    Llama: {
        **TOKENS,
        "max_position_embeddings": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "hidden_size": 32,
        "intermediate_size": 24,
    },
}
LLAMA3 = {  # of the four speeds, it keeps one, blends one and slows two
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 24,
}
IDS = np.random.default_rng(0).integers(23, size=(2, 12))


def tiny(kind, **config):
    return kind(**SIZES[kind] | config)


def their_tiny(kind, **config):
    """Its weights are large enough that every one matters."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind._MODEL_TYPE, **SIZES[kind] | config)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3 if weight.ndim == 2 else 0.7)
    return model


def their_logits(model, ids=IDS):
    import torch

    return model(torch.tensor(ids)).logits.detach().numpy()


def logits(model, device="cpu"):
    return model(minifw.tensor(IDS, device=device)).numpy(force=True)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    weights = minifw.load(folder / "model.safetensors")
    minifw.save(change(weights), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (GPT2, {}),
        (GPT2, {"n_inner": 16, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False}),
        (GPT2, {"reorder_and_upcast_attn": True, "activation_function": "gelu"}),
        (GPT2, {"activation_function": "gelu_fast"}),
        (GPT2, {"activation_function": "gelu_pytorch_tanh"}),
        (GPT2, {"activation_function": "relu"}),
        (GPT2, {"activation_function": "silu"}),
        (Llama, {}),
        (Llama, {"num_key_value_heads": 2, "tie_word_embeddings": True, "rms_norm_eps": 0.1}),
        (Llama, {"num_key_value_heads": 1, "head_dim": 6, "attention_bias": True}),
        (Llama, {"mlp_bias": True, "rope_theta": 50.0}),
        (Llama, {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        (Llama, {"rope_scaling": LLAMA3, "rope_theta": 100.0}),
    ],
)
def test_a_folder_goes_both_ways_with_equal_logits(kind, config, tmp_path):
    theirs = their_tiny(kind, **json.loads(json.dumps(config)))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = kind.from_pretrained(tmp_path / "theirs")
    np.testing.assert_allclose(logits(ours), their_logits(theirs), atol=2e-5)
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))

    ours.save_pretrained(tmp_path / "ours")
    back, report = type(theirs).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(their_logits(back), their_logits(theirs), atol=1e-6)
    np.testing.assert_array_equal(logits(kind.from_pretrained(tmp_path / "ours")), logits(ours))


@pytest.mark.parametrize(
    ("kind", "config", "passes"),
    [
        (GPT2, {}, {"packed_self_attention": 2, "add_norm": 4, "bias_act_dropout": 2}),
        (
            Llama,
            {"num_key_value_heads": 2, "pad_token_id": 3},
            {"rotary": 4, "add_norm": 4, "multihead_matmul": 2},
        ),
    ],
)
def test_a_compiled_step_is_fused_and_has_their_gradients(kind, config, passes, device, tmp_path):
    theirs, ids = their_tiny(kind, **config), np.tile(IDS, (2, 1))
    theirs.save_pretrained(tmp_path)
    torch = sys.modules["torch"]
    theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    ours = kind.from_pretrained(tmp_path, device=device)

    @minifw.compile(fullgraph=True)
    def step(inputs, targets):
        F.cross_entropy(ours(inputs).view(-1, 23), targets.view(-1)).backward()

    step(*(minifw.tensor(part.copy(), device=device) for part in (ids[:, :-1], ids[:, 1:])))
    assert {name: step.fusion_stats[name] for name in passes} == passes
    gradients = ours._as_in_files({name: p.grad for name, p in ours.named_parameters()})
    for name, weight in theirs.named_parameters():
        np.testing.assert_allclose(gradients[name].cpu(), weight.grad, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("kind", [GPT2, Llama])
def test_greedy_text_is_theirs_and_stops_at_the_end_token(kind, tmp_path):
    theirs = their_tiny(kind, tie_word_embeddings=False)  # or it would repeat one token
    prompts = sys.modules["torch"].tensor(IDS[:, :5])
    seen = {"attention_mask": prompts * 0 + 1, "max_new_tokens": 9}
    whole = theirs.generate(prompts, **seen).tolist()
    end = next(token for token in whole[0][5:-1] if token != whole[1][5])
    theirs.generation_config.eos_token_id = [end]
    theirs.save_pretrained(tmp_path)
    ours, ids = kind.from_pretrained(tmp_path), minifw.tensor(IDS[:, :5].copy())
    assert ours.generate(ids, 9, eos_token_id=[]).tolist() == whole
    assert ours.generate(ids, 9).tolist() == theirs.generate(prompts, **seen).tolist() != whole


def test_shards_in_bfloat16(tmp_path):
    theirs = their_tiny(Llama).bfloat16()
    theirs.save_pretrained(tmp_path, max_shard_size="8KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    ours = Llama.from_pretrained(str(tmp_path))
    halved = Llama.from_pretrained(tmp_path, dtype=minifw.bfloat16)
    assert {p.dtype for p in halved.parameters()} == {minifw.bfloat16}
    np.testing.assert_array_equal(logits(halved.float()), logits(ours))
    exact = type(theirs).from_pretrained(tmp_path, dtype="float32")
    np.testing.assert_allclose(logits(ours), their_logits(exact), atol=2e-5)
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {shards[1].name}"):
        Llama.from_pretrained(tmp_path)


def test_a_pytorch_model_bin(tmp_path):
    theirs = their_tiny(GPT2)
    theirs.config.save_pretrained(tmp_path)
    sys.modules["torch"].save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    ours = GPT2.from_pretrained(tmp_path)
    np.testing.assert_allclose(logits(ours), their_logits(theirs), atol=2e-5)


def test_the_older_spellings_of_a_file(tmp_path):
    model = tiny(GPT2).eval()
    model.save_pretrained(tmp_path)
    extras = {"h.0.attn.bias": minifw.ones(1, 1, 32, 32), "lm_head.weight": model.tokens.weight}
    edit_weights(
        tmp_path, lambda old: {k.removeprefix("transformer."): v for k, v in old.items()} | extras
    )
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(logits(GPT2.from_pretrained(tmp_path)), logits(model))

    model = tiny(Llama, rope_scaling={"rope_type": "linear", "factor": 2}, initializer_range=0.3)
    model.save_pretrained(tmp_path)
    edit_json(config, rope_scaling={"type": "linear", "factor": 2})
    np.testing.assert_array_equal(logits(Llama.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (GPT2, "embd_pdrop"),
        (GPT2, "attn_pdrop"),
        (GPT2, "resid_pdrop"),
        (Llama, "attention_dropout"),
    ],
)
def test_each_dropout_acts_in_training_only(kind, key, tmp_path):
    tiny(kind, **dict.fromkeys(kind._DROPOUT_KEYS, 0)).save_pretrained(tmp_path)
    plain, dropping = kind.from_pretrained(tmp_path), kind.from_pretrained(tmp_path, **{key: 0.5})
    np.testing.assert_array_equal(logits(dropping), logits(plain.train()))
    assert not np.allclose(logits(dropping.train()), logits(plain))


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        (GPT2, {"model_type": "llama"}, "model_type 'llama', but GPT2 needs 'gpt2'"),
        (GPT2, {"scale_attn_weights": False}, "scale_attn_weights must be True"),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2, {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2, {"activation_function": "mish"}, "not 'mish'"),
        (GPT2, {"n_layer": "2"}, "n_layer must be an integer of 1 or more, not '2'"),
        (GPT2, {"n_layer": 3}, "lacks the weights transformer.h.2.ln_1.weight and 11 more"),
        (GPT2, {"n_layer": 1}, "no place for: transformer.h.1"),
        (GPT2, {"vocab_size": 24}, r"calls for floats of shape \(24, 16\)"),
        (GPT2, {"tie_word_embeddings": False}, "lacks the weights lm_head.weight"),
        (Llama, {"tie_word_embeddings": True}, "holds different weights"),
        (Llama, {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "not 'yarn'"),
        (Llama, {"rope_parameters": {"rope_type": "dynamic"}}, "not 'dynamic'"),
        (Llama, {"rope_scaling": {"rope_type": "llama3"}}, "factor must be a number above 0"),
        (Llama, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (Llama, {"rope_interleaved": True}, "rope_interleaved"),
        (Llama, {"hidden_act": "gelu"}, "hidden_act"),
        (Llama, {"sliding_window": 4}, "sliding_window"),
        (Llama, {"quantization_config": {"bits": 4}}, "quantization_config"),
        (Llama, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        (Llama, {"num_key_value_heads": 3}, r"multiple of num_key_value_heads \(3\)"),
    ],
)
def test_what_cannot_be_honoured_is_refused(kind, changes, cause, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=cause):
        kind.from_pretrained(tmp_path)


def test_missing_and_damaged_files_are_named(tmp_path):
    tiny(GPT2).save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="GPT2 has no setting 'dropout'"):
        GPT2.from_pretrained(tmp_path, dropout=0)
    with pytest.raises(NotADirectoryError, match="give the folder"):
        GPT2.from_pretrained(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="has no weights"):
        GPT2.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        GPT2.from_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        GPT2.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        GPT2.from_pretrained(tmp_path / "absent")


def test_the_hubs_failures_are_explained(monkeypatch, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConnectionError, match="check the name and the network"):
        GPT2.from_pretrained("some/model")
    with pytest.raises(FileNotFoundError, match="there is no folder a/b/c"):
        GPT2.from_pretrained("a/b/c")
    for error, cause in [
        (hub.errors.RepositoryNotFoundError, "neither a folder nor a repository"),
        (hub.errors.GatedRepoError, "accept its terms"),
        (hub.errors.RevisionNotFoundError, "has no revision 'v2'"),
    ]:
        failing = mock.Mock(side_effect=error("refused", response=mock.MagicMock(headers={})))
        monkeypatch.setattr(hub, "snapshot_download", failing)
        with pytest.raises(OSError, match=cause):
            GPT2.from_pretrained("some/model", revision="v2")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="install the hub extra"):
        GPT2.from_pretrained("some/model")


@pytest.mark.download
@pytest.mark.parametrize(
    ("kind", "name"),
    [(GPT2, "openai-community/gpt2"), (Llama, "HuggingFaceTB/SmolLM2-135M-Instruct")],
)
def test_real_models_give_their_logits_and_greedy_text(kind, name):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours = kind.from_pretrained(name)
    prompt = tokenizer("The history of the bicycle begins", return_tensors="pt")
    text = ours.generate(minifw.tensor(prompt.input_ids.tolist()), 40).tolist()
    assert text == theirs.generate(**prompt, max_new_tokens=40, do_sample=False).tolist()

    def difference(ids):
        with minifw.no_grad(), torch.no_grad():
            return np.abs(ours(minifw.tensor(ids)).numpy() - their_logits(theirs, ids)).max()

    # On this code, GPT-2's logits pass 300, and in float32 `transformers` is itself 5e-3 from
    # its float64 result. So only float64 can tell a fault from rounding there.
    code, in_float32 = [tokenizer(json.__doc__).input_ids[:256]], difference(text)
    ours.double(), theirs.double()
    in_float64 = difference(code)
    print(f"{name}: prose in float32 {in_float32:.1e}, code in float64 {in_float64:.1e}")
    assert in_float32 < 1e-3 and in_float64 < 1e-3
