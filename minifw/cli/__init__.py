"""The `minifw` command. Its flags are public; the modules behind them are not."""

from __future__ import annotations

import io
import signal
import sys
from collections.abc import Sequence

from minifw.cli._arguments import build_parser
from minifw.cli._errors import SENTENCES, sentence_for
from minifw.cli._launch import launch
from minifw.cli._script import run_script

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if list(argv[:1]) == ["run"]:  # the script owns its flags, its output and its errors
        return run_script(argv[1:])
    if list(argv[:1]) == ["launch"]:
        return launch(argv[1:], main)
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A sample may hold characters that the terminal lacks, and a log is read as it grows.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        return int(args.command(args))
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SENTENCES as error:
        print(f"minifw: {sentence_for(error)}", file=sys.stderr)
        return 1
