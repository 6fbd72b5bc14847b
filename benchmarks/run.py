"""Time a training step under minifw and PyTorch, in one run on one device.

Each contender has a process of its own for each workload. They warm up first, and are then timed
in turn, round after round, so that a change in the machine's speed reaches all of them.
"""

import argparse
import contextlib
import multiprocessing
import os
import platform
import statistics
import sys
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.workloads import CONTENDERS, WORKLOADS, Sizes


def serve(pipe: Connection, contender: str, sizes: Sizes, device: str) -> None:
    """In a worker: answer each request with (result, None), or (None, a traceback)."""
    os.environ["BENCHMARK_FRAMEWORK"] = CONTENDERS[contender].framework
    try:
        from benchmarks.contender import Runner

        runner = Runner(CONTENDERS[contender], sizes, device)
        for method, *arguments in iter(pipe.recv, None):
            pipe.send((getattr(runner, method)(*arguments), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


class Entry:
    """A worker and its results. One that fails says why and drops out, and the rest go on."""

    def __init__(self, workload: str, contender: str, sizes: Sizes, device: str) -> None:
        self.workload, self.contender = workload, contender
        self.convolves = sizes.family == "resnet"
        self.failed = False
        self.warm_up: dict[str, Any] = {}
        self.times: list[float] = []
        self.peak_bytes: int | None = None
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=serve, args=(far_end, contender, sizes, device))
        self._process.start()
        far_end.close()

    def request(self, *request: object) -> None:
        """Call a method of the worker's Runner. An empty request ends the worker."""
        with contextlib.suppress(OSError):  # if the worker has ended, `answer` says why
            self._pipe.send(request or None)

    def answer(self, timeout: float) -> Any:
        if self.failed:
            return None
        result, error = None, f"no answer within {timeout:g} s"
        try:
            if self._pipe.poll(timeout):
                result, error = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(timeout)
            error = f"its process ended with status {self._process.exitcode}"
        if error is not None:
            print(f"{self.contender} failed on {self.workload}: {error}", file=sys.stderr)
            self.failed = True
            self.close(patience=0)
        return result

    def close(self, patience: float) -> None:
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def warm_up(entries: Sequence[Entry], timeout: float) -> None:
    """PyTorch's workers compile side by side. One that times a library's algorithms goes alone."""
    together = [
        entry
        for entry in entries
        if CONTENDERS[entry.contender].framework == "torch" and not entry.convolves
    ]
    alone = [[entry] for entry in entries if entry not in together]
    for group in together, *alone:
        for entry in group:
            entry.request("warm_up")
        for entry in group:
            entry.warm_up = entry.answer(timeout)
            if not entry.failed:
                seconds = entry.warm_up["seconds"]
                note = f"{entry.contender} warmed up on {entry.workload} in {seconds:.1f} s"
                print(note, file=sys.stderr)


def measure(
    workloads: Mapping[str, Sizes],
    contenders: Sequence[str],
    device: str,
    *,
    rounds: int,
    seconds: float,
    timeout: float,
) -> list[Entry]:
    entries = [
        Entry(workload, contender, sizes, device)
        for workload, sizes in workloads.items()
        for contender in contenders
    ]
    try:
        warm_up(entries, timeout)
        for _ in range(rounds):
            for entry in entries:
                entry.request("time_round", seconds)
                entry.times.append(entry.answer(timeout))
        for entry in entries:
            entry.request("peak_bytes")
            entry.peak_bytes = entry.answer(timeout)
    finally:
        for entry in entries:
            entry.request()
        for entry in entries:
            entry.close(patience=5)
    return entries


def report(entries: Sequence[Entry]) -> str:
    finished = [entry for entry in entries if not entry.failed]
    cards = {entry.warm_up["card"] or f"{os.cpu_count()} CPU cores" for entry in finished}
    versions = {entry.warm_up["version"] for entry in finished}
    rivals = {e.workload: statistics.median(e.times) for e in finished if e.contender == "rival"}
    row = "{:<9} {:<13} {:>9} {:>19} {:>7} {:>9} {:>8}".format
    lines = [
        ", ".join([*sorted(cards), *sorted(versions), f"Python {platform.python_version()}"]),
        row("workload", "contender", "ms", "range", "speed", "peak MiB", "loss"),
    ]
    for entry in entries:
        cells = ["failed", "", "", "", ""]
        if not entry.failed:
            median, rival = statistics.median(entry.times), rivals.get(entry.workload)
            cells = [
                f"{median:.3f}",
                f"{min(entry.times):.3f}-{max(entry.times):.3f}",
                "-" if rival is None else f"{rival / median:.2f}x",
                "-" if entry.peak_bytes is None else f"{entry.peak_bytes / 2**20:.0f}",
                f"{entry.warm_up['loss']:.4f}",
            ]
        lines.append(row(entry.workload, entry.contender, *cells).rstrip())
    lines.append("ms: the median round. speed: the rival's ms over this one's.")
    lines.append("loss: at the end of the warm-up, from equal weights and batches.")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: tiny, and on a GPU char")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--device", choices=["cpu", "cuda"], help="default: the GPU if minifw can use it")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=0.4, help="the length of one contender's round")
    add("--timeout", type=float, default=300, help="seconds to wait for a worker's answer")
    args = parser.parse_args(argv)
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    if args.device is None:
        import minifw  # not at the top, which PyTorch's workers run too

        args.device = "cuda" if minifw.cuda.is_available() else "cpu"
    names = args.workloads or (["tiny", "char"] if args.device == "cuda" else ["tiny"])
    entries = measure(
        {name: WORKLOADS[name] for name in names},
        args.contenders,
        args.device,
        rounds=args.rounds,
        seconds=args.seconds,
        timeout=args.timeout,
    )
    print(report(entries))
    return int(any(entry.failed for entry in entries))


if __name__ == "__main__":
    sys.exit(main())
