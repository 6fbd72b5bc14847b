"""Making `import torch` give minifw, in one process and its workers."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import multiprocessing
import multiprocessing.spawn
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The release whose behaviour minifw follows. Scripts choose their code paths by it.
TORCH_VERSION = "2.13.0+minifw"
# The settings of PyTorch's compiler. Scripts set them, and no result depends on them.
COMPILER_SETTINGS = [f"torch._{x}{y}" for x in ("dynamo", "inductor") for y in ("", ".config")]
WITH_PYTHON = "run this script with python and PyTorch"
OWN_KERNEL = "put your CUDA or C code in a minifw.extension.Kernel"
OWN_ATTENTION = "call torch.nn.functional.scaled_dot_product_attention"
# What is known to need the real PyTorch, and what works instead.
ALTERNATIVES = {
    "torch.utils.cpp_extension": OWN_KERNEL,
    "torchvision": "use minifw.models.ResNet, and read images with Pillow and torch.from_numpy",
    "torchaudio": "read sound with soundfile and torch.from_numpy",
    "triton": OWN_KERNEL,
    "flash_attn": OWN_ATTENTION,
    "xformers": OWN_ATTENTION,
    "apex": "use torch.optim.AdamW and torch.nn.LayerNorm, which are fused already",
    **dict.fromkeys(["bitsandbytes", "deepspeed", "lightning", "pytorch_lightning"], WITH_PYTHON),
}
INSTEAD_OF_TRANSFORMERS = (
    "call minifw.models.GPT2.from_pretrained or minifw.models.Llama.from_pretrained"
)


class NeedsPyTorch(ModuleNotFoundError):
    """A library cannot run on minifw. A script that treats it as optional goes on without it."""

    def __init__(self, library: str, alternative: str = WITH_PYTHON) -> None:
        super().__init__(f"{library} needs the real PyTorch, so {alternative} instead.")


def _root() -> ModuleType:
    """minifw's names under PyTorch's version."""
    import minifw

    root = ModuleType("torch", minifw.__doc__)
    vars(root).update({name: getattr(minifw, name) for name in minifw.__all__})
    vars(root).update(
        __all__=minifw.__all__,
        __getattr__=lambda name: getattr(minifw, name),
        __path__=[],
        __spec__=ModuleSpec("torch", None, is_package=True),
        __version__=TORCH_VERSION,
        __file__=minifw.__file__,
        _minifw_alias=True,
    )
    for name in COMPILER_SETTINGS:
        parent, _, own = name.rpartition(".")
        settings = sys.modules[name] = ModuleType(name)
        settings.__path__ = []
        setattr(root if parent == "torch" else sys.modules[parent], own, settings)
    return root


class _Alias(importlib.abc.Loader):
    def __init__(self, target: str) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._target)


def _then(spec: ModuleSpec | None, amend: Callable[[Any], None]) -> ModuleSpec | None:
    """The same spec, whose module is amended once it has run."""
    loader: Any = spec and spec.loader

    def run_and_amend(module: ModuleType) -> None:
        type(loader).exec_module(loader, module)
        amend(module)

    if loader is not None:
        loader.exec_module = run_and_amend
    return spec


def _hide_from_transformers(import_utils: Any) -> None:
    """Its tokenizers then work, and its models stop with our sentence."""

    def refuse(obj: Any, backends: Any) -> None:
        if "torch" in str(backends):
            name = getattr(obj, "__name__", type(obj).__name__)
            raise NeedsPyTorch(f"transformers' {name}", INSTEAD_OF_TRANSFORMERS)
        usual(obj, backends)

    def is_torch_available() -> bool:
        return False

    usual, import_utils.requires_backends = import_utils.requires_backends, refuse
    import_utils.is_torch_available = is_torch_available
    import_utils.BACKENDS_MAPPING["torch"] = is_torch_available, "{0} needs the real PyTorch."


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in ALTERNATIVES and (name.startswith("torch.") or PathFinder.find_spec(name)):
            raise NeedsPyTorch(name, ALTERNATIVES[name])
        if name == "transformers.utils.import_utils":
            return _then(PathFinder.find_spec(name, path), _hide_from_transformers)
        if not name.startswith("torch."):
            return None
        own = name.replace("torch", "minifw", 1)
        if not _exists(own):
            raise ModuleNotFoundError(
                f"minifw, which stands in for PyTorch, lacks {name}.", name=name
            )
        return ModuleSpec(name, _Alias(own))


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is missing
        return False


class _InWorker:
    """Unpickling it calls `install`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


def install() -> None:
    if (present := sys.modules.get("torch")) is not None:
        if "_minifw_alias" in vars(present):
            return
        raise RuntimeError(
            "as_torch: PyTorch is imported already. Call it first; in a notebook, restart."
        )
    sys.modules["torch"] = _root()
    sys.meta_path.insert(0, _Finder())

    # A new worker unpickles these facts before it imports the script, and a fork server must not
    # import the script before that.
    usual = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: usual(name) | {"torch": _InWorker()}
    multiprocessing.set_forkserver_preload([])
