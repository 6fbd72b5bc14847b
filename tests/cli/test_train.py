import dataclasses
import errno
import itertools
import json
import math
import shutil
import signal
import time
from pathlib import Path

import pytest

import minifw
from minifw.cli._corpus import Corpus
from minifw.cli._learner import Learner
from minifw.cli._models import new_model
from minifw.cli._recipe import PRESETS
from minifw.cli._run import Run
from minifw.cli._vocabulary import Characters
from minifw.nn import functional as F


def metrics(folder):
    """Each line, less its timing."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["train_loss"], line["val_loss"]) for line in lines]


def values(obj):
    if isinstance(obj, dict):
        return {key: values(value) for key, value in obj.items()}
    return obj.tolist() if isinstance(obj, minifw.Tensor) else obj


def outcome(folder):
    checkpoint = minifw.load(f"{folder}/checkpoint.safetensors")
    del checkpoint["progress"]
    return values(checkpoint), values(minifw.load(f"{folder}/best.safetensors")), metrics(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def refusal(result):
    assert result.status == 1
    (sentence,) = result.err.splitlines()
    return sentence


def during_step(monkeypatch, wanted, action):
    take_step = Learner.take_step

    def patched(self, step):
        losses = take_step(self, step)
        if step == wanted:
            action(self)
        return losses

    monkeypatch.setattr(Learner, "take_step", patched)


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
    recipe, content = dataclasses.replace(PRESETS["tiny"], **sizes), text.read_text("utf-8")
    vocabulary = Characters.of(content)
    minifw.manual_seed(0)
    model = new_model(recipe, vocabulary, minifw.device("cpu"))
    return Learner(recipe, Corpus(vocabulary.encode_corpus(content), vocabulary, "text"), model)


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


@pytest.mark.parametrize(
    ("number", "step", "accumulation"),
    [(signal.SIGINT, 2, 1), (signal.SIGTERM, 4, 1), (signal.SIGINT, 6, 2)],
)
def test_a_resumed_run_equals_an_unbroken_one(
    number, step, accumulation, train, command, text, monkeypatch
):
    flags = "--steps", 10, "--dropout", 0.2, "--seed", 5, "--grad-accum", accumulation
    train(*flags, "--out", "unbroken")
    during_step(monkeypatch, step, lambda learner: signal.raise_signal(number))
    stopped = train(*flags, "--out", "run")
    assert stopped.status == 128 + number and f"Saved at step {step}" in stopped.out
    assert command("sample", "run", "--tokens", 1, "--device", "cpu").status == 0
    assert command("train", text, "--resume", "--out", "run", "--device", "cpu").status == 0
    assert outcome("run") == outcome("unbroken")


@pytest.mark.parametrize("tail", ['{"step": 8, "tra', '{"step": 12}\n', None])
def test_resuming_mends_the_metrics_and_removes_drafts(tail, train):
    train("--steps", 12, "--out", "unbroken")
    train("--steps", 8, "--out", "run")
    path = Path("run/metrics.jsonl")
    path.write_text("" if tail is None else path.read_text() + tail)
    Path("run/.minifw-draft-x").mkdir()
    assert train("--steps", 12, "--out", "run", "--resume").status == 0
    assert outcome("run") == outcome("unbroken")
    assert contents("run").keys() == contents("unbroken").keys()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_process_that_is_stopped_can_be_resumed(number, status, start, miniature, train):
    process = start(*miniature, "--steps", 10**6, "--out", "run")
    while not Path("run/metrics.jsonl").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    assert "another process" in refusal(train("--out", "run", "--resume"))
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == status
    last = minifw.load("run/checkpoint.safetensors")["progress"]["step"] // 4 * 4 + 8
    assert train("--steps", last, "--out", "run", "--resume").status == 0
    assert [step for step, _, _ in metrics("run")] == list(range(4, last + 1, 4))


def test_a_run_that_differs_is_not_resumed(train, text):
    train("--out", "run")
    before = contents("run")
    for flags, cause in [
        (["--width", 32, "--seed", 1], "--width 16, not 32; --seed 0, not 1"),
        (["--preset", "char"], "--preset tiny, not char"),
        (["--steps", 2], "at step 6, past --steps 2"),
    ]:
        assert cause in refusal(train("--out", "run", "--resume", *flags))
    text.write_text(text.read_text("utf-8")[::-1], "utf-8")
    assert "my text.txt, which has changed" in refusal(train("--out", "run", "--resume"))
    assert contents("run") == before
    assert "no run" in refusal(train("--out", "elsewhere", "--resume"))


def test_an_earlier_run_is_never_overwritten(train):
    assert train().status == 0
    before = contents("runs/my text")
    assert "--resume" in refusal(train("--out", "runs/my text"))
    assert "runs/my text-2" in train().out
    assert "step 6 of 8 steps, in runs/my text-2" in train("--resume", "--steps", 8).out
    assert contents("runs/my text") == before


@pytest.mark.parametrize(("step", "interrupted"), [(6, False), (8, False), (6, True)])
def test_nan_never_replaces_a_good_checkpoint(step, interrupted, train, monkeypatch):
    def spoil(learner):
        learner.model.norm.weight.detach().fill_(math.nan)
        if interrupted:
            signal.raise_signal(signal.SIGINT)

    train("--steps", 4, "--out", "good")
    during_step(monkeypatch, step, spoil)
    result = train("--steps", 12, "--out", "run")
    assert result.status == 1 and "no longer finite" in result.err
    assert outcome("run") == outcome("good")


@pytest.mark.parametrize("failing", [0, 3])
def test_a_failed_write_stops_the_run(failing, train, monkeypatch):
    calls, save = itertools.count(), minifw.save

    def save_or_fail(obj, path):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(obj, path)

    monkeypatch.setattr(minifw, "save", save_or_fail)
    result = train("--out", "run")
    assert result.status == 1 and "No space left" in result.err
    assert train("--out", "run", "--resume").status == 0
    assert [step for step, _, _ in metrics("run")] == [4, 6]


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"\xef\xbb\xbf", [], "is empty"),
        (b"short", [], "it has 5 characters, and --context 8 needs at least 11"),
        (b"caf\xe9 " * 50, [], "--encoding"),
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


def test_a_run_of_version_1_still_samples_and_resumes(command, train):
    shutil.copytree(Path(__file__).with_name("run_version_1"), "run")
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
    run.checkpoint.unlink()
    assert "checkpoint.safetensors is missing" in refusal(train("--out", "run", "--resume"))
    run.description.write_text('{"version": 3}')
    assert "run.json has format version 3" in refusal(command("sample", "run"))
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
