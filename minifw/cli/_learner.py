"""A model with its optimizer and data: one step, one validation, and the state to save."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import minifw
from minifw import Tensor, nn, optim
from minifw.cli._corpus import IGNORED, Corpus
from minifw.cli._devices import uses_bfloat16
from minifw.cli._recipe import MAX_GRAD_NORM, Recipe
from minifw.cli._team import Team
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
    model: nn.Module,
    optimizer: optim.Optimizer,
    device: Device,
    batches_per_step: int,
    weight: float,
) -> Callable[[Sequence[Batch]], list[Tensor]]:
    """A function that makes one update from its batches, and returns the loss of each.

    `weight` makes up for a share of the batch that is larger or smaller than other ranks'.
    """
    loss_of, parameters = _loss_function(model, device, "mean"), list(model.parameters())

    no_sync = getattr(model, "no_sync", contextlib.nullcontext)
    divisor = batches_per_step / weight

    def accumulate(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = loss_of(inputs, targets)
        (loss if divisor == 1 else loss / divisor).backward()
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
        with no_sync():
            losses = [compiled_accumulate(*batch) for batch in batches[:-1]]
        losses.append(compiled_accumulate(*batches[-1]))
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
    """Ranks share out each batch, so a run is the same with any number of them, but for dropout."""

    def __init__(self, recipe: Recipe, corpus: Corpus, model: Decoder, team: Team) -> None:
        self.recipe, self.corpus, self.model, self.team = recipe, corpus, model.train(), team
        self.device = device = model.tokens.weight.device
        self.optimizer = recipe.build_optimizer(self.model)
        self._own = slice(team.rank, None, team.size)
        self._share = len(range(recipe.batch_size)[self._own]) / recipe.batch_size
        trained = nn.parallel.DistributedDataParallel(model) if team.size > 1 else model
        weight = self._share * team.size
        self._step = _compile_step(trained, self.optimizer, device, recipe.grad_accum, weight)
        self._total_loss = minifw.compile(_loss_function(self.model, device, "sum"))
        inputs, targets = corpus.validation_batches(
            -(-recipe.batch_size // team.size), recipe.context, recipe.eval_tokens
        )
        self._held_out = list(map(self._on_device, inputs[self._own], targets[self._own]))
        self._held_out_count = int((targets != IGNORED).sum())
        self._draw_apart(minifw.get_rng_state())

    def _draw_apart(self, leaders_state: Tensor) -> None:
        """Each rank's dropout has a seed of its own, and all have made equally many draws."""
        seed_and_calls = leaders_state.numpy().view("<u8") + np.array(
            [self.team.rank << 32, 0], "<u8"
        )
        minifw.set_rng_state(minifw.from_numpy(seed_and_calls.view(np.uint8)))

    def _on_device(self, inputs: Any, targets: Any) -> Batch:
        return minifw.tensor(inputs, device=self.device), minifw.tensor(targets, device=self.device)

    def take_step(self, step: int) -> list[Tensor]:
        """The losses stay on the device, since reading one would wait for it."""
        recipe = self.recipe
        for group in self.optimizer.param_groups:
            group["lr"] = recipe.learning_rate(step)
        random = np.random.default_rng([recipe.seed, step])  # so resuming needs no state for it
        batches = []
        for _ in range(recipe.grad_accum):
            inputs, targets = self.corpus.training_batch(random, recipe.batch_size, recipe.context)
            batches.append(self._on_device(inputs[self._own], targets[self._own]))
        return self._step(batches)

    def read_losses(self, steps: Sequence[Sequence[Tensor]]) -> list[float]:
        """Each step's loss over all its batches and ranks."""
        own = [self._share * sum(x.item() for x in losses) / len(losses) for losses in steps]
        return list(map(sum, zip(*self.team.gather("the losses", own), strict=True)))

    def validation_loss(self) -> float:
        self.model.eval()
        with minifw.no_grad():
            totals = [self._total_loss(*batch) for batch in self._held_out]
        self.model.train()
        own = math.fsum(total.item() for total in totals)
        return math.fsum(self.team.gather("validation", own)) / self._held_out_count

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
        self._draw_apart(snapshot["generator"])
