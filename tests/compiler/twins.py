"""Running one scenario eagerly and compiled, and checking that replays really happened."""

import re
import warnings

import numpy as np

import minifw
from minifw import nn
from tests.oracle import assert_close, make, normal


def randn(*shape, device="cpu", seed=0, requires_grad=False):
    return make(minifw, normal(*shape, seed=seed), device, requires_grad)


def mlp(device="cpu", dropout=0.0):
    layers = nn.Linear(8, 8), nn.GELU(), nn.Dropout(dropout), nn.Linear(8, 8)
    return nn.Sequential(*layers).to(device)


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def counts(compiled):
    """Its traces, and its calls that were not replays."""
    found = re.search(r"(\d+) traces, (\d+) eager calls", compiled.explain())
    return int(found[1]), int(found[2])


def frozen(value):
    """A copy that later writes cannot change."""
    if isinstance(value, minifw.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, dict):
        value = list(value.items())
    return list(map(frozen, value)) if isinstance(value, list | tuple) else value


def assert_same(actual, expected, **closeness):
    if isinstance(expected, minifw.Tensor):
        assert actual.requires_grad == expected.requires_grad
        assert_close(actual, expected, **closeness)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, **closeness)
    else:
        assert actual == expected


def _run(scenario, compile):
    minifw.manual_seed(0)
    np.random.seed(0)
    return list(map(frozen, scenario(compile)))


def check(scenario, *, traces=None, eager_calls=0, warns=None, **closeness):
    """`scenario(compile)` must yield the same as it does when `compile` changes nothing.

    It must warn as in `warns`, or else not at all and replay all but `eager_calls` of its calls.
    Returns the first function that it compiled.
    """
    compiled = []

    def compile(function, **options):
        compiled.append(minifw.compile(function, **options))
        return compiled[-1]

    expected = _run(scenario, lambda function, **options: function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = _run(scenario, compile)
    assert expected
    assert_same(actual, expected, **closeness)
    messages = [str(x.message) for x in caught if "minifw.compile" in str(x.message)]
    report = "\n".join(function.explain().partition("Passes")[0] for function in compiled)
    if warns is not None:
        assert any(re.search(warns, message) for message in messages), (messages, report)
        return compiled[0]
    assert not messages, messages
    traced, eager = map(sum, zip(*map(counts, compiled), strict=True))
    assert eager == eager_calls, report
    assert traced == traces if traces is not None else traced > 0, report
    return compiled[0]
