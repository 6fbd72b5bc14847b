import sys
from pathlib import Path

import pytest

from minifw.cli._plot import draw


def test_a_run_draws_its_curve(train, plots):
    pytest.importorskip("matplotlib")
    plots()
    assert "plot extra" not in train("--out", "run").out
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert not list(Path("run").glob(".*"))


def test_without_matplotlib_it_says_once_how_to_get_it(train, plots, monkeypatch):
    plots()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = train("--out", "run")
    assert (result.status, result.out.count('".[plot]"')) == (0, 1)
    assert not Path("run/loss.png").exists()


def test_the_curves_are_the_metrics_and_a_title_is_only_text():
    pytest.importorskip("matplotlib")
    lines = [
        {"step": 5, "train_loss": 3.0, "val_loss": 2.0},
        {"step": 10, "train_loss": 1.0, "val_loss": 2.5},
    ]
    figure = draw(lines, r"$\no such$.txt", 4.0)
    figure.draw_without_rendering()
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [
        [[3, 3], [8, 1]],
        [[0, 4], [5, 2], [10, 2.5]],
        [[5, 2]],
    ]
