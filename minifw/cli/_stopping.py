"""Requests to stop training, which are noted instead of obeyed in mid-step."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Output:
    """A stream whose failure is a request to stop. Ctrl-C ends the `tee` that reads it, too."""

    def __init__(self, stream: TextIO, requests: list[int]) -> None:
        self._stream, self._requests = stream, requests

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            self._requests.append(signal.SIGPIPE)
        return len(text)

    def flush(self) -> None:
        """`write` has."""


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """A list that gains the number of each signal received. A second Ctrl-C is obeyed at once.

    The other signals often come twice, to the process and then to its group.
    """
    requests: list[int] = []

    def note(number: int, frame: object) -> None:
        requests.append(number)
        if number == signal.SIGINT:
            signal.signal(number, previous[number])

    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        signal.signal(number, note)
    try:
        with (
            contextlib.redirect_stdout(_Output(sys.stdout, requests)),
            contextlib.redirect_stderr(_Output(sys.stderr, requests)),
        ):
            yield requests
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
