import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import minifw
from minifw.cli import _plot, main
from minifw.cli._sample import print_sample

MINIATURE = "--device cpu --layers 1 --heads 2 --width 16 --context 8 --batch-size 4 --eval-every 4"


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    """Each test runs in an empty folder, but for `my text.txt`."""
    monkeypatch.chdir(tmp_path)
    path = Path("my text.txt")
    path.write_text("the café 猫 sat on the mat 🙂\n" * 30, "utf-8")
    return path


@pytest.fixture(autouse=True)
def plots(monkeypatch):
    """Call it to have loss curves drawn, which takes a second."""
    can_plot = _plot.can_plot
    monkeypatch.setattr(_plot, "can_plot", lambda: False)
    return lambda: monkeypatch.setattr(_plot, "can_plot", can_plot)


@pytest.fixture
def command(capsys):
    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    yield run
    minifw.use_deterministic_algorithms(False)


@pytest.fixture
def miniature(text):
    return ["train", str(text), *MINIATURE.split()]


@pytest.fixture
def train(command, miniature, monkeypatch):
    """A miniature run, with a short closing sample."""
    monkeypatch.setitem(print_sample.__kwdefaults__, "tokens", 10)
    return lambda *flags: command(*miniature, "--steps", 6, *flags)


@pytest.fixture
def start(pytestconfig, tmp_path_factory):
    """Start `python -m minifw` from this checkout, which need not be installed, without plots."""
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    paths = filter(None, [str(site), str(pytestconfig.rootpath), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUTF8": "1"}
    processes = []

    def run(*arguments, **variables):
        process = subprocess.Popen(
            [sys.executable, "-m", "minifw", *map(str, arguments)],
            env={**environment, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        processes.append(process)
        return process

    yield run
    for process in processes:
        process.kill()
        process.wait()
