"""Why a GPU cannot be used, with a mock in the driver's place."""

import ctypes
import importlib.metadata
import sys
from unittest import mock

import pytest

from minifw.kernels.cuda import probe


def probed(monkeypatch, *, version=13000, status=0, major=9, missing=(), bindings="13.0.1"):
    def writes(value):
        return lambda target, *_: setattr(target._obj, "value", value) or 0

    driver = mock.Mock(
        cuInit=lambda _: status,
        cuDriverGetVersion=writes(version),
        cuDeviceGetCount=writes(1),
        cuDeviceGetAttribute=lambda target, which, _: writes(major if which == 75 else 0)(target),
        cuGetErrorString=lambda _, target: writes(b"a mismatch")(target),
    )
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(probe, "_is_installed", lambda module: module not in missing)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: bindings)
    return probe.probe.__wrapped__()


def test_a_working_machine(monkeypatch):
    found = probed(monkeypatch)
    assert (found.problem, found.driver, found.gpus[0].capability) == (None, (13, 0), (9, 0))


@pytest.mark.parametrize(
    ("machine", "problem", "remedy"),
    [
        ({"status": 100}, "sees no GPU", None),
        ({"status": 803}, "failed to start (a mismatch)", "nvidia-smi"),
        ({"version": 11080}, "older than CUDA 12", None),
        ({"missing": ["cupy"]}, "missing: CuPy", 'pip install ".[cuda13]"'),
        ({"missing": ["cudnn"], "version": 12040}, "cudnn-frontend", 'pip install ".[cuda12]"'),
        ({"major": 7}, "too new", 'pip uninstall cupy-cuda13x && pip install ".[cuda12]"'),
    ],
)
def test_problems_are_named_with_their_remedies(monkeypatch, machine, problem, remedy):
    found = probed(monkeypatch, **machine)
    assert problem in found.problem
    assert (found.remedy, found.absent) == (remedy, False)
