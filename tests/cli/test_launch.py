"""`minifw launch`, and `minifw train` on several processes."""

import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

import minifw
from minifw.cli._learner import Learner
from tests.cli.runs import contents, metrics, refusal
from tests.distributed.jobs import PATIENCE, launch, mpiexec

TORCHRUN_SCRIPT = """
import os, sys
place = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo", "env://", rank=int(place[0]), world_size=int(place[2]))
model = DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.tensor([2.0 * dist.get_rank()])).backward()
print(*place, sys.argv[1:], model.module.weight.grad.item())
"""


def test_a_script_for_torchrun():
    Path("my script.py").write_text(TORCHRUN_SCRIPT)
    status, output = launch(2, "--nnodes=1", "--master_port", 29500, "my script.py", "-n", "a b")
    assert status == 0
    assert sorted(output.splitlines()) == [f"{x} {x} 2 ['-n', 'a b'] 1.0" for x in range(2)]


def test_it_needs_something_to_run(command):
    result = command("launch", "-n", 2)
    assert result.status == 2 and "name a script" in result.err


def begun(start, ranks, *arguments):
    """A job that has saved a checkpoint, and the processes of its ranks."""
    job = start("launch", "-n", ranks, *arguments, "--steps", 10**6, "--out", "run")
    deadline = time.monotonic() + PATIENCE
    while not Path("run/metrics.jsonl").exists():
        assert job.poll() is None and time.monotonic() < deadline, job.stderr.read()
        time.sleep(0.02)
    children = psutil.Process(job.pid).children(recursive=True)
    return job, [x for x in children if "launch" in x.cmdline()]


def test_a_run_is_the_same_with_any_number_of_ranks(start, train, miniature):
    """Two ranks are stopped, and three go on, with uneven shares of each batch."""
    flags = "--grad-accum", 2, "--warm-up", 10**6, "--lr", 500  # so --steps changes no rate
    job, _ = begun(start, 2, *miniature, *flags)
    job.send_signal(signal.SIGTERM)
    out, _ = job.communicate(timeout=PATIENCE)
    assert out.count("in 2 processes") == out.count("Saved at step") == 1, out
    steps = minifw.load("run/checkpoint.safetensors")["progress"]["step"] + 4
    assert f"Saved at step {steps - 4}." in out

    status, output = mpiexec(
        3, "-m", "minifw", *miniature, "--resume", "--out=run", "--steps", steps
    )
    assert status == 0 and output.count("A sample follows") == 1, output
    train(*flags, "--steps", steps, "--out", "alone")
    np.testing.assert_allclose(metrics("run"), metrics("alone"), rtol=1e-4)
    assert contents("run").keys() - {"loss.png"} == contents("alone").keys()


def test_a_killed_rank_ends_the_job_and_spares_the_checkpoint(start, train, miniature):
    job, ranks = begun(start, 2, *miniature)
    ranks[-1].kill()
    out, err = job.communicate(timeout=PATIENCE)
    assert job.returncode != 0 and "signal 9" in out + err
    psutil.wait_procs(ranks, PATIENCE)
    step = minifw.load("run/checkpoint.safetensors")["progress"]["step"]
    assert train("--resume", "--out", "run", "--steps", step + 1).status == 0


def test_a_refusal_ends_the_job_with_its_sentence(miniature):
    status, output = launch(2, *miniature, "--batch-size", 1)
    assert status != 0 and "2 processes cannot share --batch-size 1" in output
    assert "Traceback" not in output and not Path("runs").exists()


def test_training_alone_under_a_foreign_launcher_is_refused(start, miniature):
    job = start(*miniature, WORLD_SIZE="2")
    _, err = job.communicate(timeout=PATIENCE)
    assert "each would train alone" in refusal(SimpleNamespace(status=job.returncode, err=err))


def test_ranks_draw_other_masks_also_after_resuming():
    masks, saved = [], minifw.get_rng_state()
    for rank in 0, 1, 2, 1:
        Learner._draw_apart(SimpleNamespace(team=SimpleNamespace(rank=rank)), saved)
        masks.append(tuple(minifw.nn.functional.dropout(minifw.ones(64)).tolist()))
    assert len(set(masks)) == 3 and masks[1] == masks[3]
