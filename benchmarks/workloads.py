"""What is timed, and who competes. Imports no framework."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Workload:
    family: Literal["gpt", "llama"]
    layers: int
    heads: int
    width: int
    vocabulary: int
    batch: int
    length: int
    hidden: int | None = None  # the MLP's width, if not four times the model's
    bias: bool = False
    dropout: float = 0.0


@dataclass(frozen=True)
class ImageWorkload:
    family: Literal["resnet"]
    widths: tuple[int, ...]  # of the stages; each after the first halves the image
    blocks: int  # to a stage
    side: int
    classes: int
    batch: int


Sizes = Workload | ImageWorkload

WORKLOADS: dict[str, Sizes] = {
    "tiny": Workload("gpt", layers=4, heads=4, width=128, vocabulary=65, batch=12, length=64),
    "char": Workload(
        "gpt", layers=6, heads=6, width=384, vocabulary=65, batch=64, length=256, dropout=0.2
    ),
    "llama": Workload(
        "llama", layers=8, heads=8, width=512, vocabulary=32000, batch=32, length=512, hidden=1376
    ),
    "gpt2": Workload(
        "gpt", layers=12, heads=12, width=768, vocabulary=50304, batch=16, length=1024, bias=True
    ),
    # Sizes that nothing was tuned for.
    "odd": Workload("gpt", layers=5, heads=5, width=320, vocabulary=5001, batch=37, length=200),
    "resnet": ImageWorkload(
        "resnet", widths=(64, 128, 256, 512), blocks=2, side=32, classes=10, batch=512
    ),
}


def miniature(sizes: Sizes) -> Sizes:
    """The same kind of model, small enough for a test."""
    if isinstance(sizes, ImageWorkload):
        return replace(sizes, widths=(4, 8), blocks=1, side=6, batch=4)
    return replace(
        sizes, layers=1, heads=2, width=16, hidden=None, vocabulary=11, batch=2, length=8
    )


class Contender(NamedTuple):
    framework: Literal["minifw", "torch"]
    compiles: Literal["step", "model"] | None


CONTENDERS = {
    "minifw": Contender("minifw", "step"),
    # torch.compile(model) and fused AdamW, with the whole step captured in one CUDA graph.
    "rival": Contender("torch", "step"),
    # A compiled model that returns its logits too, in an eager loop that accumulates gradients.
    "minifw-model": Contender("minifw", "model"),
    "torch-model": Contender("torch", "model"),
    "minifw-eager": Contender("minifw", None),
    "torch-eager": Contender("torch", None),
}
PAIRS = {
    "step": ("minifw", "rival"),
    "model": ("minifw-model", "torch-model"),
    "eager": ("minifw-eager", "torch-eager"),
}
ACCUMULATION = 4  # batches to an update, where only the model is compiled
