"""Plant faults in a scratch copy of the tree, one at a time, and see the tests fail on each.

Run `python -m tests.planted_faults [WORD ...]`. Words choose faults by their file's name.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Fault(NamedTuple):
    file: str  # under minifw/
    right: str
    wrong: str
    tests: str  # under tests/


def table(entry, device="cpu"):
    return f"ops/test_table.py::test_values_and_gradients[{device}-{entry}]"


def sign(file, right, tests):
    """The last minus becomes a plus."""
    return Fault(file, right, "+".join(right.rsplit("-", 1)), tests)


def bound(file, right, wrong, tests):
    return Fault(f"kernels/cuda/{file}", right, wrong, tests)


def barrier(file, context, tests):
    return bound(file, context, context.replace("__syncthreads();", ""), tests)


FAULTS = [
    sign("ops/unary.py", "-grad * x.sin()", table("cos")),
    sign("ops/arithmetic.py", "-grad * (x // y)", table("remainder")),
    sign("ops/solvers.py", "-product(product(out.mT, grad)", table("linalg.inv")),
    sign("ops/norms.py", "inner - weighted.mean(-1, True)", table("F.layer_norm")),
    sign("ops/losses.py", "chances - wanted", table("F.cross_entropy")),
    sign("ops/rotary.py", "sign=-sign", table("F.rotary_embedding")),
    sign("kernels/cpu/norm.cpp", "(g[i] - mean", "kernels/test_cpu.py::test_norms"),
    sign(
        "kernels/cuda/batch_norm_backward.cu", "g[i] - shift[i]", table("F.batch_norm", "simulator")
    ),
    sign("kernels/cuda/cell_gates.cuh", "(old_h - n)", table("F.fused_gru", "simulator")),
    sign(
        "kernels/cuda/attention_backward.cuh",
        "keep_scale - rows[half].flow",
        "ops/test_sizes.py::test_attention_over_partial_tiles",
    ),
    bound("map.cu", ">= args.count", "> args.count", table("add", "simulator")),
    bound("embedding.cu", ">= args.count", "> args.count", table("F.embedding", "simulator")),
    bound("rotary.cu", ">= args.count", "> args.count", table("F.rotary_embedding", "simulator")),
    bound(
        "multi_tensor.cuh",
        "single < size",
        "single <= size",
        "kernels/test_fused.py::test_more_parameters_than_one_launch_holds",
    ),
    bound(
        "finish_sums.cu",
        "column >= width",
        "column > width",
        table("F.layer_norm", "simulator"),
    ),
    barrier(
        "reduce.cu",
        "__syncthreads();",
        "kernels/test_fused.py::test_reductions_that_are_split_or_vectorised",
    ),
    barrier(
        "rows.cuh",
        "__syncthreads();  // the previous call's",
        "kernels/test_fused.py::test_a_norm_too_wide_for_registers_runs_its_definition",
    ),
    barrier(
        "cross_entropy_backward.cu",
        "__syncthreads();",
        "compiler/test_passes.py::test_the_loss_reads_its_logit_before_another_warp_overwrites_it",
    ),
    barrier(
        "sort_merge.cu",
        "__syncthreads();",
        "kernels/test_ordering.py::test_sort_and_topk_are_stable_across_tiles",
    ),
    barrier(
        "attention_stream.cuh",
        "__syncthreads();  // this stage",
        "ops/test_sizes.py::test_attention_over_partial_tiles",
    ),
]


def pytest_in(tree, faults):
    names = dict.fromkeys(f"tests/{fault.tests}" for fault in faults)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", *names],
        cwd=tree,
        env={**os.environ, "MINIFW_CACHE_DIR": str(tree / "cache"), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )


def verdict(tree, fault):
    file = tree / "minifw" / fault.file
    text = file.read_text()
    if fault.right not in text:
        return "OUTDATED"
    file.write_text(text.replace(fault.right, fault.wrong, 1))
    result = pytest_in(tree, [fault])
    file.write_text(text)
    if ": error: " in result.stdout or result.returncode > 1:
        return "NOT RUN"  # g++ or pytest has refused it
    return "caught" if result.returncode else "MISSED"


def main(words):
    faults = [x for x in FAULTS if not words or any(word in x.file for word in words)]
    if not faults:
        sys.exit(f"No fault is in a file with such a name.\n\n{__doc__}")
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for part in ("minifw", "tests"):
            shutil.copytree(ROOT / part, tree / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", tree)
        if (sound := pytest_in(tree, faults)).returncode:
            sys.exit(f"The tests fail with no fault planted:\n{sound.stdout}{sound.stderr}")
        caught = 0
        for fault in faults:
            found = verdict(tree, fault)
            caught += found == "caught"
            print(f"{found:9}{fault.file}: {fault.right}", flush=True)
    print(f"{caught} of {len(faults)} faults were caught")
    return caught < len(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
