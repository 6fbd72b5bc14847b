"""The files of a model: in a folder, or in a repository on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from minifw._tensor import Tensor
from minifw.serialization import load
from minifw.serialization._atomic import replacing

CONFIG, GENERATION_CONFIG, WEIGHTS = "config.json", "generation_config.json", "model.safetensors"
HUB_EXTRA = 'install the hub extra (from a clone: pip install ".[hub]")'


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


class _NoBar(tqdm):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def _download(name: str, revision: str | None, files: tuple[str, ...]) -> Path:
    try:
        from huggingface_hub import errors, snapshot_download
    except ImportError:
        raise ImportError(f"{name} is not a folder, and to download it, {HUB_EXTRA}.") from None
    bar = None if files[0].endswith((".safetensors", ".bin")) else _NoBar  # the others are small
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=list(files), tqdm_class=bar)
        )
    except errors.HFValidationError:
        raise FileNotFoundError(f"there is no folder {name}.") from None
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: accept its terms on the Hugging Face Hub, and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision!r}.") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a repository on the Hugging Face Hub; "
            "for a private one, set HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConnectionError(
            f"{name} is neither a folder nor downloaded yet, and the Hugging Face Hub did not "
            f"serve it ({cause}); check the name and the network, or give a folder."
        ) from error


class Source(NamedTuple):
    name: str | os.PathLike[str]
    revision: str | None = None

    def fetch(self, *files: str) -> dict[str, Path]:
        """Those of the files that it has. No others are downloaded."""
        folder = Path(self.name).expanduser()
        if folder.is_file():
            raise NotADirectoryError(f"{self.name} is a file; give the folder that holds it.")
        if not folder.is_dir():
            if not isinstance(self.name, str):
                raise FileNotFoundError(f"there is no folder {self.name}.")
            folder = _download(self.name, self.revision, files)
        elif self.revision is not None:
            raise ValueError(f"{self.name} is a folder, so it has no revision {self.revision!r}.")
        return {file: folder / file for file in files if (folder / file).is_file()}

    def configs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model's, and the one for generating, which may be empty."""
        found = self.fetch(CONFIG, GENERATION_CONFIG)
        if CONFIG not in found:
            raise FileNotFoundError(f"{self.name} has no {CONFIG}.")
        generation = read_json(found[GENERATION_CONFIG]) if GENERATION_CONFIG in found else {}
        return read_json(found[CONFIG]), generation

    def _shards(self, index: Path) -> list[Path]:
        places = read_json(index).get("weight_map")
        if not places or not isinstance(places, dict):
            raise ValueError(f"{index} has no weight_map.")
        names = sorted(set(map(str, places.values())))
        for name in names:  # for the Hub, a name is a pattern
            if Path(name).is_absolute() or ".." in Path(name).parts or set(name) & set("*?[\0"):
                raise ValueError(f"{index} lists {name!r}, which is no file of its folder.")
        found = self.fetch(*names)
        if missing := [name for name in names if name not in found]:
            raise FileNotFoundError(f"{self.name} lacks {missing[0]}, which {index.name} lists.")
        return list(found.values())

    def weight_files(self) -> list[Path]:
        for whole in WEIGHTS, "pytorch_model.bin":
            index = f"{whole}.index.json"
            if found := self.fetch(whole, index):
                return [found[whole]] if whole in found else self._shards(found[index])
        raise FileNotFoundError(f"{self.name} has no weights: {WEIGHTS} is missing.")


def weights_in(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """With one file in memory at a time."""
    for path in files:
        yield from _state_dict(path).items()


def _state_dict(path: Path) -> dict[str, Tensor]:
    content = load(path, map_location="cpu")
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(weight, Tensor) for name, weight in content.items()
    ):
        raise ValueError(f"{path} holds something else than tensors by name.")
    return content
