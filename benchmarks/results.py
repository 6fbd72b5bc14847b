"""The results of `benchmarks.run`, as its JSON holds them, and their table."""

import statistics
from typing import Any

from benchmarks.common import markdown_table
from benchmarks.workloads import ACCUMULATION, PAIRS

Results = dict[str, Any]
Record = dict[str, Any]  # one contender on one workload

LEGEND = f"""\
ms: per batch, in the median round. A "-model" contender updates once in {ACCUMULATION} batches.
speed: the ms of PyTorch, used in the same way, over minifw's. memory: minifw's peak over PyTorch's.
over limit: ms over the time that the products alone would take at the measured rate.
loss: at the end of the warm-up, from equal weights and batches."""


def milliseconds(record: Record) -> float:
    return statistics.median(record["ms"])


def rival_of(record: Record, results: Results) -> Record | None:
    """For one of minifw's records, PyTorch's on the same terms, if both finished.

    On a CPU, compiling may gain PyTorch nothing, so a compiled step also has to beat eager PyTorch.
    """
    finished = {
        other["contender"]: other
        for other in results["records"]
        if other["workload"] == record["workload"] and not other["failed"]
    }
    rival = finished.get(dict(PAIRS.values()).get(record["contender"]))
    if record["failed"] or rival is None:
        return None
    if rival["contender"] == "rival" and not record["card"]:
        return min(rival, finished.get("torch-eager", rival), key=milliseconds)
    return rival


def report(results: Results) -> str:
    rate = results["flops_per_second"]

    def cells(record: Record) -> list[str]:
        names = [record["workload"], record["contender"]]
        if record["failed"]:
            return [*names, "failed"]
        ms, peak, rival = milliseconds(record), record["peak_bytes"], rival_of(record, results)
        limit = rate and 1000 * results["flops"][record["workload"]] / rate
        return [
            *names,
            f"{ms:.3f}",
            f"{min(record['ms']):.3f}-{max(record['ms']):.3f}",
            f"{milliseconds(rival) / ms:.2f}x" if rival else "",
            f"{peak / 2**20:.0f}" if peak else "",
            f"{peak / rival['peak_bytes']:.2f}x" if peak and rival else "",
            f"{ms / limit:.2f}x" if limit else "",
            f"{record['loss']:.4f}",
        ]

    header = "workload", "contender", "ms", "range", "speed", "peak MiB", "memory", "over limit"
    facts = [
        *results["machine"],
        *([f"dense products at {rate / 1e12:.3g} TFLOP/s"] if rate else []),
    ]
    table = markdown_table([*header, "loss"], map(cells, results["records"]))
    return "\n\n".join([", ".join(facts), table, LEGEND])
