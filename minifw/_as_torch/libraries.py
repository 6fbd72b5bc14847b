"""Libraries that are written for the real PyTorch."""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

WITH_PYTHON = "run this script with python and PyTorch"
OWN_KERNEL = "put your CUDA or C code in a minifw.extension.Kernel"
OWN_ATTENTION = "call torch.nn.functional.scaled_dot_product_attention"
OWN_MODELS = "call minifw.models.GPT2.from_pretrained or minifw.models.Llama.from_pretrained"
# What is known to need the real PyTorch, and what works instead.
ALTERNATIVES = {
    "torch.utils.cpp_extension": OWN_KERNEL,
    "safetensors.torch": "give the .safetensors file to torch.load or torch.save",
    "torchvision": "use minifw.models.ResNet, and read images with Pillow and torch.from_numpy",
    "torchaudio": "read sound with soundfile and torch.from_numpy",
    "triton": OWN_KERNEL,
    "flash_attn": OWN_ATTENTION,
    "xformers": OWN_ATTENTION,
    "apex": "use torch.optim.AdamW and torch.nn.LayerNorm, which are fused already",
    **dict.fromkeys(["bitsandbytes", "deepspeed", "lightning", "pytorch_lightning"], WITH_PYTHON),
}


class NeedsPyTorch(ModuleNotFoundError):
    """A library cannot run on minifw. A script that treats it as optional goes on without it."""

    def __init__(self, library: str, alternative: str = WITH_PYTHON) -> None:
        super().__init__(f"{library} needs the real PyTorch, so {alternative} instead.")


def is_installed(file: str) -> bool:
    """Whether it is a library's, and not the user's own."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


class _Refusal(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        raise NeedsPyTorch(module.__name__, ALTERNATIVES[module.__name__])


def _hide_torch(import_utils: Any) -> None:
    """Keeps `transformers` from importing its models, which then stop with our sentence."""

    def refuse(obj: Any, backends: Any) -> None:
        name = getattr(obj, "__name__", type(obj).__name__)
        if "torch" not in str(backends):
            usual(obj, backends)
        elif name != "BatchEncoding":
            instead = "use torch.optim.lr_scheduler" if "schedule" in name else OWN_MODELS
            raise NeedsPyTorch(f"transformers' {name}", instead)

    def is_torch_available() -> bool:
        return False

    usual, import_utils.requires_backends = import_utils.requires_backends, refuse
    import_utils.is_torch_available = is_torch_available
    import_utils.BACKENDS_MAPPING["torch"] = is_torch_available, "{0} needs the real PyTorch."


def _show_torch(module: Any) -> None:
    """For the parts of `transformers` that only make, read or seed tensors."""
    shown = {"is_torch_available": lambda: True, "_is_torch_available": True}
    vars(module).update(shown, torch=sys.modules["torch"])


AMENDMENTS: dict[str, Callable[[Any], None]] = {
    "transformers.utils.import_utils": _hide_torch,
    "transformers.utils.generic": _show_torch,
    "transformers.tokenization_utils_base": _show_torch,
    "transformers.trainer_utils": _show_torch,
}


def spec_for_library(name: str, path: Any) -> ModuleSpec | None:
    """How to import one of the modules named here."""
    if name not in ALTERNATIVES and name not in AMENDMENTS:
        return None
    spec = PathFinder.find_spec(name, path)
    if name in ALTERNATIVES:
        is_meant = name.startswith("torch.") or (spec and is_installed(spec.origin or ""))
        return ModuleSpec(name, _Refusal()) if is_meant else None
    loader: Any = spec and spec.loader

    def run_and_amend(module: ModuleType) -> None:
        type(loader).exec_module(loader, module)
        AMENDMENTS[name](module)

    if loader is not None:
        loader.exec_module = run_and_amend
    return spec
