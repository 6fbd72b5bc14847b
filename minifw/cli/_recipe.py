"""What decides a run's result: its sizes, optimizer and schedule. The recipe is nanoGPT's."""

from __future__ import annotations

import dataclasses
import math

from minifw import nn, optim
from minifw.core.device import device as Device
from minifw.models import GPT

WARM_UP_STEPS = 100
FINAL_LR_SHARE = 0.1
MAX_GRAD_NORM = 1.0


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Each field has a flag of the same name."""

    preset: str
    layers: int
    heads: int
    width: int
    context: int
    batch_size: int
    dropout: float
    steps: int
    grad_accum: int = 1
    lr: float = 1e-3
    eval_every: int = 250
    seed: int = 0

    def build_model(self, vocab_size: int, device: Device) -> GPT:
        return GPT(
            vocab_size,
            context=self.context,
            layers=self.layers,
            heads=self.heads,
            width=self.width,
            dropout=self.dropout,
            device=device,
        )

    def build_optimizer(self, model: nn.Module) -> optim.AdamW:
        groups = [
            {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        return optim.AdamW(groups, self.lr, betas=(0.9, 0.99))

    def learning_rate(self, step: int) -> float:
        """For a step counted from 1: a linear warm-up, then a cosine down to the final share."""
        if step <= WARM_UP_STEPS:
            return self.lr * step / WARM_UP_STEPS
        progress = (step - WARM_UP_STEPS) / (self.steps - WARM_UP_STEPS)
        height = (1 + math.cos(math.pi * progress)) / 2
        return self.lr * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * height)


PRESETS = {
    "tiny": Recipe(
        "tiny", layers=4, heads=4, width=128, context=64, batch_size=12, dropout=0.0, steps=2000
    ),
    "char": Recipe(
        "char", layers=6, heads=6, width=384, context=256, batch_size=64, dropout=0.2, steps=5000
    ),
}
