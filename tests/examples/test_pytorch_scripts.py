"""Each script runs unedited under both frameworks, from the weights that PyTorch's run saved."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
STEPS = 12


@pytest.fixture
def outputs(request, tmp_path):
    device = "cuda" if request.config.getoption("--device") == "cuda" else "cpu"
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    # PyTorch's own compiler would take a minute, and change no number that matters.
    environment = {**os.environ, "PYTHONPATH": paths, "TORCHDYNAMO_DISABLE": "1"}

    def run(name, launcher, flags):
        script = [ROOT / f"examples/pytorch/{name}.py", f"--steps={STEPS}", f"--device={device}"]
        result = subprocess.run(
            [sys.executable, *launcher, *script, *flags],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        assert "minifw.compile" not in result.stderr  # it would have fallen back on eager
        return result.stdout

    return lambda name, *flags: [run(name, x, flags) for x in ([], ["-m", "minifw", "run"])]


def losses(output):
    return [float(number) for number in re.findall(r"loss (\S+)", output)]


@pytest.mark.parametrize("name", ["gpt", "llama", "classifier", "lstm", "gan"])
def test_the_losses_agree(name, outputs, tmp_path):
    theirs, ours = outputs(name)
    assert len(losses(theirs)) >= STEPS
    assert losses(ours) == pytest.approx(losses(theirs), rel=1e-3 if name == "gan" else 1e-4)
    assert re.findall("result.*", ours) == re.findall("result.*", theirs)
    if name == "gpt":  # minifw wrote it last
        checkpoint = torch.load(tmp_path / "checkpoint.pt")
        assert checkpoint["loss"].item() == pytest.approx(losses(ours)[-1], abs=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_losses_agree_in_mixed_precision(dtype, outputs):
    theirs, ours = outputs("gpt", f"--dtype={dtype}")
    assert losses(ours) == pytest.approx(losses(theirs), rel=1e-2)
