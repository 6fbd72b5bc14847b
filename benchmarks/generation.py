"""Time a user's own eager loop over a growing context, at new lengths and at lengths seen before.

BENCHMARK_FRAMEWORK names the framework, as in `benchmarks.models`.
"""

import contextlib
import statistics
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.common import default_device, markdown_table, parser_for
from benchmarks.models import GPT, fw
from benchmarks.workloads import WORKLOADS


def milliseconds_by_length(model: GPT, device: str, longest: int) -> list[float]:
    ids, times = fw.zeros((1, 1), dtype=fw.int64, device=device), []
    for _ in range(longest):
        started = time.perf_counter()
        token = model.logits(ids)[:, -1].argmax(-1, keepdim=True)
        ids = fw.cat([ids, token], 1)
        token.item()
        times.append(1e3 * (time.perf_counter() - started))
    return times


def main(argv: Sequence[str] | None = None) -> None:
    args = parser_for("generation", __doc__).parse_args(argv)
    device, sizes = args.device or default_device(), WORKLOADS["tiny" if args.miniature else "char"]
    model, rows = GPT(sizes).to(device).eval(), []
    modes: dict[str, Any] = {
        "float32": contextlib.nullcontext(),
        "bfloat16": fw.autocast(device, fw.bfloat16),
    }
    for precision, mode in modes.items():
        for lengths in ("new", "seen before"):
            with fw.no_grad(), mode:
                times = milliseconds_by_length(model, device, 4 if args.miniature else sizes.length)
            figures = statistics.median(times), statistics.mean(times), max(times)
            rows.append([fw.__name__, precision, lengths, *(f"{x:.2f}" for x in figures)])
    header = "framework", "products", "lengths", "median, ms a token", "mean", "longest"
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
