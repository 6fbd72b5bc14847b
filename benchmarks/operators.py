"""Time one eager forward call of each op in the catalogue, beside PyTorch's or torchvision's.

Both run in this process, in turn, at full float32 precision. The wall clock covers as many calls as
fill a twentieth of a second, so it shows the slower of the host and the device.
"""

import importlib
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import catalogue_cases, image_cases, quant_cases
from benchmarks.common import default_device, markdown_table, parser_for

CASES = catalogue_cases.CASES | image_cases.CASES | quant_cases.CASES
ROUND_SECONDS, MOST_CALLS = 0.05, 200


def microseconds(framework: Any, device: str, call: Callable[[], Any], rounds: int) -> float:
    def seconds(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            call()
        if device == "cuda":
            framework.cuda.synchronize()
        return (time.perf_counter() - started) / count

    seconds(2)  # builds kernels, and fills the memory pool
    count = min(int(ROUND_SECONDS / seconds(1)) + 1, MOST_CALLS)
    return 1e6 * statistics.median(seconds(count) for _ in range(rounds))


def measure(name: str, framework: Any, device: str, rounds: int) -> float | None:
    """None if the framework lacks the op, and NaN if it fails."""
    try:
        call = CASES[name](framework, device)
        return call and microseconds(framework, device, call, rounds)
    except Exception:
        print(f"{name} failed in {framework.__name__}: {traceback.format_exc()}", file=sys.stderr)
        return float("nan")
    finally:
        call = None
        framework.cuda.empty_cache()


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for("operators", __doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    args = parser.parse_args(argv)
    device, rows = args.device or default_device(), []
    minifw, torch = map(importlib.import_module, ("minifw", "torch"))
    torch.backends.cudnn.allow_tf32 = False
    for name in args.cases:
        ours, theirs = (measure(name, each, device, args.rounds) for each in (minifw, torch))
        compared = [f"{theirs:.0f}", f"{theirs / ours:.2f}x"] if theirs and ours else []
        rows.append([name, f"{ours:.0f}", *compared])
    print(markdown_table(("op", "minifw, µs", "PyTorch, µs", "speed"), rows))


if __name__ == "__main__":
    main()
