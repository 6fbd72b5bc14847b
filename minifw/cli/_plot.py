"""The loss curve.

This file also runs as a script that draws it: in its own process, importing matplotlib and drawing
take no time from training. So it imports nothing from minifw.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


@contextlib.contextmanager
def plotting(
    metrics: Path, picture: Path, title: str, first_loss: float | None
) -> Iterator[Callable[[], None]]:
    """A function that has the picture drawn anew, and returns at once. Leaving waits for it."""
    if not can_plot():
        yield lambda: None
        return
    arguments = json.dumps([str(metrics), str(picture), title, first_loss])
    # Its own session keeps Ctrl-C from it. It ends when the pipe closes, even if we are killed.
    command = [sys.executable, "-P", __file__, arguments]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True) as painter:

        def redraw() -> None:
            assert painter.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # it has printed why, and training goes on
                painter.stdin.write(b"\n")

        yield redraw


def draw(lines: list[dict[str, float]], title: str, first_loss: float | None) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    steps, marker = [line["step"] for line in lines], "o" if len(lines) <= 40 else ""
    # A training loss is the mean over the steps since the last line, so it belongs amid them.
    middles = [(before + 1 + step) / 2 for before, step in zip([0, *steps], steps, strict=False)]
    start = [] if first_loss is None else [(0.0, first_loss)]
    validation = start + [(line["step"], line["val_loss"]) for line in lines]
    axes.plot(
        middles, [line["train_loss"] for line in lines], marker=marker, ms=4, label="training"
    )
    axes.plot(*zip(*validation, strict=True), marker=marker, ms=4, label="validation")
    best = min(lines, key=lambda line: line["val_loss"])
    label = "best: {val_loss:.4f} at step {step}".format(**best)
    axes.plot(best["step"], best["val_loss"], "ko", ms=10, fillstyle="none", label=label)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="step", ylabel="cross-entropy (nats)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure


def _serve(metrics: str, picture: str, title: str, first_loss: float | None) -> None:
    import matplotlib.figure  # noqa: F401  (now, so that the last picture is not waited for)

    draft = Path(picture).with_name(f".{Path(picture).name}.draft")
    while os.read(0, 2**16):  # all the requests so far
        *whole, _ = Path(metrics).read_text().split("\n")  # the last line may be half written
        if whole:
            figure = draw(list(map(json.loads, whole)), title, first_loss)
            try:
                figure.savefig(draft, format="png")
                draft.replace(picture)
            except OSError as error:
                draft.unlink(missing_ok=True)
                print(f"minifw: cannot draw {picture}: {error.strerror}.", file=sys.stderr)


if __name__ == "__main__":
    os.nice(5)
    warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # a title in another script
    _serve(*json.loads(sys.argv[1]))
