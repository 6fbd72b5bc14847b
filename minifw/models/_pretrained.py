"""Reading and writing a model in the layout of `transformers`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.core.device import device as Device
from minifw.models._config import COMMON_KEYS, Key, completed, tokens
from minifw.models._decoder import Decoder
from minifw.models._hub import CONFIG, GENERATION_CONFIG, WEIGHTS, Source, weights_in, write_json
from minifw.ops.creation import empty
from minifw.serialization import save

# Older files also hold masks and rotary tables, which follow from the config.
NOT_WEIGHTS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
LAYER_COUNTS, MOST_LAYERS = ("n_layer", "num_hidden_layers"), 1024  # each takes memory on meta too


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Pretrained(Decoder):
    """A subclass takes the keys of config.json as keywords, and states how its files look."""

    _MODEL_TYPE: ClassVar[str]
    _ARCHITECTURE: ClassVar[str]
    _KEYS: ClassVar[Mapping[str, Key]]
    _DROPOUT_KEYS: ClassVar[tuple[str, ...]]
    _BODY: ClassVar[str]  # in a file, the prefix of all but the head
    _FILE_NAMES: ClassVar[Mapping[str, str]]  # of our layers, less a block's number
    _TRANSPOSED: ClassVar[bool]  # whether a file holds a block's matrices as (inputs, outputs)

    _config: dict[str, Any]
    _generation_config: dict[str, Any]

    @classmethod
    def _completed(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return completed(cls.__name__, given, {**cls._KEYS, **COMMON_KEYS})

    def _remember(self, config: dict[str, Any]) -> None:
        self._config, self._generation_config = config, {}
        self.eos_token_id = config["eos_token_id"]

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: DeviceLike | None = None,
        dtype: dtypes.dtype = dtypes.float32,
        revision: str | None = None,
        **changes: Any,
    ) -> Self:
        """Load a folder, or a repository of the Hugging Face Hub, and return it in eval mode.

        `changes` replace values of its config.json. No code from the repository is run.
        """
        source = Source(name, revision)
        model, files = cls._on_meta(source, dtype, changes), source.weight_files()
        count = sum(weight.numel() for weight in model.parameters())
        if count > (nbytes := sum(path.stat().st_size for path in files)):
            raise ValueError(
                f"the {CONFIG} of {name} calls for {count:,} weights, but its weight files have "
                f"only {nbytes:,} bytes: they are cut off, Git LFS pointers, or another model's."
            )
        model.to_empty(device=empty(0, device=device).device)
        model._load_weights(source, files)
        return model.eval()

    @classmethod
    def _without_weights(
        cls,
        source: Source,
        device: DeviceLike | None,
        dtype: dtypes.dtype,
        changes: Mapping[str, Any],
    ) -> Self:
        return cls._on_meta(source, dtype, changes).to_empty(device=empty(0, device=device).device)

    @classmethod
    def _on_meta(cls, source: Source, dtype: dtypes.dtype, changes: Mapping[str, Any]) -> Self:
        config, generation = source.configs()
        if (kind := config.get("model_type")) != cls._MODEL_TYPE:
            raise ValueError(
                f"{source.name} has the model_type {kind!r}, but {cls.__name__} needs "
                f"{cls._MODEL_TYPE!r}. minifw.models has GPT2 for 'gpt2' and Llama for 'llama'."
            )
        known = {key: config[key] for key in (*cls._KEYS, *COMMON_KEYS) if key in config}
        try:
            for key in LAYER_COUNTS:
                if type(count := known.get(key)) is int and count > MOST_LAYERS:
                    raise ValueError(f"{key} must be at most {MOST_LAYERS}, not {count}.")
            with Device("meta"):  # drawing weights only to replace them would take seconds
                model = cls(**{**known, **changes})
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            changed = ", as changed" if changes else ""
            failure = TypeError if isinstance(error, TypeError) else ValueError
            raise failure(f"the {CONFIG} of {source.name}{changed}: {error}") from None
        model.to(dtype)
        model._generation_config = generation
        if "eos_token_id" in generation and "eos_token_id" not in changes:
            ends = {"eos_token_id": generation["eos_token_id"]}
            completed(
                f"the {GENERATION_CONFIG} of {source.name}", ends, {"eos_token_id": tokens(None)}
            )
            model.eos_token_id = ends["eos_token_id"]
        return model

    def _file_name(self, name: str) -> str:
        layer, _, kind = name.rpartition(".")
        if layer == "head":
            return f"lm_head.{kind}"
        parts = layer.split(".", 2)
        known = [part if part.isdigit() else self._FILE_NAMES.get(part) for part in parts]
        if None in known:
            raise ValueError(f"{self._ARCHITECTURE} has no place for the weight {name}.")
        return f"{self._BODY}{'.'.join(map(str, known))}.{kind}"

    def _as_in_files(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of a state dict's tensors, with the names and shapes that files give them."""
        views = {}
        for name, weight in state.items():
            turned = self._TRANSPOSED and name.startswith("blocks.") and weight.ndim == 2
            if name != "head.weight" or not self._is_tied():
                views[self._file_name(name)] = weight.T if turned else weight
        return views

    def _is_tied(self) -> bool:
        return self.head.weight is self.tokens.weight

    def _load_weights(self, source: Source, files: list[Path] | None = None) -> None:
        targets, loaded, unexpected = self._as_in_files(self.state_dict()), set(), []
        embedding = self._file_name("tokens.weight")
        for stored, weight in weights_in(files or source.weight_files()):
            name = stored if stored in targets else self._BODY + stored
            if stored == "lm_head.weight" and self._is_tied():
                name = embedding
            if name not in targets:
                unexpected += [] if NOT_WEIGHTS.fullmatch(stored) else [stored]
                continue
            target = targets[name]
            if weight.shape != target.shape or not weight.is_floating_point():
                raise ValueError(
                    f"{source.name} has {stored} as {weight.dtype} of shape {tuple(weight.shape)}, "
                    f"but its {CONFIG} calls for floats of shape {tuple(target.shape)}."
                )
            if name in loaded and not target.equal(weight.to(target.device, target.dtype)):
                raise ValueError(
                    f"{source.name} ties its head to its embedding, yet holds different weights "
                    f"for them; set tie_word_embeddings to false."
                )
            target.copy_(weight)
            loaded.add(name)
        if missing := [name for name in targets if name not in loaded]:
            raise ValueError(f"{source.name} lacks the weights {_some(missing)}.")
        if unexpected:
            raise ValueError(
                f"{source.name} has weights that {self._ARCHITECTURE} has no place for: "
                f"{_some(unexpected)}."
            )

    def _write_configs(self, folder: Path) -> None:
        config = {
            "model_type": self._MODEL_TYPE,
            "architectures": [self._ARCHITECTURE],
            "dtype": str(self.tokens.weight.dtype).rpartition(".")[2],
            **self._config,
            "vocab_size": self.tokens.weight.size(0),
            "tie_word_embeddings": self._is_tied(),
        }
        for key, common in COMMON_KEYS.items():
            if config[key] == common.default:
                del config[key]  # `transformers` acts on the mere presence of some
        generation = {key: self._config[key] for key in ("bos_token_id", "pad_token_id")}
        generation |= {**self._generation_config, "eos_token_id": self.eos_token_id}
        write_json(folder / CONFIG, config)
        write_json(folder / GENERATION_CONFIG, generation)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `from_pretrained` opens, here and in `transformers`."""
        weights, folder = self._as_in_files(self.state_dict()), Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        save({name: weight.cpu() for name, weight in weights.items()}, folder / WEIGHTS)
        self._write_configs(folder)
