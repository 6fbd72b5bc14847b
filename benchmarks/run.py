"""Time a training step under minifw and PyTorch, in one run on one device.

Each contender has a process of its own for each workload. They warm up first, and are then timed
in turn, round after round, so that a change in the machine's speed reaches all of them.
"""

import json
import math
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import default_device, parser_for, positive
from benchmarks.costs import memory_estimate, product_flops
from benchmarks.results import Results, report
from benchmarks.workers import Worker, closing
from benchmarks.workloads import CONTENDERS, PAIRS, WORKLOADS, Sizes, miniature
from minifw.kernels.cpu.native import thread_count

USABLE_MEMORY = 0.9  # of what the card has free


class Entry(Worker):
    """A contender on a workload."""

    def __init__(
        self, workload: str, contender: str, sizes: Sizes, device: str, timeout: float
    ) -> None:
        self.contender, self.sizes = CONTENDERS[contender], sizes
        self.record: dict[str, Any] = {"workload": workload, "contender": contender, "ms": []}
        super().__init__(
            f"{contender} on {workload}",
            "benchmarks.contender:Runner",
            (self.contender, sizes, device),
            {
                "BENCHMARK_FRAMEWORK": self.contender.framework,
                "OMP_NUM_THREADS": str(thread_count()),
            },
            timeout,
        )


def groups_that_fit(entries: Sequence[Entry], memory: float) -> Iterator[list[Entry]]:
    """Those that compile take the longest, and so share the first groups."""
    group, taken = [], 0
    for entry in sorted(entries, key=lambda entry: not entry.contender.compiles):
        needs = memory_estimate(entry.sizes, bool(entry.contender.compiles))
        if group and taken + needs > memory:
            yield group
            group, taken = [], 0
        group.append(entry)
        taken += needs
    yield group


def warm_up(entries: Sequence[Entry]) -> None:
    """PyTorch's workers compile side by side. One that times a library's algorithms goes alone."""
    theirs = [entry for entry in entries if entry.contender.framework == "torch"]
    memory = USABLE_MEMORY * ((theirs and theirs[0].ask("free_bytes")) or math.inf)
    for entry in theirs:
        if entry.sizes.family == "resnet":
            entry.ask("choose_convolutions")
    ours = [[entry] for entry in entries if entry not in theirs]
    for group in *groups_that_fit(theirs, memory), *ours:
        for entry in group:
            entry.request("warm_up")
        for entry in group:
            if facts := entry.answer():
                entry.record |= facts
                print(f"{entry.label} warmed up in {facts['seconds']:.1f} s", file=sys.stderr)


def measure(
    workloads: Mapping[str, Sizes],
    contenders: Sequence[str],
    device: str,
    *,
    rounds: int,
    seconds: float,
    timeout: float,
) -> Results:
    entries = [
        Entry(workload, contender, sizes, device, timeout)
        for workload, sizes in workloads.items()
        for contender in contenders
    ]
    with closing(entries):
        warm_up(entries)
        for _ in range(rounds):
            for entry in entries:
                entry.record["ms"].append(entry.ask("time_round", seconds))
        for entry in entries:
            entry.record |= {"peak_bytes": entry.ask("peak_bytes"), "failed": entry.failed}
        one_of_each = {entry.contender.framework: entry for entry in entries if not entry.failed}
        rates = [entry.ask("product_rate") for entry in one_of_each.values()]
    finished = [entry.record for entry in entries if not entry.record["failed"]]
    return {
        "machine": [
            *sorted({record["card"] or f"{thread_count()} CPU threads" for record in finished}),
            *sorted({record["version"] for record in finished}),
            f"Python {platform.python_version()}",
        ],
        "flops_per_second": max(filter(None, rates), default=None),
        "flops": {name: product_flops(sizes) for name, sizes in workloads.items()},
        "records": [entry.record for entry in entries],
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_for("run", __doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: tiny, and on a GPU char")
    add(
        "--contenders",
        nargs="+",
        choices=[*PAIRS, *CONTENDERS],
        default=["step", "eager"],
        help="singly, or in pairs by what is compiled: the step, the model, or nothing (eager)",
    )
    add("--seconds", type=positive(float), default=0.3, help="the length of one contender's round")
    add("--timeout", type=positive(float), default=300, help="seconds to wait for a worker")
    add("--json", type=Path, metavar="FILE", help="also keep the results, for benchmarks.plot")
    args = parser.parse_args(argv)
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    device = args.device or default_device()
    names = args.workloads or (["tiny", "char"] if device == "cuda" else ["tiny"])
    results = measure(
        {name: miniature(WORKLOADS[name]) if args.miniature else WORKLOADS[name] for name in names},
        list(dict.fromkeys(name for each in args.contenders for name in PAIRS.get(each, [each]))),
        device,
        rounds=args.rounds,
        seconds=args.seconds,
        timeout=args.timeout,
    )
    print(report(results))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    return int(any(record["failed"] for record in results["records"]))


if __name__ == "__main__":
    sys.exit(main())
