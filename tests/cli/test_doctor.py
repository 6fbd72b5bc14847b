import numpy as np
import pytest

from minifw.cli import _devices, _doctor
from minifw.kernels.cuda.probe import Gpu, Probe

NO_GPU = Probe("no NVIDIA driver is installed", absent=True)
NO_PACKAGES = Probe(
    "these packages are missing: CuPy",
    (Gpu("Some GPU", (9, 0), 2**33),),
    (13, 0),
    'pip install ".[cuda13]"',
)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setenv("MINIFW_CACHE_DIR", str(tmp_path / "cache"))

    def pretend(found):
        for module in _devices, _doctor:
            monkeypatch.setattr(module, "probe", lambda: found)

    return pretend


def test_having_no_gpu_is_no_fault(command, machine, tmp_path):
    machine(NO_GPU)
    result = command("doctor")
    assert result.status == 0
    for fact in NO_GPU.problem, np.__version__, "C compiler", str(tmp_path / "cache"):
        assert fact in result.out


def test_an_unusable_gpu_is_explained_with_its_remedy(command, machine, capsys):
    machine(NO_PACKAGES)
    result = command("doctor")
    assert result.status == 1 and "Some GPU, sm_90, 8 GiB" in result.out
    assert _devices.choose_device(None).type == "cpu"
    for message in result.out, capsys.readouterr().err:
        assert NO_PACKAGES.problem in message and NO_PACKAGES.remedy in message


def test_a_cache_that_cannot_be_written_is_reported(command, machine, text, monkeypatch):
    machine(NO_GPU)
    monkeypatch.setenv("MINIFW_CACHE_DIR", str(text / "cache"))
    result = command("doctor")
    assert result.status == 1 and "export MINIFW_CACHE_DIR=" in result.out


@pytest.mark.gpu
def test_a_real_gpu_works(command):
    result = command("doctor")
    assert result.status == 0
    assert ["CUDA", "works"] in [line.split() for line in result.out.splitlines()]
