import os
import re
import subprocess
import sys

import numpy as np
import pytest

CIFAR_FILES = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def run(root, *arguments, **variables):
    paths = filter(None, [str(root), os.environ.get("PYTHONPATH")])
    return subprocess.run(
        [sys.executable, root / "examples/train_resnet.py", *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables},
        capture_output=True,
        text=True,
    )


def accuracy(result):
    assert (result.returncode, result.stderr) == (0, "")
    return float(re.findall(r"test accuracy (.*)%", result.stdout)[-1])


def write_records(folder):
    """Label 0 is a red image, and label 1 a green one."""
    records = np.zeros((2, 3073), np.uint8)
    records[0, 1:1025] = records[1, 1025:2049] = 255
    records[1, 0] = 1
    for name in CIFAR_FILES:
        records.tofile(folder / name)


def test_it_learns_digits_on_the_cpu(pytestconfig):
    assert accuracy(run(pytestconfig.rootpath, "--epochs", "2", **ON_THE_CPU)) > 80


@pytest.mark.gpu
def test_it_learns_digits_on_a_gpu(pytestconfig):
    assert accuracy(run(pytestconfig.rootpath)) > 95


@pytest.mark.gpu
def test_it_learns_from_a_folder(pytestconfig, tmp_path):
    write_records(tmp_path)
    assert accuracy(run(pytestconfig.rootpath, tmp_path, "--epochs", "60")) == 100


def test_a_wrong_or_damaged_folder_is_named(pytestconfig, tmp_path):
    assert "binary version" in run(pytestconfig.rootpath, tmp_path).stderr
    write_records(tmp_path)
    (tmp_path / "test_batch.bin").write_bytes(bytes(5000))
    assert "test_batch.bin is not whole records" in run(pytestconfig.rootpath, tmp_path).stderr
