"""Runs on tokens: --from, --tokenizer and token files."""

import shutil
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import minifw
from minifw.cli import _train, _vocabulary
from minifw.cli._corpus import Corpus
from minifw.cli._errors import UserError
from minifw.cli._learner import Learner
from minifw.cli._text import Text, read_text
from minifw.cli._token_file import LLMC_MAGIC, map_tokens
from minifw.cli._vocabulary import Numbers, Subwords
from minifw.models import GPT2, Llama
from tests.cli.runs import metrics as losses

tokenizers = pytest.importorskip("tokenizers")

SHORT = "--device cpu --batch-size 4 --eval-every 4 --steps 6"
GREEDY = "--temperature", 0, "--device", "cpu"
IDS = np.arange(400) % 7 * 50


def refusal(result):
    assert result.status == 1 and not Path("runs").exists()
    (sentence,) = result.err.splitlines()
    return sentence


@pytest.fixture
def base(text, request):
    """The folder of a tiny pretrained model."""
    vocabulary = Subwords.learned([text.read_text("utf-8")], 262)
    if getattr(request, "param", GPT2) is GPT2:
        model = GPT2(vocab_size=264, n_positions=8, n_layer=1, n_head=2, n_embd=16, eos_token_id=0)
    else:
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8}
        model = Llama(
            vocab_size=264, num_hidden_layers=1, hidden_size=16, intermediate_size=8, **heads
        )
    model.save_pretrained("base")
    for name, content in vocabulary.files().items():
        Path("base", name).write_bytes(content)
    return model.eval()


@pytest.fixture
def tune(command, text, base, monkeypatch):
    monkeypatch.setattr(_train, "TUNED_SAMPLE_TOKENS", 2)
    return lambda *flags: command("train", text, "--from", "base", *SHORT.split(), *flags)


def assert_transformers_agrees(folder, command):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(tokenizer("the", return_tensors="pt").input_ids, max_new_tokens=4)
    sampled = command("sample", folder, "--prompt", "the", "--tokens", 4, *GREEDY)
    assert sampled.out == tokenizer.decode(ids[0], skip_special_tokens=True) + "\n"


@pytest.mark.parametrize("base", [GPT2, Llama], indirect=True)
def test_a_tuned_run_starts_from_the_weights_and_needs_them_no_more(
    base, tune, command, text, monkeypatch
):
    assert "step 0: validation loss 5." in tune("--out", "unbroken").out
    tuned = type(base).from_pretrained("unbroken")
    for before, after in zip(base.parameters(), tuned.parameters(), strict=True):
        assert 0 < (before - after).abs().max().item() < 1e-3

    take_step = Learner.take_step

    def interrupted(self, step):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        return take_step(self, step)

    monkeypatch.setattr(Learner, "take_step", interrupted)
    assert tune("--out", "run").status == 130
    shutil.rmtree("base")
    assert command("sample", "run", "--tokens", 1, *GREEDY).status == 0
    assert "--from base, not other" in tune("--out", "run", "--resume", "--from", "other").err
    assert command("train", text, "--resume", "--out", "run", "--device", "cpu").status == 0
    assert losses("run") == losses("unbroken")
    assert_transformers_agrees("run", command)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--width 32", "--from fixes the model's sizes"),
        ("--context 9", "at most 8"),
        ("--preset tiny", "does not go with --from"),
        ("--tokenizer 300", "only from text, for a new model"),
        ("--tokenizer base/config.json", "is not a tokenizer.json"),
        ("--tokenizer absent.json", "No such file"),
        ("--from ./no/such/folder", "there is no folder"),
        ("--out base", "model.safetensors is in the way"),
    ],
)
def test_bad_flags_get_one_sentence(flags, cause, tune):
    assert cause in refusal(tune(*flags.split()))


def test_what_a_model_or_the_install_lacks_is_named(tune, monkeypatch):
    Path("base/tokenizer.json").unlink()
    assert "base has no tokenizer.json" in refusal(tune())
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "install the hub extra" in refusal(tune())
    Path("base/config.json").write_text('{"model_type": "bert"}')
    assert "model_type 'bert'" in refusal(tune())


def test_learned_subwords_spell_characters_of_several_tokens(train, command):
    flags = "--steps", 60, "--eval-every", 60, "--warm-up", 10, "--lr", 0.02, "--batch-size", 16
    assert "tokens of 260 kinds" in train("--tokenizer", 260, *flags, "--out", "run").out
    result = command("sample", "run", "--prompt", "the caf", "--tokens", 30, *GREEDY)
    assert result.out.startswith("the café 猫 sat on")
    assert len(Subwords.read("run").encode_prompt("猫")) > 1
    assert_transformers_agrees("run", command)


def test_a_tokenizer_gives_the_whole_texts_ids_whatever_it_truncates(text, base, monkeypatch):
    tokenizer, content = (
        tokenizers.Tokenizer.from_file("base/tokenizer.json"),
        text.read_text("utf-8"),
    )
    expected = tokenizer.encode(content).ids
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=64)
    Path("own.json").write_text(tokenizer.to_str(pretty=True), "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(_vocabulary, "PIECE", 37)
    assert Subwords.read("own.json").encode_corpus(Text([content])).tolist() == expected


@pytest.mark.parametrize("kind", ["drops", "replaces", "unigram"])
def test_a_character_that_the_tokenizer_lacks_is_named(kind):
    known = ["<unk>", "a", "b"]
    if kind == "unigram":
        model = tokenizers.models.Unigram([(each, -1.0) for each in known], 0)
    else:
        unknown = {"unk_token": "<unk>"} if kind == "replaces" else {}
        model = tokenizers.models.BPE({x: i for i, x in enumerate(known)}, [], **unknown)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    assert Subwords(tokenizer).encode_prompt("A\nb") == [1, 2]
    with pytest.raises(UserError, match=r"has 'Ω' \(U\+03A9\), 'k' .*, which"):
        Subwords(tokenizer).encode_prompt("a Ωbk")


def test_a_token_file_equals_its_text(tune, text, command):
    ids = Subwords.read("base").encode_corpus(read_text(text, "utf-8"))
    ids.astype("<u2").tofile("ids.bin")
    tune("--out", "text")
    assert command("train", "ids.bin", "--from", "base", *SHORT.split()).status == 0
    assert losses("runs/ids") == losses("text")


def test_without_a_tokenizer_the_ids_are_the_text(train, command, miniature):
    np.save("ids.npy", IDS)
    miniature[1] = "ids.npy"
    assert train("--steps", 30, "--eval-every", 30, "--warm-up", 5, "--lr", 0.03).status == 0
    sampled = command("sample", "runs/ids", "--prompt", "0 50", "--tokens", 3, *GREEDY)
    assert sampled.out == "0 50 100 150 200\n"
    assert "ids from 0 to 300" in command("sample", "runs/ids", "--prompt", "301", *GREEDY).err
    assert train("--resume", "--steps", 31).status == 0
    np.save("ids.npy", IDS[::-1])
    assert "which has changed" in train("--resume", "--steps", 32).err


def test_each_layout_gives_the_ids():
    Path("plain.BIN").write_bytes(IDS.astype("<u2").tobytes())
    Path("llmc.bin").write_bytes(LLMC_MAGIC.ljust(1024, b"\0") + IDS.astype("<u2").tobytes())
    np.save("big.npy", IDS.astype(">i4"))
    for name in "plain.BIN", "llmc.bin", "big.npy":
        assert map_tokens(Path(name)).tolist() == IDS.tolist()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.bin", b"", "is empty"),
        ("a.bin", b"\1\0\2", "cut off"),
        ("a.bin", b"plain words\n" * 9, "looks like text"),
        ("a.bin", IDS.astype("<u4").tobytes(), "32 or 64 bits"),
        ("a.bin", IDS.astype("<i8").tobytes(), "32 or 64 bits"),
        ("a.bin", b"\x93NUMPY\1\0", "rename it"),
        ("a.npy", b"", "not a whole .npy"),
        ("a.npy", np.array([{}]), "not a whole .npy"),
        ("a.npy", IDS / 2, "holds float64"),
        ("a.npy", IDS.reshape(2, -1), "one dimension"),
        ("a.npy", IDS - 1, "holds the id -1"),
        ("a.npy", IDS << 20, "token ids run from"),
        ("a.npy", IDS[:5], "it has 5 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_gets_one_sentence(name, content, cause, train, miniature):
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    miniature[1] = name
    assert cause in refusal(train())


def test_a_huge_file_is_not_read_but_what_is_used_is_checked():
    with open("huge.bin", "wb") as file:
        file.truncate(2**32)  # all holes
    tracemalloc.start()
    corpus = Corpus(map_tokens(Path("huge.bin")), Numbers(5), "huge.bin")
    corpus.validation_batches(4, 8, 1000)
    corpus.training_batch(np.random.default_rng(0), 4, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    start = np.random.default_rng(0).integers(len(corpus.training) - 8)
    np.memmap("huge.bin", "<u2", "r+")[start] = 5
    with pytest.raises(UserError, match="holds the id 5"):
        corpus.training_batch(np.random.default_rng(0), 4, 8)


def test_a_run_of_version_2_still_samples_and_resumes(train, command, text):
    shutil.copytree(Path(__file__).with_name("run_version_2"), "run")
    before = losses("run")
    sampled = command("sample", "run", "--prompt", "the café", "--tokens", 3, *GREEDY)
    assert sampled.out == "the café 猫 sat on\n"
    resume = "train", text, "--out", "run", "--resume", "--device", "cpu"
    assert command(*resume, "--steps", before[-1][0] + 1).status == 0
    assert losses("run")[:-1] == before
    assert losses("run")[-1][2] == pytest.approx(before[-1][2], abs=0.05)
    assert GPT2.from_pretrained("run")(minifw.tensor([[1]])).shape == (1, 1, 9)


@pytest.mark.gpu
@pytest.mark.parametrize("base", [GPT2, Llama], indirect=True)
def test_on_a_gpu_it_tunes_and_samples_anywhere(base, command, text):
    result = command("train", text, "--from", "base", "--lr", 0.01, "--out", "run")
    assert result.status == 0 and "Preset tune," in result.out and "the GPU" in result.out
    for device in "cuda", "cpu":
        flags = "--prompt", "the caf", "--tokens", 12, "--temperature", 0, "--device", device
        assert command("sample", "run", *flags).out.startswith("the café 猫 sat")
