"""Seeded random steps made of what the passes look for, respelled and meddled with.

Run more of them with `python -m tests.compiler.blocks FIRST_SEED COUNT [cuda]`.
"""

import math
import random
import re
import sys
import warnings
from collections import Counter
from unittest import mock

import numpy as np

import minifw
from minifw.compiler.passes import head
from minifw.nn import functional as F
from tests.compiler.twins import randn
from tests.oracle import values

# $NAME stands for any of its spellings. $a is any earlier value, and $x one for the whole line.
# All of those are (B, T, E). `~(value)` is a value that may be meddled with.
GRAMMAR = {
    "LINE": [
        *["merged(~($WEIGHTS) @ $OPERAND)"] * 3,
        "merged(F.scaled_dot_product_attention($OPERAND, $OPERAND, $OPERAND, is_causal=True))",
        "merged(F.scaled_dot_product_attention(*(heads(~($x @ w)) for w in (w0, w1, w2))))",
        "merged(F.scaled_dot_product_attention(*map(heads, ~(F.linear($x, packed)).chunk(3, -1))))",
        "merged(~($WEIGHTS) @ $KEYS)",
        "merged(F.scaled_dot_product_attention($OPERAND, ~($SHARED), $SHARED, learned))",
        "merged(minifw.einsum('bhqk,bhkd->bhqd', $WEIGHTS, $OPERAND))",
        "merged(~($TURNED))",
        "$NORM",
        "~($NORM) * $VECTOR + $VECTOR",
        "$ACTIVATION",
        "F.dropout(~(F.gelu($BRANCH)), 0.25)",
        "~(F.silu($BRANCH)) * $BRANCH",
        "$SUM",
        "F.layer_norm(~($SUM), [E], $VECTOR, bias, 0.1)",
        "F.rms_norm(~($SUM), [E], eps=0.1)",
        "F.layer_norm(~(~(F.embedding(ids, w0)) + F.embedding(ids[0], w1)), [E], eps=0.1)",
        "$x - $a.mean($DIM, True) * $x.tanh().amax($DIM, True)",
        "$x * $a.sin().sum($DIM, True).cos()",
    ],
    "DIM": ["-1", "-1", "1", "(0, 1)"],
    "VECTOR": ["bias", "gain", "gain", "~(1 + gain)", "state[0, 0]", "$a[0, 0]"],
    "LINEAR": [
        "F.linear($x, w0, bias)",
        "F.linear($x, w1)",
        "F.linear($x, w2, $VECTOR)",
        "$a @ w0",
    ],
    "BRANCH": ["~($LINEAR)", "~($LINEAR)", "~($a + $VECTOR)", "$a"],
    "SUM": [
        "$a + $BRANCH",
        "~(F.dropout($BRANCH, 0.25)) + $a",
        "~($a * 1).add_(F.dropout($BRANCH, 0.25))",
    ],
    "OPERAND": ["heads(~($LINEAR))", "heads(~($LINEAR))", "heads($a)", "~($TURNED)"],
    "KEYS": ["$OPERAND", "$OPERAND", "~($OPERAND / 2)", "$OPERAND[:, :1]", "$SHARED"],
    "SHARED": ["repeated(~($OPERAND))"],
    "SCORES": [
        *["~($OPERAND @ $KEYS.mT)"] * 4,
        "~(minifw.einsum('bhqd,bhkd->bhqk', $OPERAND * 0.5, $OPERAND))",
        "~($OPERAND @ $KEYS.mT * gain[0])",
        "~($SCORES * $SCALE)",
        "~($SCORES.masked_fill($HIDDEN, $FILL))",
        "~($SCORES.masked_fill_($HIDDEN, $FILL))",
        "~(minifw.where($HIDDEN, $FILL, $SCORES))",
        "~($SCORES + $ADDED)",
        "~($SCORES - $ADDED.clamp(-2, 2))",
    ],
    "SCALE": ["0.5", "half"],
    "HIDDEN": ["future", "future", "future.T", "padding", "(padding | future)"],
    "FILL": ["-math.inf", "-math.inf", "-1e9", "(half * -1e9)"],
    "ADDED": ["minifw.where($HIDDEN, $FILL, 0.0)", "learned", "learned.detach()"],
    "WEIGHTS": ["$SCORES.softmax(-1)", "F.dropout(~($SCORES.softmax(-1)), 0.25)"],
    "TURNED": [
        "heads($x) * cos + ~(minifw.cat([-heads($x)[..., D // 2:], heads($x)[..., :D // 2]], -1))"
        " * sin",
        "minifw.stack([~(even($x) * even(cos)) - odd($x) * even(sin),"
        " ~(odd($x) * even(cos) + even($x) * even(sin))], -1).flatten(-2)",
    ],
    "NORM": [
        "$x * ~(~($x * $x).mean(-1, True) + 0.1).rsqrt()",
        "~($x - ~($x.mean(-1, True))) / ~($x.var(-1, False, True) + 0.1).sqrt()",
        "$x / ~($x.pow(2).sum(-1) + 0.1).sqrt()[..., None] * E**0.5",
    ],
    "ACTIVATION": [
        "0.5 * $x * (1 + ~(math.sqrt(2 / math.pi) * ($x + 0.044715 * ~($x**3))).tanh())",
        "$x * ~($x.sigmoid())",
    ],
    "LOSS": [
        "(($x + $a * 0.5) * upstream).mean()",
        "F.cross_entropy(~($LINEAR).flatten(0, 1), ids.flatten())",
        "F.cross_entropy(~(~($LINEAR) * 0.5).flatten(0, 1), ids.flatten(), ignore_index=0)",
    ],
    "MEDDLE": [
        *("kept", "kept", "hooked", "written", "overwritten", "stored_backwards", "detached"),
        *("written_later", "without_grad"),
    ],
    "BACKWARD": [
        *["loss.backward()"] * 4,
        *["pass"] * 3,
        "loss.backward(retain_graph=True); ($a * upstream).mean().backward()",
        "loss.backward(); (F.linear(x, w0, bias) * upstream).mean().backward()",
    ],
}
HELPERS = """
heads = lambda z: z.reshape(B, T, H, D).transpose(1, 2)
merged = lambda z: z.transpose(1, 2).reshape(B, T, E)
repeated = lambda z: z[:, :(H + 1) // 2, None].expand(-1, -1, min(H, 2), -1, -1).flatten(1, 2)
even = lambda z: (heads(z) if z.ndim == 3 else z)[..., ::2]
odd = lambda z: heads(z)[..., 1::2]
kept = lambda z, seen: (seen.append(z), z)[1]
hooked = lambda z, seen: (z.requires_grad and z.register_hook(lambda g: g * 0.5), z)[1]
written = lambda z, seen: (z[..., :1].mul_(0.5), z)[1]
overwritten = lambda z, seen: z.mul_(0.5)
stored_backwards = lambda z, seen: z.transpose(0, -1).contiguous().transpose(0, -1)
detached = lambda z, seen: z.detach()
without_grad = lambda z, seen: minifw.no_grad()(minifw.mul)(z, 1.0)
written_later = lambda z, seen: (seen.insert(0, z.detach()), z)[1]
"""


def scope_for(sizes, device, dtype):
    B, T, H, D = sizes
    E, seeds = H * D, iter(range(99))
    scope = {
        "minifw": minifw,
        "F": F,
        "math": math,
        **dict(zip("BTHD", sizes, strict=True)),
        "E": E,
    }

    def new(*shape):
        return (randn(*shape, device=device, seed=next(seeds)) * 0.5).to(dtype)

    shapes = {"w0": (E, E), "w1": (E, E), "w2": (E, E), "packed": (3 * E, E), "learned": (T, T)}
    weights = {name: new(*shape) for name, shape in (shapes | {"bias": [E], "gain": [E]}).items()}
    scope |= {name: x.requires_grad_(name != "w1") for name, x in weights.items()}
    scope |= {"cos": new(T, D), "sin": new(T, D), "state": new(1, 1, E), "upstream": new(B, T, E)}
    scope["future"], scope["padding"] = new(T, T).bool().triu(1), new(B, 1, 1, T) > 0.5
    scope["ids"], scope["half"] = (new(B, T).abs() * 9).long() % E, new() * 0 + 0.5
    exec(HELPERS, scope)
    return scope, list(weights.values()), new


def run(source, sizes, device, dtype, compile, calls=2):
    """All that can be seen after each call, and the step. Gradients accumulate."""
    minifw.manual_seed(0)
    (scope, weights, new), seen = scope_for(sizes, device, dtype), []
    exec(source, scope)
    step = compile(scope["step"])
    for _ in range(calls):
        x = new(*scope["upstream"].shape).requires_grad_()
        loss, *results = step(x)
        if ".backward" not in source:
            loss.backward()
        tensors = loss, *results, x.grad, *(weight.grad for weight in weights)
        seen += (x if x is None else values(x).astype(np.float64) for x in tensors)
    return seen, step


def spelled(text, choose, names, meddling):
    own = choose.choice(names[-2:])

    def spelling(found):
        if found[0] == "~(":
            is_meddled = choose.random() < meddling
            return f"meddled({choose.choice(GRAMMAR['MEDDLE'])})(" if is_meddled else "("
        return own if found[1] == "x" else choose.choice(GRAMMAR.get(found[1], names))

    count = 1
    while count:
        text, count = re.subn(r"\$(\w+)|~\(", spelling, text)
    return text


def generate(seed):
    """The source of a step that eager mode accepts, its sizes, and its precision."""
    choose = random.Random(seed)
    mixed = seed % 4 == 3
    while True:
        sizes = *(choose.choice([1, 2, 4, 4]) for _ in "BTH"), choose.choice([2, 4, 4])
        names, meddling = ["x"], choose.choice([0, 0.05, 0.2])
        lines = ["seen = []; meddled = lambda how: lambda z: how(z, seen)"]
        lines.append(f"with minifw.autocast(x.device.type, minifw.bfloat16, enabled={mixed}):")
        for index in range(choose.randint(1, 3)):
            lines.append(f"    v{index} = " + spelled("$LINE", choose, names, meddling))
            names.append(f"v{index}")
        lines.append("    loss = " + spelled("$LOSS", choose, names[-1:] + names, meddling))
        if "written_later" in "".join(lines):
            lines.append("seen[0].mul_(0.5)")
        lines.append("loss = loss + sum(z.tanh().mean() for z in seen[1::2])")
        lines.append(spelled("$BACKWARD", choose, names, 0))
        lines.append(f"return loss, {names[-1]}.detach(), *(z.detach() for z in seen[::2])")
        source = "\n    ".join(["def step(x):", *lines])
        try:
            seen, _ = run(source, sizes, "cpu", minifw.float32, lambda step: step, calls=2)
        except RuntimeError:  # such as a write to a value that backward needs
            continue
        if all(x is None or not np.isnan(x).any() for x in seen):
            return source, sizes, mixed


def compare(seed, device):
    """Raise if compiled differs from eager. Return what the passes did."""
    source, sizes, mixed = generate(seed)
    dtype = minifw.float32 if mixed else minifw.float64
    expected, _ = run(source, sizes, device, dtype, lambda step: step)
    try:
        with warnings.catch_warnings(), mock.patch.object(head, "CHUNK_BYTES", 200):
            warnings.filterwarnings("ignore", "minifw.compile")
            actual, step = run(source, sizes, device, dtype, minifw.compile)
        for found, wanted in zip(actual, expected, strict=True):
            assert (found is None) == (wanted is None)
            if wanted is not None:
                size = np.abs(wanted[np.abs(wanted) < 1e6]).max(initial=0.1)
                allowed = 0.1 if mixed else 1e-9
                np.testing.assert_allclose(found, wanted, rtol=allowed, atol=allowed * size)
    except Exception as failure:
        failure.add_note(f"seed {seed}, sizes {sizes}:\n{source}")
        raise
    return Counter(step.fusion_stats)


if __name__ == "__main__":
    first, count, device = int(sys.argv[1]), int(sys.argv[2]), (*sys.argv, "cpu")[3]
    if device == "cuda" and not minifw.cuda.is_available():
        from tests.simulator import install

        install()
    print(sum((compare(seed, device) for seed in range(first, first + count)), Counter()))
