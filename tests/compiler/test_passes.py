"""Each pass fires where it should, holds back where it must, and changes no value or gradient."""

import pytest

import minifw
from minifw.nn import functional as F
from tests.compiler.patterns import HOLDS_BACK, another_user, fused, near_misses, trained
from tests.compiler.twins import check, mlp, randn


def drop(x):
    return F.dropout(x, 0.25)


FUSES = {
    "block": (lambda x, m: m.norm(x + drop(m.linear(x))), "add_norm"),
    "branch first": (lambda x, m: m.norm(drop(m.linear(x)) + x), "add_norm"),
    "bias by hand": (lambda x, m: m.norm(x + (m.bias + x * 2)), "add_norm"),
    "rms": (lambda x, m: F.rms_norm(x + x.exp(), [8], m.norm.weight), "add_norm"),
    "sum used later": (lambda x, m: m.norm(h := x + m.linear(x)) * h, "add_norm"),
    "only the sum used": (lambda x, m: (h := x + m.linear(x), m.norm(h)), "bias_dropout_add"),
    "residual": (lambda x, m: x + drop(m.linear(x)), "bias_dropout_add"),
    "no bias": (lambda x, m: x + drop(x), "bias_dropout_add"),
    "gelu": (lambda x, m: F.gelu(m.linear(x), approximate="tanh"), "bias_act_dropout"),
    "relu": (lambda x, m: drop(F.relu(x + m.bias)), "bias_act_dropout"),
    "relu in place": (lambda x, m: drop(F.relu(m.linear(x), inplace=True)), "bias_act_dropout"),
    "added in place": (lambda x, m: m.norm(drop(m.linear(x)).add_(x)), "add_norm"),
    "sum used sooner": (lambda x, m: (h := x + m.linear(x)).sin() * m.norm(h), "add_norm"),
    "rows regrouped": (lambda x, m: x + m.linear(x.view(2, 2, 8)).view(4, 8), "bias_dropout_add"),
    "silu": (lambda x, m: drop(F.silu(x)), "bias_act_dropout"),
}


@pytest.mark.parametrize(("body", "name"), FUSES.values(), ids=FUSES)
def test_a_pattern_fuses(body, name):
    assert fused(trained(body).fusion_stats) == {name: 1}


@pytest.mark.parametrize("case", ["block", "residual", "relu"])
def test_a_pattern_fuses_on_cuda(cuda, case):
    body, name = FUSES[case]
    assert fused(trained(body, cuda).fusion_stats) == {name: 1}


@pytest.mark.parametrize("case", ["block", "sum used later", "residual", "relu"])
def test_a_pattern_fuses_when_backward_is_left_to_the_caller(case):
    body, name = FUSES[case]
    assert fused(trained(body, whole_step=False).fusion_stats) == {name: 1}


@pytest.mark.parametrize("meddle", HOLDS_BACK)
@pytest.mark.parametrize("tail", ["activation", "add", "norm"])
def test_a_pattern_holds_back(meddle, tail):
    def body(x, m):
        if tail == "norm":
            return meddle(x + x.exp(), m.norm)
        return meddle(m.linear(x), F.gelu if tail == "activation" else lambda z: x + z)

    compiled = trained(body)
    if (meddle, tail) == (another_user, "norm"):  # the sum is an output of the fused op
        assert fused(compiled.fusion_stats) == {"add_norm": 1}
    else:
        assert fused(compiled.fusion_stats) == {}
        assert (HOLDS_BACK[meddle] or "") in near_misses(compiled)


def test_a_value_that_was_fused_away_still_serves_a_later_user():
    def body(x, m):
        z = m.linear(x)
        F.gelu(z).sum().backward()
        return x * z.detach(), z

    assert fused(trained(body).fusion_stats) == {"bias_act_dropout": 1}


def test_a_pattern_does_not_read_an_input_after_it_was_written():
    def body(x, m):
        h = x * 2
        z = h + m.bias
        h[0].add_(1)
        return F.gelu(z) * h

    assert fused(trained(body).fusion_stats) == {}


def test_a_hook_on_a_fused_result_sees_its_whole_gradient():
    def body(x, m):
        y = m.norm(x + drop(m.linear(x)))
        y.register_hook(lambda g: g.square())
        return y * y

    compiled = trained(body)
    assert fused(compiled.fusion_stats) == {"add_norm": 1}


def stats_of(function, device, **closeness):
    def scenario(compile):
        f = compile(function)
        yield from ((f(x := randn(4, 8, device=device, seed=i)), x) for i in range(3))

    return check(scenario, traces=1, **closeness).fusion_stats


def test_dead_code_goes_but_writes_that_outlive_the_step_stay(device):
    stats = stats_of(lambda x: (x.exp().sum(), x.mul_(2), x + 1)[2], device)
    assert stats["dead_code"] == 2


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x.exp() + x.exp(), 1),
        (lambda x: x.exp() + x.add_(1).exp(), 0),
        (lambda x: x.exp().add_(1) + x.exp(), 1),  # a write to all of it makes a new value
        (lambda x: x.exp()[0].add_(1) + x.exp(), 0),
        (lambda x: (x.exp(), x.exp()), 0),
        (lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), 0),
        (lambda x: minifw.rand_like(x) - minifw.rand_like(x), 0),
    ],
)
def test_common_subexpressions(function, count):
    assert stats_of(function, "cpu")["common_subexpressions"] == count


def first_half(x):
    return x.repeat(1, 2).bfloat16()[:, :8].float()


def overwritten_before_the_norm(x):
    wide = (half := x.bfloat16()).float()
    half[0].zero_()
    return F.layer_norm(wide, [8]), half


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: F.layer_norm(x.bfloat16().float(), [8]), 1),
        (overwritten_before_the_norm, 0),
        (lambda x: F.rotary_embedding(first_half(x), x[:, :4].cos(), x[:, :4].sin()), 1),
        (lambda x: F.layer_norm(first_half(x), [8]), 0),  # it reads whole rows only
    ],
)
def test_casts_into_readers(cuda, function, count):
    assert stats_of(function, cuda)["casts_into_readers"] == count


def overwritten_before_the_sum(x):
    turned = (y := x.exp()).t().contiguous()
    y[0].zero_()
    return turned + 1, y


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x.t().contiguous() + 1, 1),
        (lambda x: ((y := x.t().contiguous()) + 1, y), 0),
        (lambda x: ((y := x.t().contiguous())[0].zero_(), y + 1)[1], 0),
        (overwritten_before_the_sum, 0),
    ],
)
def test_copies_into_readers(device, function, count):
    assert stats_of(function, device)["copies_into_readers"] == count


def written_out_of_order(x, start):
    whole, earlier, later = x.new_zeros(len(x), 16), x * 2, x * 3
    whole[:, start : start + 8] = later
    whole[:, :8] = earlier
    return whole


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: minifw.cat([x * 2, x * 3], 1), 3),  # each part, and then the whole
        (lambda x: minifw.cat([x * 2, x * 3], 1).bfloat16(), 4),
        (lambda x: minifw.cat([x * 2, x * 3]).t().contiguous(), 4),
        (lambda x: written_out_of_order(x, 8), 2),
        (lambda x: written_out_of_order(x, 4), 1),
        (lambda x: (x * 3).bfloat16().float(), 1),
        (lambda x: (x * 3).bfloat16(), 1),
        (lambda x: ((y := x * 3).bfloat16(), y), 0),
        (lambda x: x.copy_(x.t().exp().t()) * 1, 0),
    ],
)
def test_copies_into_producers(device, function, count):
    assert stats_of(function, device, exact=True)["copies_into_producers"] == count


@pytest.mark.parametrize(("rewrites", "count"), [(False, 4), (True, 3)])
def test_weight_casts_become_one_kernel(cuda, rewrites, count):
    model = mlp(cuda).requires_grad_(False)

    def function(x):
        if rewrites:
            model[3].weight.copy_(x[:1])
        with minifw.autocast(cuda, minifw.bfloat16):
            return model(x)

    assert stats_of(function, cuda, precision="bfloat16")["weight_casts"] == count


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: (x * 2 + 1).tanh(), 1),
        (lambda x: ((y := x * 2) + 1, y), 1),
        (lambda x: ((x * 3).bfloat16() * 3).float() * 3, 1),
        (lambda x: ((x * 2 + 1).sum(0) * 2).exp(), 2),
        (lambda x: (x * 2)[:, :4] + 1, 0),
        (lambda x: x * 2 + x.add_(1), 0),
        (lambda x: (x.exp(), x.sin()), 1),
        (lambda x: ((y := x.exp()).sum(), y.sin()), 1),
        (lambda x: minifw.cat([x.exp(), x.sin()], 1), 1),
        (lambda x: (x.exp(), x[:, :4].zero_().sum(), x.sin()), 0),
        (lambda x: (x.exp(), x * x.sum()), 0),
        (lambda x: (x.exp(), x[:, :4].sin()), 0),
    ],
)
def test_fusion_groups(cuda, function, count):
    assert stats_of(function, cuda)["fusion_group"] == count


@pytest.mark.parametrize("returns_logits", [False, True])
def test_the_gradient_of_unneeded_logits_takes_their_memory(device, returns_logits):
    weight = randn(512, 512, device=device, requires_grad=True)
    targets = minifw.arange(512, device=device)

    def step():
        logits = weight * 2
        (found,) = minifw.autograd.grad(F.cross_entropy(logits, targets), weight)
        return [found, logits.detach()] if returns_logits else [found]

    compiled = minifw.compile(step)
    for found, expected in zip(compiled(), step(), strict=True):
        assert minifw.allclose(found, expected, atol=1e-7)
    assert "Memory: 1." in compiled.explain()  # MiB: one tensor of that size, not two


def test_the_loss_reads_its_logit_before_another_warp_overwrites_it(cuda):
    weight = randn(64, 4096, device=cuda, requires_grad=True)
    targets = minifw.arange(0, 4096, 64, device=cuda)

    def step():
        loss = F.cross_entropy(weight * 2, targets)
        return [loss.detach(), *minifw.autograd.grad(loss, weight)]

    compiled = minifw.compile(step)
    for found, expected in zip(compiled(), step(), strict=True):
        assert minifw.allclose(found, expected, atol=1e-7)
    assert "Memory: 1." in compiled.explain()
