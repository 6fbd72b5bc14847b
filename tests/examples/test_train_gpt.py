import os
import re
import subprocess
import sys

import pytest


def validation_loss(root, folder, steps, **variables):
    """Run the example on a text of 4 characters, where guessing has a loss of 1.39."""
    (folder / "text.txt").write_bytes(b"\xef\xbb\xbf" + b"abc\r\n" * 1000)
    paths = filter(None, [str(root), os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [sys.executable, root / "examples/train_gpt.py", "text.txt", "--steps", str(steps)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    report, sample = result.stdout.split("\n", 1)
    assert len(sample) == 201 and set(sample) == set("abc\n")
    return float(re.fullmatch(rf"step {steps}: .* validation loss (.*)", report)[1])


def test_it_learns_on_the_cpu(pytestconfig, tmp_path):
    assert validation_loss(pytestconfig.rootpath, tmp_path, 8, CUDA_VISIBLE_DEVICES="") < 1.2


@pytest.mark.gpu
def test_it_learns_on_a_gpu(pytestconfig, tmp_path):
    assert validation_loss(pytestconfig.rootpath, tmp_path, 100) < 0.1
