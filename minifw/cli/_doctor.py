"""`minifw doctor`: what this machine offers, and the command that mends what it lacks."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from typing import NamedTuple

import minifw
from minifw.kernels.cache import cache_directory
from minifw.kernels.cpu import native
from minifw.kernels.cuda.probe import probe

LIBRARIES = re.compile(
    r"numpy|scipy|ml-dtypes|safetensors|tqdm|cupy.*|cuda-bindings|nvmath-python"
    r"|nvidia-(cudnn|cublas|cuda-nvrtc|cuda-runtime).*"
)


class Finding(NamedTuple):
    topic: str
    text: str
    remedy: str | None = None
    is_fault: bool = False


def _libraries() -> Iterator[Finding]:
    yield Finding("minifw", minifw.__version__)
    yield Finding("Python", f"{platform.python_version()} ({sys.executable})")
    names = {(found.name or "") for found in importlib.metadata.distributions()}
    for name in sorted(names, key=str.lower):
        if LIBRARIES.fullmatch(name.lower().replace("_", "-")):
            yield Finding(name, importlib.metadata.version(name))


def _try_gpu() -> Finding:
    """Packages can be present and still not work, so build and run a kernel and a product."""
    try:
        ones = minifw.ones(8, 8, device="cuda")
        total = (ones @ ones).sum().item()
    except Exception as error:
        return Finding("CUDA", f"failed: {type(error).__name__}: {error}", is_fault=True)
    if total != 8**3:
        return Finding("CUDA", f"computed {total} instead of {8**3}", is_fault=True)
    return Finding("CUDA", "works")


def _devices() -> Iterator[Finding]:
    yield Finding("CPU", f"{os.cpu_count()} cores, {platform.machine()}, {platform.system()}")
    found = probe()
    if found.driver is not None:
        yield Finding("NVIDIA driver", "supports CUDA {}.{}".format(*found.driver))
    for index, (name, (major, minor), memory) in enumerate(found.gpus):
        yield Finding(f"GPU {index}", f"{name}, sm_{major}{minor}, {memory / 2**30:.0f} GiB")
    if found.problem is None:
        yield _try_gpu()
    else:
        is_fault = bool(found.gpus or found.remedy)
        yield Finding("CUDA", f"not in use: {found.problem}", found.remedy, is_fault)


def _c_compiler() -> Finding:
    try:
        native.pool()
    except (native.BuildError, OSError) as error:
        on_mac = sys.platform == "darwin"
        remedy = "xcode-select --install" if on_mac else "sudo apt install build-essential"
        return Finding("C compiler", f"not in use, so NumPy runs, more slowly: {error}", remedy)
    command, threads = shlex.join(native.compiler()[0]), native.thread_count()
    return Finding("C compiler", f"{command}, for CPU kernels on {threads} thread(s)")


def _cache() -> Finding:
    folder = cache_directory().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        text = f"{folder} cannot be written, so every run builds its kernels anew"
        remedy = f"export MINIFW_CACHE_DIR={shlex.quote(os.path.abspath('.minifw_cache'))}"
        return Finding("Cache", text, remedy, is_fault=True)
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return Finding("Cache", f"{folder}, {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB")


def doctor(args: argparse.Namespace) -> int:
    """Report devices, libraries, the C compiler and the cache."""
    findings = [*_libraries(), *_devices(), _c_compiler(), _cache()]
    width = max(len(finding.topic) for finding in findings)
    for topic, text, remedy, _ in findings:
        print(f"{topic:<{width}}  {text}")
        if remedy is not None:
            print(f"{'':<{width}}  To mend it, run: {remedy}")
    return int(any(finding.is_fault for finding in findings))
