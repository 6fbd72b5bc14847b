"""Time minifw's compiled step on one GPT, written in the many ways that people write it.

All run in one process, from equal weights, batches and dropout masks, and are timed in turn, round
after round. A spelling's twin is the model in plain layers that has the same arithmetic.
"""

import re
import statistics
import sys
import time
import traceback
from collections.abc import Sequence

import minifw
from benchmarks.common import default_device, markdown_table, parser_for, positive
from benchmarks.contender import build_batches, build_model, build_step
from benchmarks.spelled_models import SPELLINGS, build_spelled, plain_twin
from benchmarks.workloads import WORKLOADS, Workload, miniature

WARM_UP_STEPS = 5


class Trial:
    def __init__(self, model: minifw.nn.Module, batches: Sequence[tuple], device: str) -> None:
        self.batches, self.times = batches, []
        step = build_step(model.to(device), device, capturable=False)
        self.step = minifw.compile(step, fullgraph=True)
        minifw.manual_seed(0)
        self.loss = self.run(WARM_UP_STEPS)
        self.launches = int(re.search(r"^Launches: (\d+)", self.step.explain(), re.MULTILINE)[1])

    def run(self, steps: int) -> float:
        for index in range(steps):
            loss = self.step(*self.batches[index % len(self.batches)])
        return loss.item()

    def time_round(self, steps: int) -> None:
        self.run(1)
        started = time.perf_counter()
        self.run(steps)
        self.times.append(1000 * (time.perf_counter() - started) / steps)


def measure(
    sizes: Workload, names: Sequence[str], device: str, *, rounds: int, steps: int
) -> dict[str, Trial | None]:
    """The named spellings, their twins and the plain model. One that fails is None."""
    wanted = {"plain", *names, *map(plain_twin, names)}
    plain, batches = build_model(sizes), build_batches(sizes, device)
    trials: dict[str, Trial | None] = {name: None for name in SPELLINGS if name in wanted}
    for name in trials:
        started = time.perf_counter()
        try:
            trials[name] = Trial(build_spelled(sizes, name, plain), batches, device)
            print(f"{name} warmed up in {time.perf_counter() - started:.1f} s", file=sys.stderr)
        except Exception:
            print(f"{name} failed: {traceback.format_exc()}", file=sys.stderr)
    for _ in range(rounds):
        for trial in filter(None, trials.values()):
            trial.time_round(steps)
    return trials


def report(trials: dict[str, Trial | None]) -> str:
    medians = {name: statistics.median(trial.times) for name, trial in trials.items() if trial}

    def ratio(name: str, other: str) -> str:
        return f"{medians[name] / medians[other]:.2f}" if other in medians else "-"

    def cells(name: str, trial: Trial | None) -> list[str]:
        if trial is None:
            return [name, "failed"]
        twin = plain_twin(name)
        over_twin = "" if twin in ("plain", name) else f"{ratio(name, twin)} ({twin})"
        times = f"{medians[name]:.3f}", ratio(name, "plain"), over_twin
        return [name, *times, str(trial.launches), f"{trial.loss:.4f}"]

    loss = f"loss at step {WARM_UP_STEPS}"
    header = "spelling", "ms", "over plain", "over its twin", "launches", loss
    return markdown_table(header, [cells(*entry) for entry in trials.items()])


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_for("spellings", __doc__)
    add = parser.add_argument
    gpts = [name for name, sizes in WORKLOADS.items() if sizes.family == "gpt"]
    add("--workload", choices=gpts, default="char")
    add("--spellings", nargs="+", choices=SPELLINGS, default=list(SPELLINGS))
    add("--steps", type=positive(int), default=20, help="in one round")
    add("--explain", action="store_true", help="also print each step's explain()")
    args = parser.parse_args(argv)
    sizes, device = WORKLOADS[args.workload], args.device or default_device()
    if args.miniature:
        sizes = miniature(sizes)
    trials = measure(sizes, args.spellings, device, rounds=args.rounds, steps=args.steps)
    for name, trial in trials.items():
        if args.explain and trial:
            print(f"== {name}\n{trial.step.explain()}\n")
    print(report(trials))
    return int(None in trials.values())


if __name__ == "__main__":
    sys.exit(main())
