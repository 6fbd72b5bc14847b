"""Time each memory-bound op past the L2 cache, beside a copy and beside torch.compile.

Workers compile their cases side by side, and are then timed one at a time. An op's share is its
fewest bytes over its time, as a part of the faster framework's copy.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.common import default_device, markdown_table, parser_for
from benchmarks.workers import Worker, closing

TIMERS = {"minifw": "MinifwTimer", "torch": "TorchTimer"}
SHARE_OF_CORES = {"minifw": 0.25, "torch": 0.75}
TIMEOUT = 300

Results = dict[str, dict[str, Any]]  # by case, then by framework; None where it failed


def measure(
    names: Sequence[str], frameworks: Sequence[str], device: str, *, miniature: bool, rounds: int
) -> tuple[Results, list[str]]:
    """The results, and the names of the card and the versions."""
    jobs = []
    for framework in frameworks:
        count = min(max(int(SHARE_OF_CORES[framework] * min(os.cpu_count(), 16)), 1), len(names))
        # The workers fill the cores, so none needs a pool of compilers.
        environment = {"BENCHMARK_FRAMEWORK": framework, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        kind = f"benchmarks.kernel_timer:{TIMERS[framework]}"
        for own in (names[first::count] for first in range(count)):
            label = f"{framework} on {', '.join(own)}"
            worker = Worker(label, kind, (device, miniature), environment, TIMEOUT)
            jobs += [(name, framework, worker) for name in own]
    workers = list(dict.fromkeys(worker for *_, worker in jobs))
    with closing(workers):
        for name, _, worker in jobs:
            worker.request("warm_up", name)
        for *_, worker in jobs:
            worker.answer()
        facts = [fact for worker in workers for fact in worker.ask("describe") or ()]
        results: Results = {name: {} for name in names}
        for name, framework, worker in jobs:
            results[name][framework] = worker.ask("measure", name, rounds)
    return results, list(dict.fromkeys(facts))


def report(results: Results, bytes_per_element: Mapping[str, Sequence[float]]) -> str:
    def moved(name: str, direction: int) -> float:
        elements = max((x["elements"] for x in results[name].values() if x), default=0)
        return elements * bytes_per_element[name][direction]

    copies = [result["microseconds"][0] for result in results["copy"].values() if result]
    copy_rate = moved("copy", 0) / min(copies) if copies else float("nan")  # bytes per µs

    def cells(name: str, direction: int) -> list[str]:
        row = [name, ("forward", "backward")[direction], f"{moved(name, direction) / 2**20:.0f}"]
        times = []
        for framework in TIMERS:
            if result := results[name].get(framework):
                times.append(result["microseconds"][direction])
                row += [f"{times[-1]:.1f}", f"{moved(name, direction) / times[-1] / copy_rate:.0%}"]
            else:
                row += ["failed" if framework in results[name] else "-", ""]
        return [*row, f"{times[1] / times[0]:.2f}x" if len(times) == 2 else ""]

    header = "op", "direction", "MiB", "minifw, µs", "share", "torch.compile, µs", "share", "speed"
    rows = [cells(name, way) for name in results for way in range(len(bytes_per_element[name]))]
    return f"Copy bandwidth: {copy_rate / 1e3:.0f} GB/s\n\n{markdown_table(header, rows)}"


def main(argv: Sequence[str] | None = None) -> int:
    from benchmarks.kernel_cases import CASES  # not at the top: workers choose their framework

    parser = parser_for("bandwidth", __doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--frameworks", nargs="+", choices=TIMERS, default=list(TIMERS))
    args = parser.parse_args(argv)
    names, device = list(dict.fromkeys(["copy", *args.cases])), args.device or default_device()
    results, facts = measure(
        names, args.frameworks, device, miniature=args.miniature, rounds=args.rounds
    )
    print(", ".join(facts))
    print(report(results, {name: CASES[name].bytes for name in names}))
    return int(any(None in result.values() for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
