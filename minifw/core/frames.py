"""Where in the user's program the framework was called."""

from __future__ import annotations

import os
import sys
import traceback
from pathlib import Path
from types import FrameType

_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"


def _is_users(file: str) -> bool:
    """minifw's models count as users' code."""
    return not file.startswith(_PACKAGE) or file.startswith(f"{_PACKAGE}models")


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame that is not the framework's, and its `stacklevel` for the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and not _is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line() -> str:
    frame, _ = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_stack(depth: int = 4) -> str:
    """The innermost of the user's frames, as a traceback shows them."""
    frames = [x for x in traceback.extract_stack(limit=64) if _is_users(x.filename)]
    return "".join(traceback.format_list(frames[-depth:])).rstrip()
