"""A run's folder: which one to use, and the files in it. docs/training.md describes them."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import minifw
from minifw.cli._errors import UserError
from minifw.cli._recipe import Recipe
from minifw.serialization._atomic import DRAFT_PREFIX, replacing

VERSION = 1
RUNS = Path("runs")


class Description(NamedTuple):
    """The content of run.json."""

    recipe: Recipe
    vocabulary: str
    text_name: str
    text_digest: str


def _numbered(name: str) -> dict[int, Path]:
    """The folders runs/NAME, runs/NAME-2 and so on, by number."""
    pattern = re.compile(re.escape(name) + r"(?:-([0-9]+))?")
    matches = [pattern.fullmatch(path.name) for path in RUNS.glob("*")]
    return {int(match[1] or 1): RUNS / match[0] for match in matches if match}


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.description = folder / "run.json"
        self.checkpoint = folder / "checkpoint.safetensors"
        self.best = folder / "best.safetensors"
        self.metrics = folder / "metrics.jsonl"

    @classmethod
    def numbered_anew(cls, name: str) -> Run:
        RUNS.mkdir(exist_ok=True)
        number = max(_numbered(name), default=0)
        while True:  # another process may take a number first
            number += 1
            folder = RUNS / (name if number == 1 else f"{name}-{number}")
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return cls(folder)

    @classmethod
    def latest(cls, name: str) -> Run:
        for _, folder in sorted(_numbered(name).items(), reverse=True):
            if cls(folder).description.exists():
                return cls(folder)
        raise UserError(f"there is no run {RUNS / name} to resume; name one with --out.")

    def holds_results(self) -> bool:
        return any(path.exists() for path in (self.checkpoint, self.best, self.metrics))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other training processes out. The system frees the lock if this one dies."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another process is training in {self.folder}.") from None
            except OSError:
                pass  # some network file systems cannot lock a folder
            yield
        finally:
            os.close(descriptor)

    def remove_drafts(self) -> None:
        """A process that was killed while saving leaves one."""
        for draft in self.folder.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(draft, ignore_errors=True)

    def read_description(self) -> Description:
        if not self.description.is_file():
            raise UserError(f"{self.folder} holds no run of `minifw train`: it has no run.json.")
        try:
            fields = json.loads(self.description.read_bytes())
            if (version := fields.pop("version")) > VERSION:
                raise UserError(
                    f"{self.description} has format version {version}, and this minifw reads "
                    f"up to {VERSION}, so upgrade minifw."
                )
            return Description(**{**fields, "recipe": Recipe(**fields["recipe"])})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{self.description} is damaged ({error!r}).") from None

    def write_description(self, description: Description) -> None:
        fields = {**description._asdict(), "recipe": dataclasses.asdict(description.recipe)}
        with replacing(self.description) as draft:
            draft.write_text(json.dumps({"version": VERSION, **fields}, indent=2) + "\n")

    def write_metrics(self, lines: list[dict[str, float]]) -> None:
        """Make the file hold `lines`: by appending, unless a kill left it torn or ahead."""
        content = "".join(json.dumps(line) + "\n" for line in lines).encode()
        present = self.metrics.read_bytes() if self.metrics.exists() else b""
        if not content.startswith(present):
            with replacing(self.metrics) as draft:
                draft.write_bytes(content)
        elif content != present:
            with self.metrics.open("ab") as file:
                file.write(content[len(present) :])

    def load_checkpoint(self) -> dict[str, Any]:
        return _load(self.checkpoint)

    def load_weights(self) -> dict[str, Any]:
        """The best weights or, before the first validation, the latest."""
        if self.best.exists():
            return _load(self.best)
        if not self.checkpoint.exists():
            raise UserError(f"{self.folder} holds no weights yet.")
        return dict(self.load_checkpoint()["model"])


def _load(path: Path) -> dict[str, Any]:
    try:
        return dict(minifw.load(path, map_location="cpu"))
    except RuntimeError as error:
        raise UserError(str(error).removeprefix("load: ")) from None
