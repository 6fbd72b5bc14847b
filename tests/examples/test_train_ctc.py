import os
import re
import subprocess
import sys

import pytest


def error_rate(root, steps, **variables):
    """The percentage of held-out digits that the example reads wrongly."""
    paths = filter(None, [str(root), os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [sys.executable, root / "examples/train_ctc.py", "--steps", str(steps)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "minifw.compile" not in result.stderr  # it would warn of a fallback
    assert len(re.findall(r"\d+ is read as \d*\n", result.stdout)) == 3
    return float(re.search(rf"step {steps}: .* error rate (.*)%", result.stdout)[1])


def test_it_learns_on_the_cpu(pytestconfig):
    assert error_rate(pytestconfig.rootpath, 250, CUDA_VISIBLE_DEVICES="") < 30


@pytest.mark.gpu
def test_it_learns_on_a_gpu(pytestconfig):
    assert error_rate(pytestconfig.rootpath, 1000) < 6
