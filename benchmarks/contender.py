"""One contender on one workload. It lives in a process of its own, with one framework."""

import itertools
import math
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.models import MODELS, Tensor, fw, nn
from benchmarks.workloads import Contender, ImageWorkload, Sizes

Step = Callable[[Tensor, Tensor], Tensor]

BATCHES = 4
STEPS_BEFORE_CAPTURE = 3
WARM_UP_STEPS = 8


def build_model(sizes: Sizes) -> nn.Module:
    """The weights come from NumPy, so every contender starts from the same ones."""
    random = np.random.default_rng(0)
    model = MODELS[sizes.family](sizes)
    with fw.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            if parameter.dim() >= 2:
                values = 0.02 * random.standard_normal(tuple(parameter.shape), np.float32)
                parameter.copy_(fw.from_numpy(values))
            elif name.endswith("bias"):
                parameter.zero_()
    return model


def build_images(sizes: ImageWorkload, device: str) -> list[tuple[Tensor, Tensor]]:
    """Noise in channels-last order, with random labels."""
    random = np.random.default_rng(1)
    pixels = random.standard_normal((BATCHES, sizes.batch, sizes.side, sizes.side, 3), np.float32)
    labels = random.integers(sizes.classes, size=(BATCHES, sizes.batch))
    return [
        (fw.tensor(x, device=device).permute(0, 3, 1, 2), fw.tensor(y, device=device))
        for x, y in zip(pixels, labels, strict=True)
    ]


def build_batches(sizes: Sizes, device: str) -> list[tuple[Tensor, Tensor]]:
    if isinstance(sizes, ImageWorkload):
        return build_images(sizes, device)
    shape = BATCHES, 2, sizes.batch, sizes.length
    tokens = np.random.default_rng(1).integers(sizes.vocabulary, size=shape)
    return [(fw.tensor(x, device=device), fw.tensor(y, device=device)) for x, y in tokens]


def build_step(model: nn.Module, device: str, *, capturable: bool) -> Step:
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = fw.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=True, capturable=capturable)

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad(set_to_none=True)
        with fw.autocast(device, dtype=fw.bfloat16, enabled=device == "cuda"):
            loss = model(inputs, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.detach()

    return step


class Runner:
    """Its public methods are the requests that `benchmarks.run` makes."""

    def __init__(self, contender: Contender, sizes: Sizes, device: str) -> None:
        self.contender, self.sizes, self.device = contender, sizes, device
        self.on_gpu = device == "cuda"
        self.model = build_model(sizes)  # on the CPU, so all workers can do it at once

    def warm_up(self) -> dict[str, object]:
        started = time.perf_counter()
        batches = build_batches(self.sizes, self.device)
        self.first_batch, self.batches = batches[0], itertools.cycle(batches)
        model = self.model.to(self.device)
        is_torch, compiled = self.contender.framework == "torch", self.contender.compiled
        by_hand = is_torch and compiled and self.on_gpu
        if is_torch:
            fw.backends.cudnn.benchmark = True
        if is_torch and compiled:
            model = fw.compile(model)
        self.step = build_step(model, self.device, capturable=by_hand)
        if compiled and not is_torch:
            self.step = fw.compile(self.step)

        if by_hand:
            self._capture(model)
        else:
            self._run(STEPS_BEFORE_CAPTURE)
            if self.on_gpu:
                fw.cuda.reset_peak_memory_stats()  # forget the scratch memory of tuning
        loss = self._run(WARM_UP_STEPS - STEPS_BEFORE_CAPTURE).item()
        self._release_memory()
        if not is_torch and "torch" in sys.modules:
            print("warning: minifw's process has imported PyTorch", file=sys.stderr)
        return {
            "loss": loss,
            "seconds": time.perf_counter() - started,
            "version": f"{fw.__name__} {fw.__version__}",
            "card": fw.cuda.get_device_name() if self.on_gpu else None,
        }

    def time_round(self, seconds: float) -> float:
        """Milliseconds per step, over about `seconds`."""
        self._run(1)  # takes back the memory that was released
        steps = math.ceil(seconds / self._seconds_per_step(2))
        milliseconds = 1000 * self._seconds_per_step(steps)
        self._release_memory()
        return milliseconds

    def peak_bytes(self) -> int | None:
        return fw.cuda.max_memory_allocated() if self.on_gpu else None

    def _capture(self, model: nn.Module) -> None:
        """Warm up on a side stream, then record the whole step in one PyTorch CUDA graph."""
        step, stream, graph = self.step, fw.cuda.Stream(), fw.cuda.CUDAGraph()
        static_inputs, static_targets = map(fw.zeros_like, self.first_batch)

        def fill(inputs: Tensor, targets: Tensor) -> None:
            static_inputs.copy_(inputs)
            static_targets.copy_(targets)

        stream.wait_stream(fw.cuda.current_stream())
        with fw.cuda.stream(stream):
            for _ in range(STEPS_BEFORE_CAPTURE):
                fill(*next(self.batches))
                step(static_inputs, static_targets)
        fw.cuda.current_stream().wait_stream(stream)
        fw.cuda.synchronize()
        model.zero_grad(set_to_none=True)
        # A replay allocates nothing, so the graph's pool shows only in the peak of its capture.
        fw.cuda.reset_peak_memory_stats()
        with fw.cuda.graph(graph, stream=stream):
            static_loss = step(static_inputs, static_targets)

        def replay(inputs: Tensor, targets: Tensor) -> Tensor:
            fill(inputs, targets)
            graph.replay()
            return static_loss

        # The graph holds only addresses. The step keeps the weights and the optimizer alive.
        self.captured_step, self.step = step, replay

    def _run(self, steps: int) -> Tensor:
        for _ in range(steps):
            loss = self.step(*next(self.batches))
        if self.on_gpu:
            fw.cuda.synchronize()
        return loss

    def _seconds_per_step(self, steps: int) -> float:
        started = time.perf_counter()
        self._run(steps)
        return (time.perf_counter() - started) / steps

    def _release_memory(self) -> None:
        """Idle contenders share the card, and their cached blocks together would overfill it."""
        if self.on_gpu:
            fw.cuda.empty_cache()
