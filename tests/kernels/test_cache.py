import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import minifw
from minifw.extension import Kernel
from minifw.kernels.cache import cache_directory, cached
from minifw.kernels.cpu import native


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIFW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_each_key_is_built_once_in_a_private_folder(folder):
    build = mock.Mock(side_effect=[b"one", b"two"])
    assert [cached("kind", key, build) for key in "abab"] == [b"one", b"two"] * 2
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cached("kind", "key", lambda: b"old")
    (entry,) = (folder / "kind").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("kind", "key", lambda: b"new") == b"new"
    assert cached("kind", "key", lambda: b"newer") == b"new"


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file is in the way")
    assert cached("kind", "key", lambda: b"built") == b"built"


def test_a_full_disk_leaves_no_draft(folder):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, previous[1]))
    try:
        assert cached("kind", "key", lambda: b"built") == b"built"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)
    assert not list((folder / "kind").iterdir())


def test_without_a_home_the_cache_is_not_a_folder_named_tilde(monkeypatch):
    monkeypatch.setenv("MINIFW_CACHE_DIR", "~/kernels")
    assert cache_directory() == Path.home() / "kernels"
    monkeypatch.setattr(os.path, "expanduser", os.fspath)
    assert cache_directory().is_absolute()


@pytest.mark.parametrize("opening", ["entry", "folder", "owner"])
def test_what_another_user_could_have_written_is_not_used(opening, folder, monkeypatch):
    cached("kind", "key", lambda: b"theirs")
    (entry,) = (folder / "kind").iterdir()
    if opening == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    else:
        (entry if opening == "entry" else entry.parent).chmod(0o770)
    assert cached("kind", "key", lambda: b"ours") == b"ours"


def test_writers_and_readers_of_one_entry_see_it_whole(folder):
    def use(number):
        if number % 3 == 0:
            for entry in folder.glob("kind/" + "?" * 64):
                entry.unlink(missing_ok=True)
        return cached("kind", "key", lambda: bytes([number]) * 100_000)

    with ThreadPoolExecutor(4) as threads:
        assert all(x == x[:1] * 100_000 for x in threads.map(use, range(60)))
    assert len(list((folder / "kind").iterdir())) <= 1


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The working directory, with files that happen to be named like minifw's."""
    monkeypatch.chdir(tmp_path)
    for name in "user.h", "common.cuh":
        Path(name).write_text("#error not minifw's")


def test_a_cpu_kernel_follows_the_users_header_and_no_other_file(users_folder, folder):
    source = '#include "user.h"\n#include "mine.h"\nEXPORT int value() { return VALUE; }'
    for value in 1, 2:
        Path("mine.h").write_text(f"#define VALUE {value}")
        assert native._library.__wrapped__(source).value() == value


def test_a_cubin_follows_the_users_header_and_no_other_file(users_folder, folder):
    pytest.importorskip("cuda.bindings")
    from minifw.kernels.cuda.nvrtc import compile_cubin

    source = '#include "common.cuh"\n#include "mine.h"\n__global__ void f(int* x) { *x = VALUE; }'
    cubins = []
    for value in 1, 2, 1:
        Path("mine.h").write_text(f"#define VALUE {value}")
        cubins.append(compile_cubin(source, (8, 0)))
    assert cubins[0] == cubins[2] != cubins[1]


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_running_program_builds_from_the_sources_that_it_started_with(kind, tmp_path, folder):
    """An upgrade would otherwise pair new kernels with old launchers, under the old key."""
    if kind == "cuda":
        pytest.importorskip("cuda.bindings")
    package = Path(minifw.__file__).parent
    shutil.copytree(package, tmp_path / "minifw", ignore=shutil.ignore_patterns("__pycache__"))
    build = {
        "cpu": "from minifw.kernels.cpu.native import _library as build",
        "cuda": "from minifw.kernels.cuda.nvrtc import compile_cubin\n"
        "def build(source): compile_cubin(source, (8, 0))",
    }
    script = f"""{build[kind]}
import os, pathlib, minifw
assert minifw.__file__.startswith(os.getcwd())
start = '#include "{"host.h" if kind == "cpu" else "common.cuh"}"\\n'
pathlib.Path("minifw/kernels/cuda/elements.cuh").write_text("#error a later release")
build(start)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_cubins_key_covers_source_headers_compiler_options_and_target(folder, monkeypatch):
    pytest.importorskip("cuda.bindings")
    from minifw.kernels.cuda import nvrtc

    build, source = mock.Mock(return_value=b"cubin"), '#include "common.cuh"\n'
    monkeypatch.setattr(nvrtc, "_build", build)
    for arguments in [(source, (8, 0)), ("", (8, 0)), (source, (9, 0)), (source, (8, 0), "-G")] * 2:
        nvrtc.compile_cubin(*arguments)
    assert build.call_count == 4
    monkeypatch.setattr(nvrtc, "sources_digest", lambda: "edited")
    nvrtc.compile_cubin(source, (8, 0))
    success = nvrtc.nvrtc.nvrtcResult.NVRTC_SUCCESS
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", lambda: (success, 99, 0))
    nvrtc.compile_cubin(source, (8, 0))
    assert build.call_count == 6


def test_a_cpu_kernels_key_covers_source_headers_compiler_options_and_target(monkeypatch):
    keys = set()

    def note(source="", fuses=False):
        monkeypatch.setattr(native, "cached", lambda kind, key, build: keys.add(key) or b"")
        with pytest.raises(OSError):  # from loading nothing
            native._library.__wrapped__(source, fuses)

    for arguments in (), (), ("int x;",), ("", True):
        note(*arguments)
    for name, value in [
        ("SOURCES", {"host.h": b"edited"}),
        ("compiler", lambda: (["c++"], "#define __VERSION__ 1")),
        ("compiler", lambda: (["c++"], "#define __VERSION__ 1\n#define __AVX2__ 1")),
        ("OPTIONS", ["-O0"]),
    ]:
        monkeypatch.setattr(native, name, value)
        note()
    assert len(keys) == 7


def test_no_name_reaches_the_source_as_code(device):
    name, body = '"; */\n#error the name\n', "y[0] = x[0] + 1;"
    kernel, x = Kernel(name, "x", "y", c=body, cuda=body), minifw.ones(1, device=device)
    assert kernel(x, block=1).item() == minifw.compile(lambda x: kernel(x, block=1))(x).item() == 2
    for names in "x;", "x=0", "x/*", "é", "#x":
        with pytest.raises(ValueError, match="distinct C names"):
            Kernel("mine", names, "y")
    with pytest.raises(TypeError):
        kernel(x, block=1.5)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_during_a_build_stalls_neither_process(folder, monkeypatch):
    native.compiler()
    communicate, is_building = subprocess.Popen.communicate, threading.Event()

    def slowly(process, *args, **kwargs):
        assert os.getsid(process.pid) != os.getsid(0)  # out of Ctrl-C's reach
        is_building.set()
        time.sleep(0.2)
        return communicate(process, *args, **kwargs)

    monkeypatch.setattr(subprocess.Popen, "communicate", slowly)
    source = f"// {folder}"
    builder = native._start_building(source, False)
    assert is_building.wait(60)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            builder.join()
            native._library(source + " of the child")
            (folder / "built").touch()
            signal.pause()  # as a DataLoader's worker lives on
        finally:
            os._exit(1)
    try:
        assert list(folder.glob("cpu/*")), "the fork did not wait for the build"
        builder.join(30)
        assert not builder.is_alive()
        native._library(source + " of the parent")
        while not (folder / "built").exists():
            assert os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
            time.sleep(0.01)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
