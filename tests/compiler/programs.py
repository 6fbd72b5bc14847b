"""Seeded random programs of views, writes, casts, broadcasts, reductions and layers.

Run more of them with `python -m tests.compiler.programs FIRST_SEED COUNT [cuda]`.
"""

import random
import sys
import warnings

import numpy as np

import minifw
from minifw.nn import functional as F
from tests.compiler.twins import counts, randn
from tests.oracle import values

SIZE = 8
# Each line makes a SIZE x SIZE value from earlier ones, `a`, `b` and `c`, and from the weights.
VIEWS = [
    "{a}.t()",
    "{a}.reshape(-1).view(8, 8)",
    "{a}[1].expand(8, 8)",
    "{a}[:, 2:3].expand(8, 8)",
    "{a}.detach()",
    "{a}.data",
]
ARITHMETIC = [
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "{a} - {b}[0]",
    "{a} * 0.3",
    "{a}.sigmoid()",
    "{a} + bias",
    "minifw.where(mask, {a}, {b})",
    "{a}.sum(0) * 0.1 + {b}",
    "{a}.mean(1, True) - {b}",
    "{a}.clone()",
    "{a}.contiguous()",
    "minifw.cat([{a}[:, :4] * 2, {b}[:, 4:].tanh()], 1)",
    "minifw.cat(({a} * 0.5).chunk(2)[::-1])",
    "minifw.zeros_like({a})",
    "{a} + minifw.rand(8, 8, device=bias.device)",
]
CASTS = ["{a}.double()", "{a}.float()", "{a}.double().tanh().float()"]
HALF_CASTS = ["{a}.bfloat16()", "{a}.float()", "{a}.bfloat16().float()", "mixed({a}.float())"]
LAYERS = [
    "F.linear({a}.float(), weight, bias)",
    "F.gelu({a})",
    "F.silu(F.linear({a}.float(), weight, bias))",
    "F.dropout({a}, 0.25)",
    "{a} + F.dropout({b}, 0.25)",
    "F.layer_norm({a}, [8], eps=0.1)",
    "F.layer_norm({a}.float() + {b}.float(), [8], bias, bias, 0.1)",
    "F.rms_norm({a} + F.dropout({b} + bias, 0.25), [8], eps=0.1)",
    "{a}.softmax(-1)",
]
WRITES = [
    "{a}.add_({b})",
    "{a}.mul_(0.5)",
    "{a}.copy_({b})",
    "({a}[2:6].mul_({b}[:4].tanh()), {c} * 1)[1]",
    "({a}[:, 1].zero_(), {a})[1]",
    "({a}.data.add_(0.5), {c} * 1)[1]",
    "(state.lerp_({a}.detach().float(), 0.5), state * 1)[1]",
    "minifw.no_grad()(minifw.tanh)({a})",
    "({a}.register_hook(lambda g: g * 0.5) and 0, {a})[1]",
]


def scope_for(device):
    scope = {"minifw": minifw, "F": F, "state": randn(SIZE, SIZE, device=device)}
    scope["weight"] = (randn(SIZE, SIZE, device=device, seed=1) * 0.3).requires_grad_()
    scope["bias"] = randn(SIZE, device=device, requires_grad=True)
    scope["mask"], scope["upstream"] = scope["state"] > 0, randn(SIZE, SIZE, device=device, seed=2)
    mixed = minifw.autocast(device, minifw.bfloat16)
    scope["mixed"] = mixed(lambda x: F.linear(x, scope["weight"], scope["bias"]))
    return scope


def run(source, device, compile, calls=3):
    """All that can be seen after each call, and the step."""
    minifw.manual_seed(0)
    scope, seen = scope_for(device), []
    exec(source, scope)
    step = compile(scope["step"])
    for i in range(calls):
        x = randn(SIZE, SIZE, device=device, seed=10 + i, requires_grad=True)
        given = randn(SIZE + 1, SIZE, device=device, seed=20 + i)
        loss, *results = step(x, given[1:])
        if "backward" not in source and loss.requires_grad:
            loss.backward()
        leaves = x, scope["weight"], scope["bias"]
        for tensor in (loss, *results, given, scope["state"], *(leaf.grad for leaf in leaves)):
            seen.append(tensor if tensor is None else (tensor.requires_grad, values(tensor)))
    return seen, step


def generate(seed):
    """The source of a step that eager mode accepts, and whether it rounds to a half type."""
    choose = random.Random(seed)
    half = seed % 4 == 3
    families = [
        VIEWS,
        ARITHMETIC,
        ARITHMETIC,
        HALF_CASTS if half else CASTS,
        LAYERS,
        LAYERS,
        WRITES,
    ]
    while True:
        names, lines = ["x", "given"], []
        for index in range(choose.randint(3, 12)):
            a, b, c = (choose.choice(names[-choose.choice([1, 2, 9]) :]) for _ in range(3))
            lines.append(
                f"v{index} = " + choose.choice(choose.choice(families)).format(a=a, b=b, c=c)
            )
            names.append(f"v{index}")
        lines.append(f"loss = (({names[-1]} + {choose.choice(names)} * 0.5) * upstream).mean()")
        if choose.random() < 0.6:
            lines.append("loss.backward()")
            lines.append("weight.grad is None or weight.data.sub_(weight.grad, alpha=0.1)")
        results = [f"{x}.detach()" for x in choose.sample(names, choose.randint(0, 2))]
        lines.append(f"return [{', '.join(['loss', *results])}]")
        source = "\n    ".join(["def step(x, given):", *lines])
        try:
            run(source, "cpu", lambda step: step, calls=1)
        except RuntimeError:  # such as a write to a leaf, or to a value that backward needs
            continue
        return source, half


def compare(seed, device):
    """Raise if compiled differs from eager. Return whether the last call was a replay."""
    source, half = generate(seed)
    expected, _ = run(source, device, lambda step: step)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "minifw.compile")
            actual, step = run(source, device, minifw.compile)
        for found, wanted in zip(actual, expected, strict=True):
            assert (found is None) == (wanted is None)
            if wanted is not None:
                assert (found[0], found[1].dtype) == (wanted[0], wanted[1].dtype)
                found, wanted = found[1].astype(np.float64), wanted[1].astype(np.float64)
                allowed = (4e-2 if half else 2e-5) * max(np.abs(wanted).max(), 0.02)
                np.testing.assert_allclose(found, wanted, rtol=0, atol=allowed)
    except Exception as failure:
        failure.add_note(f"seed {seed}:\n{source}")
        raise
    return counts(step)[1] < 3


if __name__ == "__main__":
    first, count, device = int(sys.argv[1]), int(sys.argv[2]), (*sys.argv, "cpu")[3]
    if device == "cuda" and not minifw.cuda.is_available():
        from tests.simulator import install

        install()
    replayed = sum(compare(seed, device) for seed in range(first, first + count))
    print(f"{count} programs agree, and {replayed} of them were replayed")
