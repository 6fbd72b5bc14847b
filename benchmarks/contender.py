"""One contender on one workload. It lives in a process of its own, with one framework."""

import copy
import itertools
import math
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.models import MODELS, Tensor, WithLogits, fw, nn
from benchmarks.workloads import ACCUMULATION, Contender, ImageWorkload, Sizes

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


def build_optimizer(parameters: list[Tensor], *, capturable: bool) -> fw.optim.Optimizer:
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    return fw.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=True, capturable=capturable)


def build_step(model: nn.Module, device: str, *, capturable: bool) -> Step:
    parameters = list(model.parameters())
    optimizer = build_optimizer(parameters, capturable=capturable)

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad(set_to_none=True)
        with fw.autocast(device, dtype=fw.bfloat16, enabled=device == "cuda"):
            loss = model(inputs, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.detach()

    return step


def build_accumulating_step(model: nn.Module, device: str) -> Step:
    """One batch of an eager loop around the compiled model. Every few calls make an update."""
    parameters, compiled = list(model.parameters()), fw.compile(WithLogits(model))
    optimizer, calls = build_optimizer(parameters, capturable=False), itertools.count(1)

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        with fw.autocast(device, dtype=fw.bfloat16, enabled=device == "cuda"):
            _logits, loss = compiled(inputs, targets)
        (loss / ACCUMULATION).backward()
        if next(calls) % ACCUMULATION == 0:
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    return step


class Runner:
    """Its public methods are the requests that `benchmarks.run` makes."""

    def __init__(self, contender: Contender, sizes: Sizes, device: str) -> None:
        self.contender, self.sizes, self.device = contender, sizes, device
        self.on_gpu = device == "cuda"
        self.model = build_model(sizes)  # on the CPU, so all workers can do it at once
        self.calls_per_update = ACCUMULATION if contender.compiles == "model" else 1
        if contender.framework == "torch":
            fw.backends.cudnn.benchmark = True

    def free_bytes(self) -> int | None:
        """PyTorch only."""
        return fw.cuda.mem_get_info()[0] if self.on_gpu else None

    def choose_convolutions(self) -> None:
        """Have cuDNN time its algorithms now, on a quiet card. PyTorch keeps the choices."""
        step = build_step(copy.deepcopy(self.model).to(self.device), self.device, capturable=False)
        step(*build_batches(self.sizes, self.device)[0]).item()
        self._release_memory()

    def warm_up(self) -> dict[str, object]:
        started = time.perf_counter()
        batches = build_batches(self.sizes, self.device)
        self.first_batch, self.batches = batches[0], itertools.cycle(batches)
        model = self.model.to(self.device)
        is_torch, compiles = self.contender.framework == "torch", self.contender.compiles
        by_hand = is_torch and compiles == "step" and self.on_gpu
        if compiles == "model":
            self.step = build_accumulating_step(model, self.device)
        elif compiles is None:
            self.step = build_step(model, self.device, capturable=False)
        elif is_torch:
            self.step = build_step(fw.compile(model), self.device, capturable=by_hand)
        else:
            self.step = fw.compile(build_step(model, self.device, capturable=False))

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
        """Milliseconds per batch, over about `seconds`."""
        self._run(1)  # takes back the memory that was released
        steps = math.ceil(seconds / self._seconds_per_step(2))
        milliseconds = 1000 * self._seconds_per_step(steps) / self.calls_per_update
        self._release_memory()
        return milliseconds

    def peak_bytes(self) -> int | None:
        return fw.cuda.max_memory_allocated() if self.on_gpu else None

    def product_rate(self) -> float:
        """FLOP/s in the best of a few short bursts of large products: bfloat16 on a GPU."""
        size, dtype = (8192, fw.bfloat16) if self.on_gpu else (512, fw.float32)
        a, b = (fw.randn(size, size, dtype=dtype, device=self.device) for _ in range(2))

        def seconds_per_product(count: int) -> float:
            started = time.perf_counter()
            for _ in range(count):
                a @ b.t()
            if self.on_gpu:
                fw.cuda.synchronize()
            return (time.perf_counter() - started) / count

        return 2 * size**3 / min(seconds_per_product(8) for _ in range(4))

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
        for _ in range(steps * self.calls_per_update):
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
