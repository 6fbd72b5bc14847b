import os
import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "variables",
    [{"CUDA_VISIBLE_DEVICES": ""}, pytest.param({}, marks=pytest.mark.gpu)],
    ids=["cpu", "gpu"],
)
def test_training_with_the_rounding_beats_rounding_afterwards(pytestconfig, variables):
    root = pytestconfig.rootpath
    paths = filter(None, [str(root), os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [sys.executable, root / "examples/train_quantised.py", "--bits", "2", "--steps", "200"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "minifw.compile" not in result.stderr  # it would warn of a fallback
    exact, rounded, trained = map(float, re.findall(r"accuracy (.*)%", result.stdout))
    assert min(exact, trained) > 88
    assert trained > rounded + 5
