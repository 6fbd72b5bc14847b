"""Signals, kills, full disks and NaN lose no run."""

import contextlib
import errno
import math
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest

import minifw
from minifw.cli import _train
from minifw.cli._learner import Learner
from minifw.cli._loop import Loop
from minifw.cli._run import Run
from tests.cli.runs import contents, during_step, metrics, outcome, refusal

KILLS = int(os.environ.get("MINIFW_KILLS", 2))


@pytest.fixture(autouse=True)
def no_closing_sample(monkeypatch):
    monkeypatch.setattr(_train, "print_sample", lambda *args, **kwargs: None)


@pytest.fixture
def hang_up():
    """Call it to set SIGHUP's handler, which depends on how the tests were started."""
    previous = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous)


def saved_step(folder):
    path = Path(folder, "checkpoint.safetensors")
    return minifw.load(path)["progress"]["step"] if path.exists() else 0


@pytest.mark.parametrize(
    ("number", "step", "accumulation"),
    [(signal.SIGINT, 2, 1), (signal.SIGTERM, 4, 1), (signal.SIGHUP, 6, 2)],
)
def test_a_resumed_run_equals_an_unbroken_one(
    number, step, accumulation, train, command, text, monkeypatch, hang_up
):
    hang_up(signal.SIG_DFL)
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


def test_only_ctrl_c_is_obeyed_at_once_when_repeated_and_nohup_holds(train, monkeypatch, hang_up):
    def send(*numbers):
        return lambda learner: [signal.raise_signal(number) for number in numbers]

    hang_up(signal.SIG_IGN)
    during_step(monkeypatch, 1, send(signal.SIGHUP))
    during_step(monkeypatch, 2, send(signal.SIGTERM, signal.SIGTERM))
    assert (train("--out", "run").status, saved_step("run")) == (143, 2)
    during_step(monkeypatch, 3, send(signal.SIGINT, signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert (train("--out", "run", "--resume").status, saved_step("run")) == (130, 2)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert train("--out", "run", "--resume", "--steps", 2).status == 0
    assert [step for step, _, _ in metrics("run")] == [2]


def test_a_signal_between_steps_is_followed_by_a_save(train, monkeypatch):
    finish_writing = Loop._finish_writing

    def interrupted(loop):
        finish_writing(loop)
        if loop.progress.step == 5:
            signal.raise_signal(signal.SIGTERM)

    during_step(monkeypatch, 5, lambda learner: loops[0]._writing.result())
    loops, run_loop = [], Loop.train
    monkeypatch.setattr(Loop, "train", lambda loop, f: loops.append(loop) or run_loop(loop, f))
    monkeypatch.setattr(Loop, "_finish_writing", interrupted)
    assert "Saved at step 6" in train("--steps", 12, "--out", "run").out
    assert saved_step("run") == 6


def test_when_its_output_has_no_reader_it_saves(train, monkeypatch):
    reader, writer = os.pipe()
    during_step(monkeypatch, 3, lambda learner: os.close(reader))
    with (
        contextlib.suppress(BrokenPipeError),  # from closing it
        open(writer, "w") as pipe,
        contextlib.redirect_stdout(pipe),
    ):
        status = train("--steps", 12, "--out", "run").status
    assert (status, saved_step("run")) == (141, 5)


@pytest.mark.parametrize("flags", [[], ["--tokenizer", 260]], ids=["characters", "subwords"])
def test_a_run_resumes_from_every_state_that_its_folder_passes_through(flags, train, monkeypatch):
    if flags:
        pytest.importorskip("tokenizers")
    monkeypatch.setattr(minifw, "compile", lambda function: function)  # two steps are quicker so
    states, replace = [], os.replace

    def replace_and_copy(*paths):
        replace(*paths)
        states.append(shutil.copytree("unbroken", f"state {len(states)}"))

    flags = *flags, "--steps", 2, "--eval-every", 1, "--dropout", 0.1
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_copy)
        patch.setattr(Path, "replace", replace_and_copy)
        train(*flags, "--out", "unbroken")
    assert len(states) >= 5
    for state in states:
        assert train(*flags, "--out", state, "--resume").status == 0
        assert outcome(state) == outcome("unbroken")
        assert contents(state).keys() == contents("unbroken").keys()


def test_the_best_weights_are_never_those_of_steps_that_were_lost(train, monkeypatch):
    losses, save = iter([2.0, 1.0, 3.0]), minifw.save

    def save_but_not_step_8(obj, path):
        if obj.get("progress", {}).get("step") == 8:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(obj, path)

    monkeypatch.setattr(Learner, "validation_loss", lambda self: next(losses))
    with monkeypatch.context() as patch:
        patch.setattr(minifw, "save", save_but_not_step_8)
        assert train("--steps", 8, "--out", "run").status == 1
    at_step_4 = outcome("run")[0]["model"]
    assert "2.0000, at step 4" in train("--out", "run", "--resume").out
    assert outcome("run")[1] == at_step_4


def test_kills_at_random_moments_lose_no_checkpoint(start, miniature, train):
    """For the long check, set MINIFW_KILLS=100."""
    # The learning rate is still rising, so the last step, which the kills decide, changes nothing.
    flags = "--eval-every", 1, "--dropout", 0.2, "--warm-up", 10**6, "--lr", 10
    moments, reached, start_up = random.Random(0), 0, 0.0
    for kill, number in enumerate([signal.SIGKILL] * KILLS + [signal.SIGTERM]):
        resume = ["--resume"] * Path("run/run.json").exists()
        began = time.perf_counter()
        process = start(*miniature, *flags, "--steps", 10**6, "--out", "run", *resume)
        if number == signal.SIGKILL and kill % 5 == 4:
            time.sleep(moments.uniform(0, start_up))
        else:
            assert any(line.startswith("step") for line in process.stdout), process.communicate()
            start_up = time.perf_counter() - began
            if number == signal.SIGTERM:
                assert "another process" in refusal(train("--out", "run", "--resume"))
            time.sleep(moments.uniform(0, 0.1))
        process.send_signal(number)
        process.communicate(timeout=60)
        assert process.returncode == (143 if number == signal.SIGTERM else -9)
        steps = [step for step, _, _ in metrics("run")] if Run(Path("run")).metrics.exists() else []
        assert steps == list(range(1, len(steps) + 1))
        assert saved_step("run") >= max(reached, len(steps))
        reached = saved_step("run")
    assert reached
    assert train(*flags, "--steps", reached + 1, "--out", "run", "--resume").status == 0
    assert train(*flags, "--steps", reached + 1, "--out", "unbroken").status == 0
    assert outcome("run") == outcome("unbroken")
    assert contents("run").keys() == contents("unbroken").keys()


@contextlib.contextmanager
def room_for(nbytes):
    """The system then writes part of a larger file, and fails as on a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def test_a_full_disk_leaves_the_last_checkpoint(train):
    train("--steps", 8, "--out", "unbroken")
    train("--steps", 4, "--out", "run")
    before = outcome("run"), contents("run").keys()
    with room_for(Path("run/checkpoint.safetensors").stat().st_size - 100):
        result = train("--steps", 8, "--out", "run", "--resume")
    assert result.status == 1
    assert f"cannot save step 8 in run: {os.strerror(errno.EFBIG)};" in result.err
    assert (outcome("run"), contents("run").keys()) == before
    assert train("--out", "run", "--resume", "--steps", 8).status == 0
    assert outcome("run") == outcome("unbroken")


def test_a_full_disk_tears_no_line():
    run = Run(Path())
    run.write_metrics([{"step": 1}])
    with pytest.raises(OSError), room_for(15):
        run.write_metrics([{"step": 1}, {"step": 2}])
    assert run.metrics.read_text() == '{"step": 1}\n'


def test_a_run_that_differs_is_not_resumed(train, text):
    train("--out", "run")
    before = contents("run")
    for flags, cause in [
        (["--width", 32, "--seed", 1], "--width 16, not 32; --seed 0, not 1"),
        (["--preset", "char"], "--preset tiny, not char"),
        (["--deterministic"], "--deterministic False, not True"),
        (["--steps", 2], "at step 6, past --steps 2"),
    ]:
        assert cause in refusal(train("--out", "run", "--resume", *flags))
    learned = text.read_text("utf-8")
    for changed, cause in [
        (learned[::-1], "my text.txt, which has changed since; this one has other characters"),
        (learned + "a", f"has {len(learned) + 1} characters, not {len(learned)}"),
        (learned + "Ω", "adds characters such as 'Ω'"),
        (learned.replace("é", "e"), "lacks characters such as 'é'"),
    ]:
        text.write_text(changed, "utf-8")
        assert cause in refusal(train("--out", "run", "--resume"))
    assert contents("run") == before
    assert "no run" in refusal(train("--out", "elsewhere", "--resume"))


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


def test_a_deterministic_run_stays_so_when_resumed(train):
    train("--steps", 1, "--out", "run", "--deterministic")
    minifw.use_deterministic_algorithms(False)
    assert train("--steps", 2, "--out", "run", "--resume").status == 0
    assert minifw.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
def test_on_a_gpu_a_deterministic_run_resumes_bit_for_bit(command, start, text, monkeypatch):
    flags = "--layers 2 --heads 2 --width 128 --context 64 --steps 60 --eval-every 30"
    arguments = "train", text, *flags.split(), "--device", "cuda", "--deterministic"
    assert command(*arguments, "--out", "unbroken").status == 0
    during_step(monkeypatch, 37, lambda learner: signal.raise_signal(signal.SIGTERM))
    assert command(*arguments, "--out", "run").status == 143
    resumed = start("train", text, "--resume", "--out", "run")
    assert resumed.communicate() and resumed.returncode == 0
    assert outcome("run") == outcome("unbroken")
