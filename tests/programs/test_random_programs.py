"""PyTorch, eager minifw and compiled minifw agree on random programs.

For a long run, with a census: `MINIFW_PROGRAMS=10000 pytest tests/programs -s --device cpu`.
`MINIFW_SEED` chooses other programs.
"""

import os
from collections import Counter

import hypothesis

from tests.programs.grammar import FAMILIES
from tests.programs.judging import check
from tests.programs.running import Given, Program
from tests.programs.writer import SIZES, WIDE_SIZES, programs

QUICK = {"cpu": 80, "simulator": 3, "cuda": 25}  # on CUDA, each program builds its own kernels
ENOUGH_FOR_A_CENSUS = 80


def test_random_programs_agree(device, request):
    asked = os.environ.get("MINIFW_PROGRAMS")
    count = int(asked or QUICK[request.node.callspec.params["device"]])
    facts, templates, sources = Counter(), Counter(), set()

    @hypothesis.seed(int(os.environ.get("MINIFW_SEED", "0")))
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(SIZES + WIDE_SIZES if asked else SIZES))
    def agree(program):
        facts.update(["agree", *check(program, device)])
        templates.update(program.templates)
        sources.add(hash(repr(program)))

    agree()
    grammar = {template for family in FAMILIES.values() for template in family}
    print(f"\nOn {device}, {len(sources)} different programs of {templates.total()} lines:")
    print(*(f"{number:8} {fact}" for fact, number in facts.most_common()), sep="\n")
    print(f"They use {len(templates)} of {len(grammar)} kinds of line. Lines by family:")
    for name, family in FAMILIES.items():
        print(f"{sum(map(templates.__getitem__, set(family))):8} {name}")

    if count >= ENOUGH_FOR_A_CENSUS:
        assert len(sources) > 0.9 * count and len(templates) > 0.7 * len(grammar)
        assert facts["had a gradient that is not zero"] > 0.7 * count
        assert facts["were replayed"] > 0.6 * count


def test_a_constant_channel_gives_its_gain_no_gradient(device):
    """The judge must find exactly 0 too, which PyTorch's own kernel does not."""
    givens = [
        Given("gain", (2,), "float64", history="leaf"),
        Given("level", (2,), "float64"),
        Given("up", (6528, 2), "float64"),
    ]
    lines = [
        "y = batch_norm(level.repeat(6528, 1), None, None, gain, None, True, 0, 1)",
        "return [(y * up).sum()]",
    ]
    facts = check(Program(givens, lines, [], "float64"), device)
    assert "ran to the end" in facts and "had a gradient that is not zero" not in facts
