"""Time DistributedDataParallel on the CPU: one rank and two, beside PyTorch's on gloo.

Each rank has one thread and a whole batch of the tiny workload, so perfect scaling keeps the time
of a step. minifw is started by its launcher, and PyTorch by torchrun. The jobs take turns.
"""

import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.common import markdown_table, parser_for, positive

LAUNCHERS = {
    "minifw": ["minifw", "launch"],
    "torch": ["torch.distributed.run", "--standalone"],
}
MODES, RANKS = ("eager", "compiled"), (1, 2)


def milliseconds(framework: str, mode: str, ranks: int, arguments: Sequence[str]) -> float:
    launcher = [sys.executable, "-m", *LAUNCHERS[framework], f"--nproc-per-node={ranks}"]
    result = subprocess.run(
        [*launcher, "-m", "benchmarks.parallel_rank", mode, *arguments],
        env=os.environ | {"BENCHMARK_FRAMEWORK": framework, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return float(result.stdout.split()[-1])


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for("parallel", __doc__)
    parser.add_argument("--steps", type=positive(int), default=40, help="in each round")
    parser.add_argument("--frameworks", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    args = parser.parse_args(argv)
    if args.device == "cuda":
        parser.error("this benchmark runs on the CPU")
    arguments = [str(args.steps), "miniature" if args.miniature else "whole"]
    rounds = {job: [] for job in itertools.product(args.frameworks, MODES, RANKS)}
    for _, job in itertools.product(range(args.rounds), rounds):
        rounds[job].append(milliseconds(*job, arguments))
    rows = []
    for framework, mode in itertools.product(args.frameworks, MODES):
        one, two = (statistics.median(rounds[framework, mode, ranks]) for ranks in RANKS)
        rows.append([framework, mode, f"{one:.1f}", f"{two:.1f}", f"{2 * one / two:.2f}x"])
    print(markdown_table(("", "", "one rank, ms", "two ranks, ms", "scaling"), rows))


if __name__ == "__main__":
    main()
