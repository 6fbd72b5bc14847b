"""The training loop: the progress bar, validation, checkpoints, and stopping in good order."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

import minifw
from minifw.cli._errors import UserError
from minifw.cli._learner import Learner
from minifw.cli._run import Run, WeightsFile, belonging_to_the_run
from minifw.cli._stopping import stop_requests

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

    def is_validated_at(self, step: int) -> bool:
        return self.step == step and not self.losses

    def is_at_best(self) -> bool:
        return bool(self.metrics) and self.best()["step"] == self.step


def _diverged(step: int) -> UserError:
    return UserError(
        f"the loss is no longer finite at step {step}, so training stopped and left any earlier "
        "checkpoint as it was; try a lower --lr."
    )


class Loop:
    def __init__(self, learner: Learner, run: Run) -> None:
        self.learner, self.run, self.team = learner, run, learner.team
        self.progress = Progress()
        if run.checkpoint.exists():
            checkpoint = run.load_checkpoint()
            with belonging_to_the_run(run.checkpoint):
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
        # A kill may have come between the checkpoint and the files that follow from it.
        if self.team.leads:
            self._write_results(self._best_file(), progress.metrics, redraw)
        # In a log file, each redrawing of the bar is kept.
        interval, stopped_by = 0.1 if sys.stderr.isatty() else 10, None
        with (
            stop_requests() as requests,
            self._writer,
            tqdm(
                total=recipe.steps,
                initial=progress.step,
                unit="step",
                mininterval=interval,
                disable=not self.team.leads,
            ) as bar,
        ):
            while not progress.is_validated_at(recipe.steps) and stopped_by is None:
                due = min(
                    recipe.steps, (progress.step // recipe.eval_every + 1) * recipe.eval_every
                )
                if progress.step < due:  # else --steps has ended a stopped run where it stood
                    stopped_by = self._advance(due, requests, bar)
                if progress.step == due:
                    self._validate(bar)
                if self.team.leads and (progress.step == due or stopped_by is not None):
                    self._save(redraw)
                elif self._writing is not None and self._writing.done():
                    self._finish_writing()
            self._finish_writing()
            self.team.gather("the end of training", None)  # a rank's exit may end the others
        return stopped_by

    def _reason_to_stop(self, requests: list[int]) -> int | None:
        """The one look at the requests, after each step. Each stop is thus followed by a save."""
        everyone = self.team.gather("the end of a step", requests[:1])
        return next(itertools.chain.from_iterable(everyone), None)

    def _advance(self, due: int, requests: list[int], bar: Any) -> int | None:
        """Take a few steps, and then read their losses. Returns the signal to stop for, if any."""
        learner, recipe, progress = self.learner, self.learner.recipe, self.progress
        stride = GPU_STEPS_PER_READ if learner.device.type == "cuda" else 1
        started, unread = time.perf_counter(), []
        for step in range(progress.step + 1, min(progress.step + stride, due) + 1):
            unread.append(learner.take_step(step))
            if (stopped_by := self._reason_to_stop(requests)) is not None:
                break
        for loss in learner.read_losses(unread):
            progress.step += 1
            progress.losses.append(loss)
            if not math.isfinite(progress.losses[-1]):
                raise _diverged(progress.step)
        seconds = time.perf_counter() - started
        progress.seconds += seconds
        speed = len(unread) * recipe.grad_accum * recipe.batch_size * recipe.context / seconds
        bar.set_postfix_str(f"loss {progress.losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
        bar.update(len(unread))
        return stopped_by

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

    def _best_file(self, weights: dict[str, minifw.Tensor] | None = None) -> WeightsFile | None:
        """The present weights, or this copy of them, if they are the best so far."""
        if not self.progress.is_at_best():
            return None
        return self.run.best_file(self.learner.model, weights or self.learner.snapshot()["model"])

    def _save(self, redraw: Callable[[], None]) -> None:
        """Copy the state to the host, and write it while training goes on."""
        self._finish_writing()
        checkpoint = {**self.learner.snapshot(), "progress": dataclasses.asdict(self.progress)}
        best = self._best_file(checkpoint["model"])
        self._writing = self._writer.submit(self._write, checkpoint, best, redraw)

    def _write(
        self, checkpoint: dict[str, Any], best: WeightsFile | None, redraw: Callable[[], None]
    ) -> None:
        weights, progress = checkpoint["model"], checkpoint["progress"]
        if not all(np.isfinite(weight.numpy()).all() for weight in weights.values()):
            raise _diverged(progress["step"])
        try:
            minifw.save(checkpoint, self.run.checkpoint)  # first, since the rest follows from it
            self._write_results(best, progress["metrics"], redraw)
        except OSError as error:
            raise UserError(
                f"cannot save step {progress['step']} in {self.run.folder}: "
                f"{error.strerror or error}; once that is mended, --resume goes on from the last "
                "checkpoint."
            ) from None

    def _write_results(
        self, best: WeightsFile | None, metrics: list[dict[str, float]], redraw: Callable[[], None]
    ) -> None:
        if best is not None:
            minifw.save(*best)
        self.run.write_metrics(metrics)
        if metrics:
            redraw()

    def _finish_writing(self) -> None:
        """Wait for the last checkpoint, and raise what went wrong with it."""
        if self._writing is not None:
            self._writing.result()
            self._writing = None
