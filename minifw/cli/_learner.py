"""A model with its optimizer and data: one step, one validation, and the state to save."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import minifw
from minifw import Tensor, nn, optim
from minifw.cli._corpus import IGNORED, Corpus
from minifw.cli._devices import uses_bfloat16
from minifw.cli._recipe import MAX_GRAD_NORM, Recipe
from minifw.core.device import device as Device
from minifw.models._decoder import Decoder
from minifw.nn import functional as F

Batch = tuple[Tensor, Tensor]

# `compile` guards all that a function can reach by name, so these closures are made where they
# see the model and the optimizer, and nothing that changes from step to step.


def _loss_function(model: nn.Module, device: Device, reduction: str) -> Callable[..., Tensor]:
    kind, mixed = device.type, uses_bfloat16(device)

    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        with minifw.autocast(kind, minifw.bfloat16, enabled=mixed):
            logits = model(inputs)
            rows = logits.view(-1, logits.size(-1))
            return F.cross_entropy(rows, targets.view(-1), reduction=reduction)

    return loss_of


def _compile_step(
    model: nn.Module, optimizer: optim.Optimizer, device: Device, batches_per_step: int
) -> Callable[[Sequence[Batch]], list[Tensor]]:
    """A function that makes one update from its batches, and returns the loss of each."""
    loss_of, parameters = _loss_function(model, device, "mean"), list(model.parameters())

    def accumulate(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = loss_of(inputs, targets)
        (loss if batches_per_step == 1 else loss / batches_per_step).backward()
        return loss.detach()

    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()

    def whole_step(inputs: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = accumulate(inputs, targets)
        update()
        return loss

    if batches_per_step == 1:
        compiled_step = minifw.compile(whole_step)
        return lambda batches: [compiled_step(*batches[0])]

    # In parts, so that the trace does not grow with the number of batches.
    compiled_accumulate, compiled_update = minifw.compile(accumulate), minifw.compile(update)

    def step_in_parts(batches: Sequence[Batch]) -> list[Tensor]:
        optimizer.zero_grad()
        losses = [compiled_accumulate(*batch) for batch in batches]
        compiled_update()
        return losses

    return step_in_parts


def _on_host(value: Any, copies: dict[int, Tensor]) -> Any:
    """A state dict whose tensors are private copies on the CPU, with their ties kept."""
    if isinstance(value, dict):
        return {key: _on_host(item, copies) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    if id(value) not in copies:
        array = value.numpy(force=True)
        copies[id(value)] = minifw.from_numpy(array if value.is_cuda else array.copy())
    return copies[id(value)]


class Learner:
    def __init__(self, recipe: Recipe, corpus: Corpus, model: Decoder) -> None:
        self.recipe, self.corpus, self.model = recipe, corpus, model.train()
        self.device = device = model.tokens.weight.device
        self.optimizer = recipe.build_optimizer(self.model)
        self._step = _compile_step(self.model, self.optimizer, device, recipe.grad_accum)
        self._total_loss = minifw.compile(_loss_function(self.model, device, "sum"))
        inputs, targets = corpus.validation_batches(
            recipe.batch_size, recipe.context, recipe.eval_tokens
        )
        self._held_out = [self._on_device(*batch) for batch in zip(inputs, targets, strict=True)]
        self._held_out_count = int((targets != IGNORED).sum())

    def _on_device(self, inputs: Any, targets: Any) -> Batch:
        return minifw.tensor(inputs, device=self.device), minifw.tensor(targets, device=self.device)

    def take_step(self, step: int) -> list[Tensor]:
        """The losses stay on the device, since reading one would wait for it."""
        recipe = self.recipe
        for group in self.optimizer.param_groups:
            group["lr"] = recipe.learning_rate(step)
        random = np.random.default_rng([recipe.seed, step])  # so resuming needs no state for it
        batches = [
            self._on_device(*self.corpus.training_batch(random, recipe.batch_size, recipe.context))
            for _ in range(recipe.grad_accum)
        ]
        return self._step(batches)

    def validation_loss(self) -> float:
        self.model.eval()
        with minifw.no_grad():
            totals = [self._total_loss(*batch) for batch in self._held_out]
        self.model.train()
        return math.fsum(total.item() for total in totals) / self._held_out_count

    def snapshot(self) -> dict[str, Any]:
        """The state in host memory, which further steps leave alone."""
        state = {
            "model": self.model.state_dict(keep_vars=True),
            "optimizer": self.optimizer.state_dict(),
            "generator": minifw.get_rng_state(),
        }
        return dict(_on_host(state, {}))

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.model.load_state_dict(snapshot["model"])
        self.optimizer.load_state_dict(snapshot["optimizer"])
        minifw.set_rng_state(snapshot["generator"])
