"""What decides a run's result: its sizes, optimizer and schedule. The recipe is nanoGPT's."""

from __future__ import annotations

import dataclasses
import functools
import math

from minifw import nn, optim

FINAL_LR_SHARE = 0.1
MAX_GRAD_NORM = 1.0


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Each field has a flag of its name, but --from sets `source`, whose model fills in a None."""

    preset: str
    layers: int | None
    heads: int | None
    width: int | None
    context: int
    batch_size: int
    dropout: float | None
    steps: int
    grad_accum: int = 1
    lr: float = 1e-3
    eval_every: int = 250
    seed: int = 0
    warm_up: int = 100
    eval_tokens: int = 200_000
    source: str | None = None
    tokenizer: str | None = None
    deterministic: bool = False

    def build_optimizer(self, model: nn.Module) -> optim.AdamW:
        groups = [
            {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        return optim.AdamW(groups, self.lr, betas=(0.9, 0.99))

    def learning_rate(self, step: int) -> float:
        """For a step counted from 1: a linear warm-up, then a cosine down to the final share."""
        if step <= self.warm_up:
            return self.lr * step / self.warm_up
        progress = (step - self.warm_up) / (self.steps - self.warm_up)
        height = (1 + math.cos(math.pi * progress)) / 2
        return self.lr * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * height)


_tuning = functools.partial(Recipe, layers=None, heads=None, width=None, dropout=None, lr=1e-4)

PRESETS = {
    "tiny": Recipe(
        "tiny", layers=4, heads=4, width=128, context=64, batch_size=12, dropout=0.0, steps=2000
    ),
    "char": Recipe(
        "char", layers=6, heads=6, width=384, context=256, batch_size=64, dropout=0.2, steps=5000
    ),
    "tune-small": _tuning(
        "tune-small",
        context=128,
        batch_size=4,
        steps=100,
        warm_up=10,
        eval_every=25,
        eval_tokens=4096,
    ),
    "tune": _tuning(
        "tune", context=512, batch_size=8, steps=300, warm_up=30, eval_every=50, eval_tokens=65_536
    ),
}
