"""Run the kernels' tests on a GPU under compute-sanitizer, with no memory pool, arena or graphs.

    python -m tests.sanitizer                              # everything
    python -m tests.sanitizer --tools racecheck --shards 64 --only 0 1 2 3

It fails if the sanitizer reports anything, or if a test fails. It also lists the .cu files that
no test launched. Use compute-sanitizer 2026.4 or later: under 2025.3, racecheck crashes in the
libraries' kernels for Hopper. This file is the pytest plugin of each shard too.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
TOOLS = "memcheck", "racecheck", "initcheck"
TESTS = "tests/kernels", "tests/compiler", "tests/ops", "tests/optim", "tests/surface"
LEFT_OUT = (
    # They take too long: they fill the card, draw millions or build hundreds of kernels.
    *("test_limits.py", "test_samplers.py", "test_large_inputs", "test_many_rows_and_long_ones"),
    *("test_large_ctc", "test_large_rnnt", "test_large_recurrences", "_past_"),
    *("test_random_blocks_on_a_gpu", "test_every_engine_"),
    # They measure the pool or the arena.
    *("test_neighbours.py", "takes_their_memory", "before_another_warp_overwrites_it"),
)
SAMPLED_OF_THE_TABLE = "test_values_and_gradients", "test_layouts"


def pytest_addoption(parser):
    parser.addoption("--shard", nargs=2, type=int, metavar=("I", "N"))
    parser.addoption("--launched", type=Path, help="a folder that gets a file per kernel")


def pytest_configure(config):
    from minifw.core.backend import Backend
    from minifw.core.state import process
    from minifw.kernels.cuda.backend import CudaBackend, Kernel
    from minifw.kernels.cuda.planners import PLANNERS

    def noted(kernel, *arguments, launch=Kernel.__call__):
        (config.option.launched / kernel.file).touch()
        launch(kernel, *arguments)

    process.unshared_memory, Kernel.__call__ = True, noted
    # Before a capture, algorithms are timed on memory that holds nothing yet.
    CudaBackend.capture = Backend.capture
    PLANNERS.update({name: zeroing_for_libraries(planner) for name, planner in PLANNERS.items()})


def zeroing_for_libraries(planner):
    """initcheck takes what cuDNN has written on Hopper for unwritten, so write it first."""

    def zeroing_planner(backend, signature):
        plan, count = planner(backend, signature), len(signature.inputs)
        if plan is None or not plan.library:
            return plan
        sizes = [x.nbytes if x and x.is_dense else 0 for x in signature.outputs] + [plan.workspace]

        def launch(arguments):
            for pointer, nbytes in zip(arguments[count:], sizes, strict=True):
                if nbytes and pointer not in arguments[:count]:
                    backend.runtime.zero(pointer, nbytes)
            plan.launch(arguments)

        return plan._replace(launch=launch)

    return zeroing_planner


def pytest_collection_modifyitems(config, items):
    def is_chosen(item):
        index, count = config.option.shard
        if item.path.name == "test_table.py" and item.originalname not in SAMPLED_OF_THE_TABLE:
            return False
        if any(words in item.nodeid for words in LEFT_OUT):
            return False
        uses_kernels = {"device", "cuda"} & set(item.fixturenames)
        return uses_kernels and zlib.crc32(item.nodeid.encode()) % count == index

    items[:] = filter(is_chosen, items)


def run_shard(tool, index, args, launched):
    sanitizer = [args.sanitizer, "--tool", tool, "--error-exitcode", "1", "--launch-timeout", "0"]
    sanitizer += ["--report-api-errors", "no"]  # asking whether memory is pinned may fail
    if tool != "initcheck":  # which must also see what the libraries' kernels write
        sanitizer += ["--kernel-name", "kns=minifw_"]
    if tool == "racecheck":  # the commonest kernel has no shared memory
        sanitizer += ["--kernel-name-exclude", "kns=minifw_map"]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "tests.sanitizer", *args.tests]
    pytest += [f"--device={args.device}", f"--launched={launched}"]
    command = [*sanitizer, *pytest, "--shard", str(index), str(args.shards)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout, result.stderr, sep="")
    print(f"{tool}, shard {index}: {'FAILED' if result.returncode else 'clean'}", flush=True)
    return result.returncode


def main(argv=None):
    parser = argparse.ArgumentParser("python -m tests.sanitizer", description=__doc__)
    parser.add_argument("tests", nargs="*", default=TESTS)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--shards", type=int, default=os.cpu_count())
    parser.add_argument("--only", nargs="+", type=int, help="the shards to run (default: all)")
    parser.add_argument("--device", default="cuda", choices=["cuda", "simulator"])
    parser.add_argument("--sanitizer", default="compute-sanitizer")
    args = parser.parse_args(argv)
    jobs = itertools.product(args.tools, args.only or range(args.shards))
    with tempfile.TemporaryDirectory() as launched, ThreadPoolExecutor(os.cpu_count()) as pool:
        statuses = list(pool.map(lambda job: run_shard(*job, args, launched), jobs))
        files = {path.stem for path in (ROOT / "minifw/kernels/cuda").glob("*.cu")}
        print("Never launched:", *sorted(files - set(os.listdir(launched))) or ["none"])
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
