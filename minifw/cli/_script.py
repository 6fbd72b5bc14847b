"""`minifw run`: an unedited PyTorch script, started as Python would start it."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from minifw._as_torch import NeedsPyTorch, install
from minifw._as_torch.libraries import is_installed

USAGE = """usage: minifw run SCRIPT [ARGS ...]
       minifw run -m MODULE [ARGS ...]

Run a PyTorch script with minifw in PyTorch's place. All that follows its name is the script's."""


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run_file(path: str) -> None:
    file = os.path.abspath(path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", file)
    vars(main).update(
        __annotations__={}, __file__=file, __cached__=None, __loader__=loader, __builtins__=builtins
    )
    _search_first(str(Path(file).resolve().parent))
    exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def _run_module(name: str) -> None:
    _search_first(os.getcwd())
    sys.modules["__main__"] = ModuleType("__main__")
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # what `python -m` calls


def _library_behind(error: BaseException) -> str | None:
    """The installed package whose import failed for want of PyTorch, if that is what happened."""
    if not any(word in str(error) for word in ("minifw", "libtorch", "libc10", "undefined symbol")):
        return None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_import = frame.f_code.co_name == "<module>" and package not in ("minifw", "__main__")
        if is_import and is_installed(frame.f_code.co_filename):
            return package
    return None


def _report(error: Exception) -> None:
    if isinstance(error, ImportError | AttributeError | OSError) and not isinstance(
        error, NeedsPyTorch
    ):
        library = _library_behind(error)
        error = error if library is None else NeedsPyTorch(f"{library} ({error})")
    if isinstance(error, NeedsPyTorch):
        print(f"minifw: {error}", file=sys.stderr)
        return
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def run_script(argv: Sequence[str]) -> int:
    """Return the script's exit status, unless it exits by itself."""
    wants_help = list(argv[:1]) in (["-h"], ["--help"])
    is_module = list(argv[:1]) == ["-m"]
    sys.argv = list(argv[is_module:])
    if wants_help or not sys.argv:
        print(USAGE, file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    if not (is_module or os.path.isfile(sys.argv[0])):
        print(f"minifw: cannot run {sys.argv[0]}: it is not a file.", file=sys.stderr)
        return 2
    install()
    try:
        (_run_module if is_module else _run_file)(sys.argv[0])
    except Exception as error:
        _report(error)
        return 1
    return 0
