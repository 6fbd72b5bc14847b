"""The training loop: the progress bar, validation, checkpoints, and stopping in good order."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

import minifw
from minifw.cli._errors import UserError
from minifw.cli._learner import Learner
from minifw.cli._run import Run, WeightsFile

GPU_STEPS_PER_READ = 25  # reading a loss waits for the GPU, which then idles until the next step


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds besides the learner's state."""

    step: int = 0
    metrics: list[dict[str, float]] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)  # since the last line of metrics
    seconds: float = 0.0  # that those steps took
    first_loss: float | None = None  # a pretrained model's validation loss before any step

    def best(self) -> dict[str, float]:
        return min(self.metrics, key=lambda line: line["val_loss"])


def _diverged(step: int) -> UserError:
    return UserError(
        f"the loss is no longer finite at step {step}, so training stopped and left any earlier "
        "checkpoint as it was; try a lower --lr."
    )


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Note Ctrl-C or SIGTERM instead of dying in mid-step. A second one is obeyed at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, previous[number])

    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    previous = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Loop:
    def __init__(self, learner: Learner, run: Run) -> None:
        self.learner, self.run = learner, run
        self.progress = Progress()
        if run.checkpoint.exists():
            checkpoint = run.load_checkpoint()
            learner.restore(checkpoint)
            self.progress = Progress(**checkpoint["progress"])
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None

    def validate_first(self) -> None:
        self.progress.first_loss = self.learner.validation_loss()
        print(f"step 0: validation loss {self.progress.first_loss:.4f}")

    def train(self, redraw: Callable[[], None]) -> int | None:
        """Train to the last step. If a signal comes first, save and return its number."""
        recipe, progress = self.learner.recipe, self.progress
        self.run.write_metrics(progress.metrics)
        if progress.metrics:
            redraw()
        # In a log file, each redrawing of the bar is kept.
        interval = 0.1 if sys.stderr.isatty() else 10
        bar = tqdm(total=recipe.steps, initial=progress.step, unit="step", mininterval=interval)
        with _stop_requests() as received, self._writer, bar:
            while progress.step < recipe.steps and not received:
                due = min(
                    recipe.steps, (progress.step // recipe.eval_every + 1) * recipe.eval_every
                )
                self._advance(due, received, bar)
                if progress.step == due:
                    self._validate(bar)
                if progress.step == due or received:
                    self._save(redraw)
                elif self._writing is not None and self._writing.done():
                    self._finish_writing()
            self._finish_writing()
        return received[0] if received else None

    def _advance(self, due: int, received: list[int], bar: Any) -> None:
        """Take a few steps, and then read their losses."""
        learner, recipe, progress = self.learner, self.learner.recipe, self.progress
        stride = GPU_STEPS_PER_READ if learner.device.type == "cuda" else 1
        started, unread = time.perf_counter(), []
        for step in range(progress.step + 1, min(progress.step + stride, due) + 1):
            unread.append(learner.take_step(step))
            if received:
                break
        for losses in unread:
            progress.step += 1
            progress.losses.append(sum(loss.item() for loss in losses) / len(losses))
            if not math.isfinite(progress.losses[-1]):
                raise _diverged(progress.step)
        seconds = time.perf_counter() - started
        progress.seconds += seconds
        speed = len(unread) * recipe.grad_accum * recipe.batch_size * recipe.context / seconds
        bar.set_postfix_str(f"loss {progress.losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
        bar.update(len(unread))

    def _validate(self, bar: Any) -> None:
        progress = self.progress
        line = {
            "step": progress.step,
            "train_loss": statistics.fmean(progress.losses),
            "val_loss": self.learner.validation_loss(),
            "ms_per_step": round(1000 * progress.seconds / len(progress.losses), 3),
        }
        if not math.isfinite(line["val_loss"]):
            raise _diverged(progress.step)
        progress.metrics.append(line)
        progress.losses, progress.seconds = [], 0.0
        summary = "step {step}: train loss {train_loss:.4f}, validation loss {val_loss:.4f}"
        bar.write(summary.format(**line))

    def _save(self, redraw: Callable[[], None]) -> None:
        """Copy the state to the host, and write it while training goes on."""
        self._finish_writing()
        progress = self.progress
        is_best = bool(progress.metrics) and progress.best()["step"] == progress.step
        checkpoint = {**self.learner.snapshot(), "progress": dataclasses.asdict(progress)}
        best = self.run.best_file(self.learner.model, checkpoint["model"]) if is_best else None
        self._writing = self._writer.submit(self._write, checkpoint, best, redraw)

    def _write(
        self, checkpoint: dict[str, Any], best: WeightsFile | None, redraw: Callable[[], None]
    ) -> None:
        weights, progress = checkpoint["model"], checkpoint["progress"]
        if not all(np.isfinite(weight.numpy()).all() for weight in weights.values()):
            raise _diverged(progress["step"])
        # In this order, no file claims more than the ones before it hold, wherever a kill falls.
        if best is not None:
            minifw.save(*best)
        minifw.save(checkpoint, self.run.checkpoint)
        self.run.write_metrics(progress["metrics"])
        if progress["metrics"]:
            redraw()

    def _finish_writing(self) -> None:
        """Wait for the last checkpoint, and raise what went wrong with it."""
        if self._writing is not None:
            self._writing.result()
            self._writing = None
