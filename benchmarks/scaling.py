"""Check that minifw's time and memory grow no faster than the work.

Times the compiled step of one workload, and of the same at ten times the batch, depth and length.
"""

import dataclasses
import sys
from collections.abc import Sequence

from benchmarks.common import default_device, markdown_table, parser_for, positive
from benchmarks.results import Record, Results, milliseconds
from benchmarks.run import measure
from benchmarks.workloads import WORKLOADS, Workload, miniature

FACTOR = 10


def report(results: Results) -> str:
    def figures(record: Record) -> list[float | None]:
        peak = record["peak_bytes"] and record["peak_bytes"] / 2**20
        gigaflops = results["flops"][record["workload"]] / 1e9
        return [gigaflops, milliseconds(record), peak, record["seconds"]]

    def cells(record: Record) -> list[str]:
        if record["failed"] or base["failed"]:
            return [record["workload"], "failed" if record["failed"] else "no base"]
        pairs = zip(figures(record), figures(base), strict=True)
        return [record["workload"], *(f"{x:.5g} ({x / y:.1f}x)" if x else "" for x, y in pairs)]

    base = results["records"][0]
    header = "size", "GFLOP in products", "ms", "peak MiB", "warm-up, s"
    table = markdown_table(header, map(cells, results["records"]))
    return f"{', '.join(results['machine'])}\n\n{table}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_for("scaling", __doc__)
    texts = [name for name, sizes in WORKLOADS.items() if isinstance(sizes, Workload)]
    parser.add_argument("--workload", choices=texts, default="char")
    parser.add_argument("--seconds", type=positive(float), default=0.2, help="of one round")
    args = parser.parse_args(argv)
    base = miniature(WORKLOADS[args.workload]) if args.miniature else WORKLOADS[args.workload]
    workloads = {args.workload: base}
    for field in "batch", "layers", "length":
        larger = dataclasses.replace(base, **{field: FACTOR * getattr(base, field)})
        workloads[f"{FACTOR}x {field}"] = larger
    device = args.device or default_device()
    results = measure(
        workloads, ["minifw"], device, rounds=args.rounds, seconds=args.seconds, timeout=300
    )
    print(report(results))
    return int(any(record["failed"] for record in results["records"]))


if __name__ == "__main__":
    sys.exit(main())
