"""Draw minifw's speed and memory against PyTorch's, from `benchmarks.run --json`.

Needs matplotlib, which minifw itself does not.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import Results, milliseconds, rival_of

WAYS = {"minifw": "", "minifw-model": ", only the model compiled", "minifw-eager": ", eager"}
BETTER, WORSE = "#2b6cb0", "#c05621"


class Bar(NamedTuple):
    label: str
    speed: float
    memory: float | None


def bars_of(runs: Sequence[Results]) -> list[Bar]:
    """Each ratio is taken within one run."""
    return [
        Bar(
            record["workload"] + words + ("" if record["card"] else ", CPU"),
            milliseconds(rival) / milliseconds(record),
            record["peak_bytes"] and record["peak_bytes"] / rival["peak_bytes"],
        )
        for contender, words in WAYS.items()
        for results in runs
        for record in results["records"]
        if record["contender"] == contender and (rival := rival_of(record, results))
    ]


def draw(bars: Sequence[Bar], caption: str, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.32 * len(bars)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    panels = [
        (speed, "Speed over PyTorch's (more is better)", [bar.speed for bar in bars], True),
        (memory, "Peak memory over PyTorch's (less is better)", [b.memory for b in bars], False),
    ]
    for axes, title, ratios, more_is_better in panels:
        known = {place: ratio for place, ratio in enumerate(ratios) if ratio}
        colours = [BETTER if (x >= 1) == more_is_better else WORSE for x in known.values()]
        drawn = axes.barh(list(known), list(known.values()), height=0.65, color=colours)
        axes.bar_label(drawn, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=10)
        axes.set_xlim(0, 1.15 * max([1, *known.values()]))
        axes.spines[["top", "right"]].set_visible(False)
    speed.set_yticks(range(len(bars)), [bar.label for bar in bars])
    speed.invert_yaxis()
    figure.supxlabel(caption, fontsize=8)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "minifw"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None}, format="svg")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("json", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/performance.svg"))
    args = parser.parse_args(argv)
    runs = [json.loads(file.read_text("utf-8")) for file in args.json]
    if not (bars := bars_of(runs)):
        parser.error("no run has both contenders of a pair")
    facts = dict.fromkeys(fact for results in runs for fact in results["machine"])
    draw(bars, ", ".join(facts), args.out)


if __name__ == "__main__":
    main()
