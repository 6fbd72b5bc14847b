"""The CPU back end's compiler, cache, threads and memory."""

import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minifw
from minifw.kernels.cpu import memory, native
from minifw.nn import functional as F

DOUBLE = """
import os, numpy, minifw
def double(size=100_000):
    assert (minifw.from_numpy(numpy.arange(size)) * 2).tolist() == list(range(0, 2 * size, 2))
"""


def run(*code, **environment):
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, code))]
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    "environment", [{"PATH": "", "CXX": ""}, {"CXX": "false"}, {"CXX": "/no/such/compiler"}]
)
def test_without_a_working_compiler_numpy_runs_after_one_notice(environment):
    code = """
        import warnings; warnings.simplefilter("always")
        double()
        x = minifw.ones(300, 300)
        assert minifw.compile(lambda x: (x @ x + 1) * 2)(x).min().item() == 602
    """
    assert run(DOUBLE, code, **environment).stderr.count("NumPy runs instead") == 1


def test_builds_are_few_cached_and_mended(tmp_path):
    def entries(code):
        assert not run(DOUBLE, code, MINIFW_CACHE_DIR=tmp_path).stderr
        return {file: file.stat().st_ino for file in tmp_path.glob("cpu/*")}

    assert not entries("double(1000)")
    built = entries("double()")
    assert len(built) == 2  # the pool and one formula
    assert entries("double(123_457)") == built
    for file in built:
        file.write_bytes(file.read_bytes()[:5000])
    assert entries("double()").keys() == built.keys()
    assert all(file.stat().st_size > 5000 for file in built)


@pytest.fixture
def chameleon(tmp_path):
    """A compiler for which this machine's processor is whatever $PROCESSOR says."""
    if platform.machine() != "x86_64":
        pytest.skip("the processors named are x86-64")
    script = tmp_path / "compiler"
    script.write_text('#!/bin/sh\nexec c++ "$@" -march="$PROCESSOR"\n')
    script.chmod(0o755)
    return script


def test_each_type_of_processor_has_its_own_builds(tmp_path, chameleon):
    def count_after(processor):
        assert not run(
            DOUBLE, "double()", CXX=chameleon, PROCESSOR=processor, MINIFW_CACHE_DIR=tmp_path
        ).stderr
        return len(list(tmp_path.glob("cpu/*")))

    assert [count_after(name) for name in ("x86-64", "nehalem", "x86-64")] == [2, 4, 4]


@pytest.mark.parametrize("processor", ["x86-64", "haswell", "skylake-avx512"])
def test_each_width_of_vector_compiles(tmp_path, chameleon, processor):
    code = """
        from minifw import float32
        from minifw.kernels.cpu import native
        native.ctypes.CDLL = str  # this processor may not be able to load it
        for file, code in ("norm", {}), ("recurrent", {"GATES": 4, "RELU": False}):
            native._library(native._source(file, Value=float32, **code))
    """
    run(code, CXX=chameleon, PROCESSOR=processor)


def test_a_forked_child_computes_and_builds(tmp_path):
    code = """
        from minifw.kernels.cpu import native
        double()
        under_way = native.Kernel("multi_tensor", "sum_of_squares", Value=minifw.float32)
        if not os.fork():
            import signal; signal.alarm(60)
            double()
            weight = minifw.zeros(40_000, requires_grad=True)
            weight.grad = minifw.from_numpy(numpy.ones(40_000, "float32"))
            os._exit(minifw.nn.utils.clip_grad_norm_(weight, 1).item() != 200)
        assert os.wait()[1] == 0
        double()
    """
    run(DOUBLE, code, MINIFW_CACHE_DIR=tmp_path)


def test_the_number_of_threads_changes_no_bit():
    code = """
        import hashlib, minifw
        from benchmarks.contender import Runner
        from benchmarks.workloads import CONTENDERS, Workload
        from minifw.kernels.cpu import native
        native.CPU_QUOTAS = []
        assert native.thread_count() == THREADS
        minifw.manual_seed(0)
        sizes = Workload("gpt", 1, 3, 48, 67, batch=5, length=53, bias=True, dropout=0.1)
        runner = Runner(CONTENDERS["minifw"], sizes, "cpu")
        runner.warm_up()
        weights = b"".join(x.detach().numpy().tobytes() for x in runner.model.parameters())
        print(hashlib.sha256(weights).hexdigest())
    """
    machine = "import os; os.sched_getaffinity = lambda _: range(THREADS)"
    digests = [run(f"THREADS = {n}", machine, code, OMP_NUM_THREADS=n).stdout for n in (1, 5)]
    assert digests[0] == digests[1]


def test_two_threads_call_at_once():
    def work(x):
        return [F.layer_norm(x @ x, [200]).numpy() for _ in range(100)]

    inputs = [minifw.randn(200, 200) for _ in range(2)]
    expected = [work(x)[0] for x in inputs]
    with ThreadPoolExecutor(2) as threads:
        for found, wanted in zip(threads.map(work, inputs), expected, strict=True):
            assert all(np.array_equal(x, wanted) for x in found)


@pytest.mark.parametrize(
    ("variable", "quota", "threads"),
    [
        ("", "max 100000", 8),
        ("3,2", "-1 100000", 3),
        ("0", "150000 100000", 2),
        ("many", "", 8),
        ("100", "max 100000", 8),
    ],
)
def test_the_number_of_threads(monkeypatch, tmp_path, variable, quota, threads):
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(native, "CPU_QUOTAS", [[tmp_path / "cpu.max"]])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert native.thread_count.__wrapped__() == threads


def test_memory_is_reused_only_when_no_view_holds_it():
    x = minifw.empty(777_777)
    address, view = x.numpy().ctypes.data, x.numpy()[5:]
    del x
    other = minifw.empty(777_777)
    assert not np.shares_memory(other.numpy(), view)
    del view
    assert minifw.empty(777_000).numpy().ctypes.data == address


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MOST_IDLE", 1 << 22)
    for size in range(1, 20):
        minifw.empty(size * 100_000)
        assert memory.idle_bytes() <= 1 << 22
