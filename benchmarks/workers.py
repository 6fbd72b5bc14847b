"""An object in a process of its own, with one framework. Imports no framework."""

import contextlib
import multiprocessing
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any


def serve(pipe: Connection, environment: Mapping[str, str], kind: str, settings: tuple) -> None:
    """In a worker: answer each request with (result, None), or (None, a traceback)."""
    os.environ.update(environment)
    try:
        server = pkgutil.resolve_name(kind)(*settings)
        for method, *arguments in iter(pipe.recv, None):
            pipe.send((getattr(server, method)(*arguments), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


class Worker:
    """Serves `kind(*settings)`. One that fails says why and drops out, and the rest go on."""

    def __init__(
        self, label: str, kind: str, settings: tuple, environment: Mapping[str, str], timeout: float
    ) -> None:
        self.label, self.timeout, self.failed = label, timeout, False
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=serve, args=(far_end, environment, kind, settings))
        self._process.start()
        far_end.close()

    def request(self, *request: object) -> None:
        """Start a call of one of the object's methods. An empty request ends the worker."""
        with contextlib.suppress(OSError):  # if the worker has ended, `answer` says why
            self._pipe.send(request or None)

    def answer(self) -> Any:
        """The oldest request's result, or None after a failure."""
        if self.failed:
            return None
        result, error = None, f"no answer within {self.timeout:g} s"
        try:
            if self._pipe.poll(self.timeout):
                result, error = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(self.timeout)
            error = f"its process ended with status {self._process.exitcode}"
        if error is not None:
            print(f"{self.label} failed: {error}", file=sys.stderr)
            self.failed = True
            self.close(patience=0)
        return result

    def ask(self, *request: object) -> Any:
        self.request(*request)
        return self.answer()

    def close(self, patience: float) -> None:
        self._process.join(patience)
        self._process.kill()
        self._process.join()


@contextlib.contextmanager
def closing(workers: Sequence[Worker]) -> Iterator[None]:
    try:
        yield
    finally:
        for worker in workers:
            worker.request()
        for worker in workers:
            worker.close(patience=5)
