import dataclasses
import json
import math
import shutil
from pathlib import Path

import pytest

import minifw
from minifw.cli._corpus import Corpus
from minifw.cli._learner import Learner
from minifw.cli._models import new_model
from minifw.cli._recipe import PRESETS
from minifw.cli._run import Run
from minifw.cli._team import Team
from minifw.cli._text import read_text
from minifw.cli._vocabulary import Characters
from minifw.nn import functional as F
from tests.cli.runs import contents, metrics, outcome, refusal


def test_it_learns_and_sample_continues_the_text(train, command):
    result = train(
        "--steps", 70, "--eval-every", 30, "--lr", 0.03, "--batch-size", 16, "--out", "run"
    )
    assert result.status == 0
    assert "Preset tiny" in result.out and "the CPU" in result.out and "tokens/s" in result.err
    assert [step for step, _, _ in metrics("run")] == [30, 60, 70]
    assert metrics("run")[-1][2] < 0.5
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["ms_per_step"] > 0
    flags = "--prompt", "the caf", "--tokens", 6, "--temperature", 0, "--device", "cpu"
    assert command("sample", "run", *flags).out == "the café 猫 sa\n"


@pytest.mark.parametrize(("accumulation", "traces"), [(1, [1, 1]), (3, [2, 1, 1])])
def test_validating_and_saving_cause_no_new_traces(accumulation, traces, train, monkeypatch):
    """Accumulating takes two: the first batch creates the gradients that the others add to."""
    compile, compiled = minifw.compile, []
    monkeypatch.setattr(minifw, "compile", lambda f: compiled.append(compile(f)) or compiled[-1])
    assert train("--steps", 14, "--dropout", 0.1, "--grad-accum", accumulation).status == 0
    summaries = [function.explain().splitlines()[0].split(": ")[1] for function in compiled]
    assert summaries == [f"{count} traces, 0 eager calls" for count in traces]


def test_the_schedule():
    rates = [PRESETS["char"].learning_rate(step) for step in (1, 100, 2550, 5000)]
    assert rates == pytest.approx([1e-5, 1e-3, 5.5e-4, 1e-4])


def miniature_learner(text, **changes):
    sizes = {"layers": 1, "width": 16, "context": 8, "batch_size": 4, **changes}
    recipe, content = dataclasses.replace(PRESETS["tiny"], **sizes), read_text(text, "utf-8")
    vocabulary = Characters.of(content)
    minifw.manual_seed(0)
    model = new_model(recipe, vocabulary, minifw.device("cpu"))
    return Learner(
        recipe, Corpus(vocabulary.encode_corpus(content), vocabulary, "text"), model, Team()
    )


def test_validation_loss_is_the_mean_over_the_held_out_characters(text):
    learner = miniature_learner(text, dropout=0.5)
    ids, total = minifw.tensor(learner.corpus.held_out.tolist()), 0
    assert (len(ids) - 1) % 8  # so there is padding
    loss = learner.validation_loss()
    assert learner.model.training
    for start in range(0, len(ids) - 1, 8):
        window = ids[start : start + 9]
        logits = learner.model.eval()(window[None, :-1])[0]
        total += F.cross_entropy(logits, window[1:], reduction="sum").item()
    assert loss == pytest.approx(total / (len(ids) - 1), rel=1e-5)


def test_accumulation_equals_one_larger_batch(text):
    whole = miniature_learner(text, batch_size=12)
    parts = miniature_learner(text, batch_size=4, grad_accum=3)
    for step in range(1, 5):
        (loss,), losses = whole.take_step(step), parts.take_step(step)
        assert sum(losses).item() / 3 == pytest.approx(loss.item(), rel=1e-5)
    for a, b in zip(whole.model.parameters(), parts.model.parameters(), strict=True):
        assert minifw.allclose(a.grad, b.grad, atol=1e-5)


def test_the_best_weights_are_kept(train, monkeypatch):
    train("--steps", 8, "--out", "shorter")
    losses = iter([3.0, 1.0, 2.0])
    monkeypatch.setattr(Learner, "validation_loss", lambda self: next(losses))
    assert "1.0000, at step 8" in train("--steps", 12, "--out", "run").out
    assert outcome("run")[1] == outcome("shorter")[0]["model"] != outcome("run")[0]["model"]


def test_an_earlier_run_is_never_overwritten(train):
    assert train().status == 0
    before = contents("runs/my text")
    assert "--resume" in refusal(train("--out", "runs/my text"))
    assert "runs/my text-2" in train().out
    assert "step 6 of 8 steps, in runs/my text-2" in train("--resume", "--steps", 8).out
    assert contents("runs/my text") == before


def test_resuming_passes_over_the_run_of_a_file_with_a_numbered_name(train, command, miniature):
    Path("my text-2.txt").write_text("another text, long enough to learn from\n" * 30)
    assert train().status == 0
    assert "runs/my text-2" in command("train", "my text-2.txt", *miniature[2:], "--steps", 2).out
    assert "step 6 of 8 steps, in runs/my text" in train("--resume", "--steps", 8).out


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"\xef\xbb\xbf", [], "is empty"),
        (b"short", [], "it has 5 characters, and --context 8 needs at least 11"),
        (b"a\r\nb\ncaf\xe9 " * 50, [], "(line 3 has the byte 0xe9); name its encoding"),
        ("text ".encode("utf-16") * 50, [], "--encoding utf-16"),
        ("text ".encode("utf-16")[:-1], ["--encoding", "utf-16"], "is not utf-16 text"),
        ("text ".encode("utf-16-le") * 50, [], "NUL"),
        (b"text " * 50, ["--encoding", "klingon"], "klingon is not a text encoding"),
        (b"text " * 50, ["--heads", 3], "--width 16 must be a multiple of --heads 3"),
        (b"text " * 50, ["--device", "tpu"], "cpu, cuda or cuda:N"),
        (b"text " * 50, ["--out", "my text.txt"], "is a file"),
    ],
)
def test_bad_input_gets_one_sentence_and_makes_no_folder(content, flags, cause, train, text):
    text.unlink()
    if content is not None:
        text.write_bytes(content)
    assert cause in refusal(train(*flags))
    assert not Path("runs").exists()


@pytest.mark.parametrize("flags", ["--steps 0", "--lr nan", "--dropout 1", "--width x"])
def test_bad_numbers_are_refused(flags, train):
    result = train(*flags.split())
    assert result.status == 2 and f"argument {flags.split()[0]}" in result.err


def test_without_a_gpu_or_a_file_it_uses_the_cpu_and_pythons_help(start):
    sizes = "--steps 1 --layers 1 --heads 1 --width 8 --batch-size 256 --context 16"
    default = start("train", *sizes.split(), CUDA_VISIBLE_DEVICES="")
    forced = start("train", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    out, err = default.communicate()
    assert default.returncode == 0, err
    assert "Python's help" in out and "Preset tiny" in out and "the CPU" in out
    (sentence,) = forced.communicate()[1].splitlines()
    assert forced.returncode == 1 and "cannot use --device cuda" in sentence


@pytest.mark.parametrize("version", [1, 3])
def test_a_stored_run_still_samples_and_resumes(version, command, train):
    shutil.copytree(Path(__file__).with_name(f"run_version_{version}"), "run")
    before = metrics("run")
    flags = "--prompt", "the caf", "--tokens", 4, "--temperature", 0, "--device", "cpu"
    assert command("sample", "run", *flags).out == "the café 猫 \n"
    resume = "train", "my text.txt", "--out", "run", "--resume", "--device", "cpu"
    assert command(*resume, "--steps", before[-1][0] + 1).status == 0
    assert metrics("run")[:-1] == before
    assert metrics("run")[-1][2] == pytest.approx(before[-1][2], abs=0.05)


def test_damaged_and_newer_runs_are_named(train, command):
    train("--out", "run")
    run = Run(Path("run"))
    run.best.write_bytes(run.best.read_bytes()[:-1])
    assert "run/best.safetensors: it is cut off" in refusal(command("sample", "run"))
    minifw.save({"weight": minifw.ones(1)}, run.checkpoint)
    assert "checkpoint.safetensors does not fit" in refusal(train("--out", "run", "--resume"))
    run.checkpoint.unlink()
    assert "checkpoint.safetensors is missing" in refusal(train("--out", "run", "--resume"))
    sound = json.loads(run.description.read_text())
    for name, value in ("steps", "6"), ("heads", 0), ("lr", math.nan), ("dropout", -1):
        run.description.write_text(json.dumps(sound | {"recipe": sound["recipe"] | {name: value}}))
        assert f"{name} is {value!r}" in refusal(command("sample", "run"))
    run.description.write_text('{"version": 4}')
    assert "run.json has format version 4" in refusal(command("sample", "run"))
    run.description.write_text("{")
    assert "run.json is damaged" in refusal(command("sample", "run"))


@pytest.mark.gpu
@pytest.mark.parametrize("accumulation", [1, 2])
def test_on_a_gpu_it_learns_resumes_and_samples_anywhere(accumulation, command, text):
    sizes = "--layers 2 --heads 2 --width 128 --context 64 --batch-size 8 --eval-every 100"
    first = command("train", text, *sizes.split(), "--grad-accum", accumulation, "--steps", 150)
    assert first.status == 0 and "Preset char" in first.out and "the GPU" in first.out
    assert command("train", text, "--resume", "--steps", 300).status == 0
    assert [step for step, _, _ in metrics("runs/my text")] == [100, 150, 200, 300]
    for device in "cuda", "cpu":
        flags = "--prompt", "the caf", "--tokens", 10, "--temperature", 0, "--device", device
        assert command("sample", "runs/my text", *flags).out == "the café 猫 sat on\n"
