"""The passes that find a transformer's parts in plain code, however they are spelled."""

import dataclasses
import functools
import math
from collections import Counter

import pytest

import minifw
from benchmarks.contender import build_batches, build_step
from benchmarks.spelled_models import SPELLINGS, build_spelled, plain_twin
from benchmarks.workloads import WORKLOADS
from minifw import nn
from minifw.nn import functional as F
from tests.compiler import patterns
from tests.compiler.patterns import fused, near_misses
from tests.compiler.twins import check, randn

B, T, H, D = SHAPE = 2, 6, 2, 4
E = H * D


def parts():
    angles = randn(T, D // 2, seed=5)
    padding = minifw.tensor([[1, 1, 1, 1, 0, 0], [0] * T]).view(B, 1, 1, T)
    return {
        **{name: nn.Linear(E, E, bias=name != "k") for name in "qkv"},
        "qkv": nn.Linear(E, 3 * E),
        "learned": nn.Embedding(T, T),
        "tril": minifw.ones(1, 1, 9, 9).tril(),
        "future": minifw.full((T, T), -math.inf).triu(1),
        "padding": padding,
        "cos": angles.cos(),
        "sin": angles.sin(),
        "angles": angles,
    }


def trained(body, device="cpu", **options):
    return patterns.trained(body, device, shape=(B, T, E), build=parts, **options)


def heads(x):
    return x.view(B, T, H, D).transpose(1, 2)


def merged(y):
    return y.transpose(1, 2).reshape(B, T, E)


def operands(x):
    return heads(x.sin()), heads(x.cos()), heads(x)


def by_hand(weigh):
    def body(x, m):
        q, k, v = operands(x)
        return merged(weigh(q @ k.mT, m) @ v)

    return body


def causal_fill(s, m, value=-math.inf):
    return s.masked_fill(m.tril[:, :, :T, :T] == 0, value)


def by_einsum(x, m):
    q, k, v = (each.transpose(1, 2) for each in operands(x))
    scores = minifw.einsum("bqhd,bkhd->bhqk", q / 2, k) + m.future
    return minifw.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).reshape(B, T, E)


def by_bmm(x, m):
    q, k, v = (each.reshape(B * H, T, D) for each in operands(x))
    scores = minifw.bmm(q * 0.5, (k * 0.5).mT).view(B, H, T, T) + (1 - m.padding) * -3.0
    return merged(minifw.bmm(scores.view(B * H, T, T).softmax(-1), v).view(B, H, T, D))


def made_here(s, m):
    return s.masked_fill(minifw.ones_like(s[0, 0]).bool().triu(1), -math.inf).softmax(-1)


def padded_and_causal(s, m):
    return causal_fill(s.masked_fill(m.padding[:1] == 0, -math.inf), m).softmax(-1)


def with_tensors_for_numbers(s, m):
    scale, fill = (minifw.full([], number, device=s.device) for number in (D**0.5, -3e38))
    return minifw.where(m.future == 0, s / scale, fill).softmax(-1)


ATTENTIONS = {  # with whether it is causal, and has a mask besides
    "bare": (by_hand(lambda s, m: s.softmax(-1)), False, False),
    "filled": (by_hand(lambda s, m: causal_fill(s * 0.5, m).softmax(-1)), True, False),
    "scaled last": (by_hand(lambda s, m: (causal_fill(s, m) / 2).softmax(-1)), True, False),
    "finite fill": (by_hand(lambda s, m: causal_fill(s, m, -1e9).softmax(-1)), True, False),
    "where": (
        by_hand(lambda s, m: minifw.where(m.future == 0, s, -math.inf).softmax(-1)),
        True,
        False,
    ),
    "added": (by_hand(lambda s, m: F.dropout((m.future + s).softmax(-1), 0.3)), True, False),
    "in place": (by_hand(lambda s, m: s.mul_(2).add_(m.future).softmax(-1)), True, False),
    "made in the step": (by_hand(made_here), True, False),
    "einsum": (by_einsum, True, False),
    "bmm": (by_bmm, False, True),
    "not quite causal": (by_hand(lambda s, m: (s + m.future.T).softmax(-1)), False, True),
    "learned": (by_hand(lambda s, m: ((s + m.learned.weight) * 0.5).softmax(-1)), False, True),
    "two masks": (by_hand(padded_and_causal), True, True),
    "tensors for numbers": (by_hand(with_tensors_for_numbers), True, False),
    "expanded": (by_hand(lambda s, m: (s + m.future.expand(B, 1, T, T)).softmax(-1)), True, False),
    "subtracted": (by_hand(lambda s, m: (s - 1e9 * m.future.bool()).softmax(-1)), True, False),
    "integers added": (by_hand(lambda s, m: (s + m.padding).softmax(-1)), False, True),
    "halves added": (
        by_hand(lambda s, m: ((s + m.cos[:, :1].half() + m.sin[:, 0].half()) * 0.3).softmax(-1)),
        False,
        True,
    ),
    "filled twice": (
        by_hand(lambda s, m: causal_fill(s.masked_fill(m.padding == 0, -1e9), m, -1e9).softmax(-1)),
        False,
        True,
    ),
    "all filled": (
        by_hand(lambda s, m: s.masked_fill(m.padding == 0, -1e9).softmax(-1)),
        False,
        True,
    ),
}


@pytest.fixture
def attention_calls(monkeypatch):
    from minifw.compiler.passes import attention

    calls, attend = [], attention.attend

    def spy(*inputs, **settings):
        calls.append((settings["causal"], inputs[3] is not None))
        return attend(*inputs, **settings)

    monkeypatch.setattr(attention, "attend", spy)
    return calls


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_by_hand(case, attention_calls):
    body, *expected = ATTENTIONS[case]
    assert fused(trained(body).fusion_stats) == {"attention": 1}
    assert attention_calls == [tuple(expected)]


@pytest.mark.parametrize("case", ["added", "all filled", "einsum"])
def test_attention_by_hand_on_cuda(cuda, case):
    assert fused(trained(ATTENTIONS[case][0], cuda).fusion_stats) == {"attention": 1}


def test_a_row_that_is_all_hidden_stays_nan():
    def scenario(compile):
        hidden = parts()["padding"] == 0
        f = compile(lambda x: (x @ x.mT).masked_fill(hidden, -math.inf).softmax(-1) @ x)
        yield from (f(heads(randn(B, T, E))) for _ in range(2))

    assert fused(check(scenario).fusion_stats) == {"attention": 1}


@pytest.mark.parametrize(
    ("weigh", "reason"),
    [
        (lambda s, m: s.tanh().softmax(-1), "not a product"),
        (lambda s, m: causal_fill(s, m, -5.0).softmax(-1), "too high"),
        (lambda s, m: (causal_fill(s, m, -1e9) + m.future.T).softmax(-1), "finite value"),
        (lambda s, m: (s * -1).softmax(-1), "not a product"),
        (lambda s, m: (s * m.bias[0]).softmax(-1), "not a product"),
        (lambda s, m: s.softmax(-1).mT, "the same matrices"),
        (lambda s, m: s.softmax(-2), ""),
        (lambda s, m: s.log_softmax(-1), ""),
    ],
)
def test_what_is_not_attention(weigh, reason):
    compiled = trained(by_hand(weigh))
    assert fused(compiled.fusion_stats) == {}
    assert reason in near_misses(compiled)
    assert not reason or f"{__file__}:" in near_misses(compiled)


@pytest.mark.parametrize("how", ["copy_", "data", "numpy", "in the step", "replaced"])
def test_a_mask_is_causal_only_while_it_is_unchanged(device, how, attention_calls):
    def scenario(compile):
        box = [minifw.ones(T, T, device=device).tril()]

        def attend(x):
            y = (x @ x.mT).masked_fill(box[0] == 0, -math.inf).softmax(-1) @ x
            if how == "in the step":
                box[0].copy_(box[0].roll(1, 0))
            return y

        f = compile(attend)
        for i in range(4):
            yield f(heads(randn(B, T, E, device=device, seed=i)))
            if how == "replaced":
                box[0] = minifw.ones(T, T, device=device) if i == 0 else box[0]
            elif how == "numpy" and device == "cpu":
                box[0].numpy()[0, i + 1] = 1
            elif how != "in the step":
                (box[0].data if how == "data" else box[0])[0, i + 1] = 1

    check(scenario, traces=2)
    assert attention_calls == [(True, False), (False, True)]


def test_a_scale_is_a_constant_only_while_it_is_unchanged(device):
    def scenario(compile):
        scale = minifw.ones((), device=device)
        f = compile(lambda x: (x @ x.mT * scale).softmax(-1) @ x)
        for _ in range(3):
            yield f(heads(randn(B, T, E, device=device)))
            scale.mul_(0.5)

    check(scenario, traces=2)


def test_operands_that_the_user_rounds_stay_rounded():
    def body(x, m):
        q, k, v = (each.detach().bfloat16().float() for each in operands(x))
        return x + merged((q @ k.mT).softmax(-1) @ v)

    assert fused(trained(body).fusion_stats) == {"attention": 1}


def test_a_mask_among_the_arguments_is_never_taken_for_causal(attention_calls):
    def scenario(compile):
        f = compile(lambda x, mask: (x @ x.mT + mask).softmax(-1) @ x)
        yield from (f(heads(randn(B, T, E)), parts()["future"].roll(i, 0)) for i in range(3))

    check(scenario, traces=1)
    assert attention_calls == [(False, True)]


def layer_norm(x, m, meddle=lambda z, tail: tail(z)):
    centred = x - x.mean(-1, keepdim=True)
    scale = minifw.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-3)
    return meddle(centred / scale, lambda z: m.norm.weight * z + m.bias)


def gelu(x, m, meddle=lambda z, tail: tail(z), cubic=0.044715):
    return meddle(0.7978845608 * (x + cubic * x**3), lambda z: 0.5 * x * (1 + z.tanh()))


def halves(x, cos, sin, meddle=lambda z, tail: tail(z)):
    a, b = x.chunk(2, -1)
    return meddle(a * cos - b * sin, lambda z: minifw.cat([z, b * cos + a * sin], -1))


def swapped_halves(x, m):
    cos, sin = (minifw.cat([table, table], -1) for table in (m.cos, m.sin))
    return x * cos + minifw.cat([-x[..., D // 2 :], x[..., : D // 2]], -1) * sin


def neighbours(x, m):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return minifw.stack([a * m.cos + m.sin * b, b * m.cos - a * m.sin], -1).flatten(-2)


def swapped_neighbours(x, m):
    cos, sin = (table.repeat_interleave(2, -1) for table in (m.cos, m.sin))
    return x * cos + minifw.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def as_complex(x, m):
    pairs = minifw.view_as_complex(x.reshape(B, H, T, -1, 2))
    return minifw.view_as_real(pairs * minifw.polar(m.cos.abs(), m.angles)).flatten(3)


def turned(rotate):
    return lambda x, m: merged(rotate(heads(x), m))


def separate(x, m, meddle=lambda z, tail: tail(z), rotate=lambda z: z):
    def tail(q):
        q, k, v = rotate(heads(q)), rotate(heads(m.k(x))), heads(m.v(x))
        return merged(F.scaled_dot_product_attention(q, k, v, is_causal=True))

    return meddle(m.q(x), tail)


def packed(x, m, meddle=lambda z, tail: tail(z)):
    qkv = m.qkv(x).view(B, T, 3, H, D).permute(2, 0, 3, 1, 4)
    return meddle(qkv[0], lambda q: merged(F.scaled_dot_product_attention(q, qkv[1], qkv[2])))


def gated(x, m, meddle=lambda z, tail: tail(z)):
    return meddle(F.silu(m.k(x)), lambda z: z * x.sin())


def mean_square(x):
    return (x * x).mean(-1, keepdim=True)


def on_zeros(norm):
    return lambda x, m: x + norm(x.detach() * m.padding.view(B, T, 1))


FUSES = {
    "layer norm": (layer_norm, ["norm_by_hand"]),
    "by var": (
        lambda x, m: (x - x.mean(-1)[..., None]) * (x.var(-1, False, True) + 1e-5).rsqrt(),
        ["norm_by_hand"],
    ),
    "rms": (lambda x, m: x * (1 + m.bias) / mean_square(x).sqrt(), ["norm_by_hand"]),
    "eps in the sum": (
        lambda x, m: x * (E / ((x * x).sum(-1, True) + 0.1)).sqrt(),
        ["norm_by_hand"],
    ),
    "tiny eps": (on_zeros(lambda x: x * (mean_square(x) + 1e-20).rsqrt()), ["norm_by_hand"]),
    "then added": (lambda x, m: layer_norm(x + m.linear(x), m), ["norm_by_hand", "add_norm"]),
    "tanh gelu": (gelu, ["activation_by_hand"]),
    "erf gelu": (lambda x, m: x * 0.5 * (1 + (x / math.sqrt(2)).erf()), ["activation_by_hand"]),
    "silu": (lambda x, m: x / (1 + (-x).exp()), ["activation_by_hand"]),
    "after a bias": (lambda x, m: gelu(m.q(x), m), ["activation_by_hand", "bias_act_dropout"]),
    "halves": (turned(lambda x, m: halves(x, m.cos, m.sin)), ["rotary"]),
    "swapped halves": (turned(swapped_halves), ["rotary"]),
    "neighbours": (turned(neighbours), ["rotary"]),
    "swapped neighbours": (turned(swapped_neighbours), ["rotary"]),
    "complex": (turned(as_complex), ["rotary"]),
    "separate": (separate, ["multihead_matmul"]),
    "separate and turned": (
        lambda x, m: separate(x, m, rotate=lambda z: halves(z, m.cos, m.sin)),
        ["multihead_matmul", "rotary", "rotary"],
    ),
    "packed": (packed, ["packed_self_attention"]),
    "swiglu": (gated, ["swiglu"]),
    "swiglu by hand": (lambda x, m: x.sin() * (x * x.sigmoid()), ["activation_by_hand", "swiglu"]),
    # Close, but other functions.
    "unbiased": (lambda x, m: (x - x.mean(-1, True)) / x.var(-1, keepdim=True).sqrt(), []),
    "eps outside": (lambda x, m: x / (mean_square(x).sqrt() + 1e-6), []),
    "tiny eps outside": (on_zeros(lambda x: x / (mean_square(x).sqrt() + 1e-20)), []),
    "other rows": (lambda x, m: x * (x * x).mean(1, True).rsqrt(), []),
    "detached scale": (lambda x, m: x * mean_square(x).rsqrt().detach(), []),
    "rounded inside": (lambda x, m: x * mean_square(x).bfloat16().float().rsqrt(), []),
    "other constant": (lambda x, m: gelu(x, m, cubic=0.0447), []),
    "a reflection": (turned(lambda x, m: x * m.cos[:, :1] + x.roll(2, -1) * m.sin[:, :1]), []),
    "learned angles": (turned(lambda x, m: halves(x, m.cos, m.learned.weight[:, :2])), []),
}


@pytest.mark.parametrize("whole_step", [True, False], ids=["step", "forward"])
@pytest.mark.parametrize(("body", "names"), FUSES.values(), ids=FUSES)
def test_a_spelling_is_found(body, names, whole_step):
    found = fused(trained(body, whole_step=whole_step).fusion_stats)
    assert found == {name: names.count(name) for name in names}


@pytest.mark.parametrize("case", ["separate and turned", "swapped neighbours", "complex", "packed"])
def test_a_spelling_is_found_on_cuda(cuda, case):
    body, names = FUSES[case]
    assert set(fused(trained(body, cuda).fusion_stats)) == set(names)


def gated_layers(x, m, meddle=lambda z, tail: tail(z)):
    return meddle(m.q(x), lambda up: F.silu(m.k(x)) * up)


@pytest.mark.parametrize("whole_step", [True, False], ids=["step", "forward"])
def test_a_gated_mlp_has_one_product_for_gate_and_operand(cuda, whole_step):
    compiled = trained(gated_layers, cuda, whole_step=whole_step)
    assert fused(compiled.fusion_stats) == {"swiglu": 1, "gated_matmul": 1}
    assert compiled._cache.recordings[0].program.kernels["matmul"] == (3 if whole_step else 1)


def test_gate_and_operand_stay_apart_only_if_they_must(cuda):
    def count(meddle, **options):
        compiled = trained(lambda x, m: gated_layers(x, m, meddle), cuda, **options)
        return compiled.fusion_stats.get("gated_matmul", 0)

    assert count(another_user) == 1  # the joint product still makes the value
    for meddle in patterns.written_through_an_alias, patterns.hooked, patterns.detached:
        assert count(meddle) == 0
    assert count(patterns.moved_to("cpu"), warns="moves a tensor") == 0
    other_input = trained(lambda x, m: F.silu(m.k(x)) * m.q(x.sin()), cuda)
    assert fused(other_input.fusion_stats) == {"swiglu": 1}


def add_then_norm(x, m, meddle):
    return meddle(x + m.q(x), lambda z: F.layer_norm(z, [E], m.k.weight[0]))


@pytest.mark.parametrize("whole_step", [True, False], ids=["step", "forward"])
@pytest.mark.parametrize("body", [separate, gated_layers, add_then_norm])
def test_a_backward_through_a_shared_value_alone_reaches_nothing_else(cuda, body, whole_step):
    def scenario(compile):
        m = nn.ModuleDict({name: nn.Linear(E, E) for name in "qkv"}).to(cuda)

        def forward(x):
            return body(x, m, lambda z, tail: (z, tail(z)))

        def step(x):
            m.zero_grad()
            shared, last = forward(x)
            if whole_step:
                minifw.autograd.grad(last.sum(), m.k.weight)
            shared.sum().backward()

        step, forward = (compile(step), forward) if whole_step else (step, compile(forward))
        for seed in range(2):
            step(randn(B, T, E, device=cuda, seed=seed))
            yield m.q.weight.grad, m.k.weight.grad is None

    check(scenario)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("unbiased", "biased variance"),
        ("eps outside", "under the root"),
        ("other constant", "digits"),
    ],
)
def test_a_function_that_comes_close_is_a_near_miss(case, reason):
    assert near_misses(trained(FUSES[case][0])).count(reason) == 1


def keys_from_queries(x, m):
    q = m.q(x)
    k = F.linear(x, m.k.weight, q[0, 0])
    return merged(F.scaled_dot_product_attention(heads(q), heads(k), heads(m.v(x))))


def weighted_by_itself(x, m):
    total = x[0, 0] + x[0, 1]
    return x + F.layer_norm(total, [E], total)


@pytest.mark.parametrize("body", [keys_from_queries, weighted_by_itself])
def test_a_fused_op_never_reads_its_own_result(body):
    assert "its own result" in near_misses(trained(body))


def attention(x, m, meddle):
    q, k, v = operands(x)
    return meddle((q @ k.mT) * 0.5, lambda z: z.softmax(-1) @ v)


MEDDLED = {
    "attention": lambda x, m, meddle: merged(attention(x, m, meddle)),
    "norm_by_hand": lambda x, m, meddle: meddle(mean_square(x), lambda z: x * z.rsqrt()),
    "activation_by_hand": gelu,
    "rotary": lambda x, m, meddle: merged(halves(heads(x), m.cos, m.sin, meddle)),
    "multihead_matmul": separate,
    "packed_self_attention": packed,
    "swiglu": gated,
}


def another_user(z, tail):
    return tail(z) + z.sum()


@pytest.mark.parametrize("name", MEDDLED)
@pytest.mark.parametrize(
    "meddle", [another_user, patterns.written_through_an_alias, patterns.hooked, patterns.detached]
)
def test_a_pass_holds_back(name, meddle):
    compiled = trained(lambda x, m: MEDDLED[name](x, m, meddle))
    # These two still make the value, and the second reads it where it was.
    is_harmless = (name, meddle) in [
        ("multihead_matmul", another_user),
        ("packed_self_attention", patterns.written_through_an_alias),
        ("packed_self_attention", another_user),
    ]
    assert compiled.fusion_stats[name] == is_harmless
    assert is_harmless or name in near_misses(compiled)


@pytest.mark.parametrize("name", MEDDLED)
def test_a_pass_holds_back_from_a_value_on_another_device(cuda, name):
    def body(x, m):
        return MEDDLED[name](x, m, patterns.moved_to(cuda))

    assert trained(body, warns="moves a tensor").fusion_stats == {}


@functools.cache
def launches_of(name, device):
    sizes = {"layers": 2, "heads": 2, "width": 32, "batch": 4, "length": 16}
    workload = dataclasses.replace(WORKLOADS["char"], **sizes)
    batches = build_batches(workload, device)

    def scenario(compile):
        step = compile(
            build_step(build_spelled(workload, name).to(device), device, capturable=False)
        )
        yield from (step(*batch) for batch in batches[:2])

    compiled = check(scenario, traces=1, precision="bfloat16" if device == "cuda" else "float32")
    assert near_misses(compiled).startswith(": 0")
    return compiled._cache.recordings[0].program.kernels


@pytest.mark.parametrize("name", sorted(SPELLINGS.keys() - {"unforeseen-norm", "add-into-branch"}))
def test_a_respelled_gpt_launches_what_the_plain_one_does(cuda, name):
    expected = launches_of(plain_twin(name), cuda)
    if SPELLINGS[name].separate_qkv:  # each weight's gradient is copied out of the joint one
        expected = expected + Counter(copy=3 * 2)
    assert launches_of(name, cuda) == expected
