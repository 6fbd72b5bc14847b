"""Schedules against PyTorch's, and with compiled steps."""

import copy

import pytest
import torch

import minifw
from minifw import nn, optim
from tests.oracle import assert_close, make, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*scheduler.step")


def users(s, optimizer, **options):
    class InverseRoot(s._LRScheduler):
        def get_lr(self):
            return [base / (self.last_epoch + self._step_count) ** 0.5 for base in self.base_lrs]

    return InverseRoot(optimizer, **options)


def warm_then_cosine(s, o):
    parts = [s.LinearLR(o, 0.1, total_iters=3), s.ConstantLR(o, 0.5, 2), s.CosineAnnealingLR(o, 6)]
    return s.SequentialLR(o, parts, [3, 6])


SIMPLE = {
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: n % 3], **k),
    "step": lambda s, o, **k: s.StepLR(o, 3, 0.5, **k),
    "multi_step": lambda s, o, **k: s.MultiStepLR(o, [0, 2, 5, 5], 0.5, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, 0.2, 0.9, 7, **k),
    "linear_to_zero": lambda s, o, **k: s.LinearLR(o, 1.0, 0.0, 7, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.25, 7, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 3, 0.001, **k),
    "one_cycle": lambda s, o, **k: s.OneCycleLR(o, [1.0, 0.5], 14, **k),
    "three_phases": lambda s, o, **k: s.OneCycleLR(
        o, 1.0, epochs=7, steps_per_epoch=2, anneal_strategy="linear", three_phase=True, **k
    ),
    "users": users,
}
SCHEDULES = SIMPLE | {
    "sequential": warm_then_cosine,
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=1, min_lr=0.02),
    "plateau_max": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 0, 0.6, "abs", min_lr=[0, 0.1]),
}
METRICS = [3, 2, 2, 2.5, 2, 4, 1, 1, 1, float("nan"), 1, 5]


def start(library, schedule, name="SGD"):
    groups = [{"params": [library.ones(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.3)]
    optimizer = getattr(library.optim, name)(groups)
    return optimizer, SCHEDULES[schedule](library.optim.lr_scheduler, optimizer)


def history(scheduler, steps, *arguments):
    seen = []
    for index in steps:
        for group in scheduler.optimizer.param_groups:
            seen += [group["lr"], group.get("momentum", 0), *group.get("betas", ())]
        scheduler.step(*([METRICS[index]] if hasattr(scheduler, "patience") else arguments))
        seen += [*scheduler.get_last_lr(), scheduler.last_epoch]
    return seen


def approx(values):
    return pytest.approx(values, rel=1e-12, abs=1e-15)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rates_are_pytorchs(schedule, name):
    ours, theirs = (history(start(x, schedule, name)[1], range(12)) for x in (minifw, torch))
    assert ours == approx(theirs)


@pytest.mark.parametrize(("source", "target"), [(torch, minifw), (minifw, torch)])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_continues_in_the_other_library(schedule, source, target):
    optimizer, scheduler = start(source, schedule)
    history(scheduler, range(4))
    new_optimizer, new_scheduler = start(target, schedule)
    new_optimizer.load_state_dict(optimizer.state_dict())
    new_scheduler.load_state_dict(copy.deepcopy(scheduler.state_dict()))
    assert history(new_scheduler, range(4, 12)) == approx(history(scheduler, range(4, 12)))


@pytest.mark.parametrize("schedule", SIMPLE)
def test_resuming_by_last_epoch_jumping_and_chaining(schedule):
    def run(library):
        optimizer, scheduler = start(library, schedule)
        history(scheduler, range(4))
        resumed = SIMPLE[schedule](library.optim.lr_scheduler, optimizer, last_epoch=3)
        seen = history(resumed, range(2)) + history(resumed, range(1), 4)
        library.optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step()
        return seen + history(resumed, range(4))

    assert run(minifw) == approx(run(torch))


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda s, o: s.StepLR([o], 1), TypeError),
        (lambda s, o: s.StepLR(o, 1, last_epoch=3), KeyError),
        (lambda s, o: s.LambdaLR(o, [abs, abs]), ValueError),
        (lambda s, o: s.LinearLR(o, 0), ValueError),
        (lambda s, o: s.SequentialLR(o, [s.LinearLR(o)], [1]), ValueError),
        (lambda s, o: s.OneCycleLR(o, 1), ValueError),
        (lambda s, o: history(s.OneCycleLR(o, 1, 5), range(6)), ValueError),
        (lambda s, o: s.ReduceLROnPlateau(o, "least"), ValueError),
    ],
)
def test_misuse_raises_as_in_pytorch(misuse, error):
    for library in (minifw, torch):
        with pytest.raises(error):
            misuse(library.optim.lr_scheduler, library.optim.SGD([library.ones(1)]))


def train(wrap, device, name, schedule, where):
    weights = [nn.Parameter(make(minifw, normal(4, seed=seed), device)) for seed in range(2)]
    optimizer = getattr(optim, name)([{"params": [x]} for x in weights], lr=0.1)
    scheduler = SCHEDULES[schedule](optim.lr_scheduler, optimizer)

    @wrap
    def step():
        optimizer.zero_grad()
        # A gentle slope: on a steep one, SGD at a rate of 1 is chaotic and magnifies rounding.
        (weights[0] * weights[1] / 8).sin().sum().backward()
        if where == "before":
            scheduler.step()
        optimizer.step()
        if where == "after":
            scheduler.step()

    for _ in range(8):
        step()
        if where == "outside":
            scheduler.step()
    return step, minifw.cat(weights), scheduler.state_dict()


@pytest.mark.parametrize("where", ["outside", "before", "after"])
@pytest.mark.parametrize(
    ("name", "schedule"),
    [("SGD", "one_cycle"), ("AdamW", "one_cycle"), ("AdamW", "sequential"), ("SGD", "users")],
)
def test_a_compiled_step_gives_the_eager_results(name, schedule, where, device):
    _, *expected = train(lambda function: function, device, name, schedule, where)
    step, weights, state = train(minifw.compile, device, name, schedule, where)
    assert_close(weights, expected[0])
    assert state == expected[1]
    assert "1 traces, 0 eager calls" in step.explain()


@pytest.mark.parametrize(
    "read",
    [
        lambda s: s.last_epoch,
        lambda s: s.get_last_lr()[0],
        lambda s: s.get_lr()[0],
        lambda s: s.optimizer.param_groups[0]["lr"],
    ],
)
@pytest.mark.filterwarnings("ignore:minifw.compile")
def test_a_step_that_reads_its_schedule_gives_the_eager_results(read):
    def run(wrap):
        _, scheduler = start(minifw, "constant")

        @wrap
        def step(x):
            scheduler.step()
            return x * read(scheduler)

        return [step(minifw.ones(())).item() for _ in range(9)]

    assert run(minifw.compile) == run(lambda function: function)
