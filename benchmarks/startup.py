"""Time minifw from the start of a process to its first finished compiled step."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.workloads import WORKLOADS


def first_step(workload: str, device: str) -> None:
    from benchmarks.contender import MODELS, build_batches, build_step, fw

    sizes = WORKLOADS[workload]
    model = MODELS[sizes.family](sizes).to(device)
    step = fw.compile(build_step(model, device, capturable=False))
    step(*build_batches(sizes, device)[0]).item()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="char")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    args = parser.parse_args()
    program = "import sys, benchmarks.startup as own; own.first_step(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC and CuPy keep caches of their own.
        caches = dict.fromkeys(("MINIFW_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR"), cache)
        for label in ("empty cache", "warm cache"):
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", program, args.workload, args.device],
                env={**os.environ, **caches, "BENCHMARK_FRAMEWORK": "minifw"},
                check=True,
            )
            print(f"{args.workload}, {label}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
