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
from typing import Any, NamedTuple, get_type_hints

import minifw
from minifw import Tensor
from minifw.cli._corpus import Corpus
from minifw.cli._errors import UserError, reading_users_files
from minifw.cli._recipe import Recipe
from minifw.cli._vocabulary import (
    TOKENIZER,
    TOKENIZER_FILES,
    Characters,
    Numbers,
    Subwords,
    Vocabulary,
)
from minifw.models._decoder import Decoder
from minifw.models._hub import CONFIG, GENERATION_CONFIG, WEIGHTS, Source
from minifw.models._pretrained import Pretrained
from minifw.serialization._atomic import DRAFT_PREFIX, replacing

VERSION = 3
RUNS = Path("runs")
MODEL_FILES = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES)
MAY_BE_ZERO = ("dropout", "seed", "warm_up")

WeightsFile = tuple[dict[str, Tensor], Path]


class Description(NamedTuple):
    """The content of run.json."""

    recipe: Recipe
    vocabulary: str | int | None  # the characters, a count of bare ids, or None: see tokenizer.json
    text_name: str
    text_digest: str
    text_length: int | None = None  # in tokens


def _check_fields(record: Description | Recipe) -> None:
    for name, kind in get_type_hints(type(record)).items():
        value = getattr(record, name)
        is_number = type(value) in (int, float)
        fits = isinstance(value, kind) or (is_number and isinstance(0.0, kind))
        if is_number:
            fits = fits and (value >= 0 if name in MAY_BE_ZERO else value > 0)
        if not fits:
            raise ValueError(f"{name} is {value!r}")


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
        self.pretrained = folder / WEIGHTS  # in place of `best`, for a GPT2 or a Llama
        self.metrics = folder / "metrics.jsonl"
        self.plot = folder / "loss.png"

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
            if not (run := cls(folder)).description.exists():
                continue
            # runs/notes-2 may be the first run of notes-2.txt, and not the second of notes.txt.
            if folder.name == name or folder.name != Path(run.read_description().text_name).stem:
                return run
        raise UserError(f"there is no run {RUNS / name} to resume; name one with --out.")

    def check_unused(self) -> None:
        """A start that saved nothing may be replaced, and no other file."""
        if self.folder.is_file():
            raise UserError(f"--out must be a folder, but {self.folder} is a file.")
        if any(path.exists() for path in (self.checkpoint, self.best, self.metrics)):
            raise UserError(
                f"{self.folder} holds an earlier run; continue it with --resume, "
                "or choose another --out."
            )
        in_the_way = [self.pretrained, self.plot]
        if self.description.exists():
            self.read_description()
        else:
            in_the_way += [self.folder / name for name in MODEL_FILES]
        for path in filter(Path.exists, in_the_way):
            raise UserError(f"{path} is in the way of the run's files; choose another --out.")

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
            description = Description(**{**fields, "recipe": Recipe(**fields["recipe"])})
            _check_fields(description)
            _check_fields(description.recipe)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise UserError(f"{self.description} is damaged ({error!r}).") from None
        return description

    def write_description(self, recipe: Recipe, corpus: Corpus) -> None:
        vocabulary = corpus.vocabulary
        count = len(vocabulary) if isinstance(vocabulary, Numbers) else None
        stored = vocabulary.characters if isinstance(vocabulary, Characters) else count
        description = Description(recipe, stored, corpus.name, corpus.digest, len(corpus.ids))
        fields = {**description._asdict(), "recipe": dataclasses.asdict(description.recipe)}
        with replacing(self.description) as draft:
            draft.write_text(json.dumps({"version": VERSION, **fields}, indent=2) + "\n")

    def read_vocabulary(self, description: Description) -> Vocabulary:
        if description.vocabulary is None:
            return Subwords.read(self.folder / TOKENIZER)
        stored = description.vocabulary
        return Characters(stored) if isinstance(stored, str) else Numbers(stored)

    def write_model_files(self, model: Decoder, vocabulary: Vocabulary) -> None:
        """All that `from_pretrained` needs but the weights, and the tokenizer."""
        for name in MODEL_FILES:  # of a start that saved nothing
            (self.folder / name).unlink(missing_ok=True)
        if isinstance(model, Pretrained):
            model._write_configs(self.folder)
        if isinstance(vocabulary, Subwords):
            for name, content in vocabulary.files().items():
                with replacing(self.folder / name) as draft:
                    draft.write_bytes(content)

    def write_metrics(self, lines: list[dict[str, float]]) -> None:
        """Make the file hold `lines`: by appending, unless a kill left it torn or ahead."""
        content = "".join(json.dumps(line) + "\n" for line in lines).encode()
        present = self.metrics.read_bytes() if self.metrics.exists() else b""
        if not content.startswith(present):
            with replacing(self.metrics) as draft:
                draft.write_bytes(content)
        elif content != present:
            try:
                with self.metrics.open("ab") as file:
                    file.write(content[len(present) :])
            except OSError:  # a full disk may have taken part of a line
                with contextlib.suppress(OSError):
                    os.truncate(self.metrics, len(present))
                raise

    def load_checkpoint(self) -> dict[str, Any]:
        return _load(self.checkpoint)

    def best_file(self, model: Decoder, state: dict[str, Tensor]) -> WeightsFile:
        """What to save as the best weights, and where."""
        if isinstance(model, Pretrained):
            return model._as_in_files(state), self.pretrained
        return state, self.best

    def load_weights_into(self, model: Decoder) -> None:
        """The best weights or, before the first validation, the latest."""
        if isinstance(model, Pretrained) and self.pretrained.exists():
            model._load_weights(Source(self.folder))
        elif self.best.exists():
            with belonging_to_the_run(self.best):
                model.load_state_dict(_load(self.best))
        elif self.checkpoint.exists():
            with belonging_to_the_run(self.checkpoint):
                model.load_state_dict(self.load_checkpoint()["model"])
        else:
            raise UserError(f"{self.folder} holds no weights yet.")


@contextlib.contextmanager
def belonging_to_the_run(path: Path) -> Iterator[None]:
    """Around the use of a file's content, which fails if the file came from elsewhere."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(f"{path} does not fit the run.json beside it ({cause:.200}).") from None


def _load(path: Path) -> dict[str, Any]:
    with reading_users_files():
        content: dict[str, Any] = minifw.load(path, map_location="cpu")
    return content
