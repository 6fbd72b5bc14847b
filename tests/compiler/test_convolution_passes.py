"""The passes that find batch norm's and a convolution's epilogues in plain code."""

import collections
import dataclasses

import pytest

import minifw
from benchmarks.contender import build_batches, build_model, build_step
from benchmarks.workloads import WORKLOADS
from minifw import nn
from minifw.core.backend import Plan, backend_for
from minifw.core.op import find_plan
from minifw.kernels.cuda import cudnn_convolution
from minifw.nn import functional as F
from tests.compiler import patterns
from tests.compiler.patterns import fused, near_misses
from tests.compiler.twins import check, randn

SHAPE = 2, 4, 2, 2
NORM_ACT, BIAS_ACT, FOLD = "batch_norm_act", "conv2d_bias_act", "fold_batch_norm"


def seasoned(norm):
    """With no statistic or parameter at its neutral value."""
    with minifw.no_grad():
        for x in (norm.running_mean, norm.running_var, *norm.parameters()):
            x.uniform_(0.5, 2)
    return norm


def parts():
    return {
        "conv": nn.Conv2d(4, 4, 3, padding=1),
        "plain": nn.Conv2d(4, 4, 1, groups=2, bias=False),
        "line": nn.Conv1d(4, 4, 1),
        "bn": seasoned(nn.BatchNorm2d(4)),
        "other": seasoned(nn.BatchNorm2d(4)),
        "frozen": seasoned(nn.BatchNorm2d(4)).eval(),
        "bare": seasoned(nn.BatchNorm1d(4, affine=False)).eval(),
    }


def trained(body, device="cpu", **options):
    return patterns.trained(body, device, shape=SHAPE, build=parts, **options)


def added_in_place(out, identity):
    out += identity
    return F.relu(out, inplace=True)


def two_norms(x, m):
    y = added_in_place(m.bn(x), m.other(x.sin()))
    return y, m.bn.running_var * 1, m.other.running_mean * 1


def fused_by_hand(x, m):
    norm = m.frozen
    return F.batch_norm_add_act(m.conv(x), x, norm.running_mean, norm.running_var, norm.weight)


def unbatched(x, m):
    """Batch norm takes the rows for its channels."""
    return m.bare(m.plain(x.view(4, 4, 2))).view(SHAPE)


CASES = {
    "norm, relu": (lambda x, m: F.relu(m.bn(x)), {NORM_ACT: 1}),
    "norm, relu in place": (lambda x, m: F.relu(m.bn(x), inplace=True), {NORM_ACT: 1}),
    "norm, silu": (lambda x, m: F.silu(m.bn(x)), {NORM_ACT: 1}),
    "norm, add": (lambda x, m: m.bn(x) + x, {NORM_ACT: 1}),
    "norm on the right": (lambda x, m: F.relu(x + m.bn(x)), {NORM_ACT: 1}),
    "norm, +=": (lambda x, m: added_in_place(m.bn(x), x), {NORM_ACT: 1}),
    "+= norm": (lambda x, m: added_in_place(x * 2, m.bn(x)), {NORM_ACT: 1}),
    "two norms": (two_norms, {NORM_ACT: 1}),
    "one of two is shared": (lambda x, m: ((z := m.bn(x)) + m.other(x)).relu() * z, {NORM_ACT: 1}),
    "evaluating": (lambda x, m: added_in_place(m.frozen(x), x), {NORM_ACT: 1}),
    "a norm twice over": (lambda x, m: F.relu((z := m.bn(x)) + z), {}),
    "a broadcast addend": (lambda x, m: F.relu(m.bn(x) + x[:1]), {}),
    "bias, relu6": (lambda x, m: F.relu6(m.conv(x), inplace=True), {BIAS_ACT: 1}),
    "bias, add": (lambda x, m: x + m.conv(x), {BIAS_ACT: 1}),
    "bias, add, tanh": (lambda x, m: (m.conv(x) + x).tanh(), {BIAS_ACT: 1}),
    "bias in 1d": (
        lambda x, m: (m.line(x.flatten(2)) + x.flatten(2)).sigmoid().view(SHAPE),
        {BIAS_ACT: 1},
    ),
    "fold": (lambda x, m: m.frozen(m.plain(x)), {FOLD: 1}),
    "fold a bias": (lambda x, m: added_in_place(m.frozen(m.conv(x)), x), {FOLD: 1, BIAS_ACT: 1}),
    "fold in 1d": (lambda x, m: m.bare(m.line(x.flatten(2))).view(SHAPE), {FOLD: 1}),
    "fold a fused op": (fused_by_hand, {FOLD: 1}),
    "no fold in training": (lambda x, m: m.bn(m.plain(x)), {}),
    "no fold across channels": (unbatched, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_fires(case):
    body, expected = CASES[case]
    assert fused(trained(body).fusion_stats) == expected


@pytest.mark.parametrize("case", ["two norms", "bias, add, tanh", "fold a bias"])
def test_it_fires_in_a_compiled_model(case, device):
    body, expected = CASES[case]
    assert fused(trained(body, device, whole_step=False).fusion_stats) == expected


# Each: what makes an intermediate, and what follows it.
CUTS = {
    "norm | relu": (lambda x, m: m.bn(x), lambda z, x, m: z.relu()),
    "norm | add": (lambda x, m: m.bn(x), lambda z, x, m: (z + x).relu()),
    "bias | act": (lambda x, m: m.conv(x), lambda z, x, m: z.tanh()),
    "convolution | norm": (lambda x, m: m.plain(x), lambda z, x, m: m.frozen(z)),
    "bias | norm": (lambda x, m: m.conv(x), lambda z, x, m: m.frozen(z)),
}


def transposed(z, tail):
    return tail(z.transpose(2, 3))


HOLDS_BACK = {**patterns.HOLDS_BACK, transposed: None}
del HOLDS_BACK[patterns.viewed]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("meddle", HOLDS_BACK, ids=lambda meddle: meddle.__name__)
def test_it_holds_back(cut, meddle):
    head, tail = CUTS[cut]
    compiled = trained(lambda x, m: meddle(head(x, m), lambda z: tail(z, x, m)))
    assert not fused(compiled.fusion_stats)
    assert (HOLDS_BACK[meddle] or "") in near_misses(compiled)


@pytest.mark.parametrize("cut", ["norm | relu", "bias | act", "convolution | norm"])
def test_a_value_from_another_device_is_not_fused(cut, cuda):
    (head, tail), meddle = CUTS[cut], patterns.moved_to("cpu")

    def body(x, m):
        return meddle(head(x, m), lambda z: tail(z, x, m))

    assert not any(trained(body, cuda, warns="moves a tensor").fusion_stats.values())


def test_a_sum_with_another_user_keeps_its_activation_apart():
    compiled = trained(lambda x, m: patterns.another_user(m.bn(x) + x, F.relu))
    assert fused(compiled.fusion_stats) == {NORM_ACT: 1}


def test_a_fold_follows_the_weights_and_statistics(device):
    def scenario(compile):
        model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).to(device).eval()
        infer, x = compile(model), randn(*SHAPE, device=device)
        with minifw.no_grad():
            for tensor in (model[1].running_mean, model[1].running_var, *model.parameters()):
                tensor.add_(0.25)
                yield infer(x), model.state_dict()

    assert fused(check(scenario, traces=1).fusion_stats) == {FOLD: 1, BIAS_ACT: 1}


def test_statistics_that_move_within_the_step_are_read_in_time():
    def body(x, m):
        y = m.frozen(m.plain(x)).detach()
        m.frozen.running_mean.add_(1)
        return x * y

    assert fused(trained(body).fusion_stats) == {FOLD: 1}


def test_autocast_rounds_the_folded_filters_once():
    conv, norm = nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64, eps=0).eval()
    norm.running_var.fill_(4)
    nn.init.uniform_(norm.weight, 0.5, 2)
    infer, x = minifw.compile(nn.Sequential(conv, norm)), minifw.eye(64)[..., None, None]
    with minifw.no_grad(), minifw.autocast("cpu", minifw.bfloat16):
        found = [infer(x) for _ in range(2)][-1]
    expected = conv.weight.flatten(1).T * (norm.weight / 2)
    assert minifw.equal(found.flatten(1), expected.bfloat16())


def test_filters_that_the_user_rounds_stay_rounded():
    compiled = trained(lambda x, m: m.frozen(F.conv2d(x, m.conv.weight.half().float(), padding=1)))
    assert fused(compiled.fusion_stats) == {FOLD: 1}


def forked(x, m, hook=None):
    y = m.bn(x).relu()
    if hook:
        y.register_hook(hook)
    return m.other(y) + y


def test_two_gradients_are_added_by_batch_norm(cuda):
    assert trained(forked, cuda).fusion_stats["gradient_sums"] == 1


def test_a_sum_of_gradients_with_another_user_is_stored(cuda):
    def body(x, m):  # with no activation, the addend's gradient is the sum itself
        y = m.bn(x) + x.sin()
        return m.other(y) + y

    assert trained(body, cuda).fusion_stats["gradient_sums"] == 0


def test_a_sum_of_gradients_that_is_written_to_is_stored(cuda):
    def hook(grad):
        grad[0].mul_(2)

    assert trained(lambda x, m: forked(x, m, hook), cuda).fusion_stats["gradient_sums"] == 0


def test_a_sum_of_gradients_from_another_device_is_stored(cuda):
    def body(x, m):
        return forked(x, m, lambda grad: grad.cpu().to(cuda))

    assert trained(body, cuda, warns="moves a tensor").fusion_stats.get("gradient_sums", 0) == 0


def shared_norm(x, m):
    """The second call reads the running statistics that the first moves."""
    early = m.bn(x)
    seen = m.bn.running_mean * 1
    return F.relu(early + m.bn(x.sin())), seen, m.bn.running_mean * 1, m.bn.running_var * 1


def residual_from_the_statistics(x, m):
    y = m.bn(x)
    return y + (x * m.bn.running_var[:, None, None].clone())


def input_written_before_the_add(x, m):
    with minifw.no_grad():
        y = m.bn(z := x.sin())
        z.mul_(2)
        y = y + z
    return x * y


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (two_norms, 2),
        (shared_norm, 1),  # one update cannot wait past the other
        (lambda x, m: m.bn(x).sin() * m.other(x), 1),  # the two share one measurement
        (residual_from_the_statistics, 0),
        (input_written_before_the_add, 1),
        (lambda x, m: m.frozen(x), 0),
        (lambda x, m: m.bn(x.contiguous(memory_format=minifw.channels_last)), 0),
    ],
)
@pytest.mark.parametrize("whole_step", [True, False])
def test_batch_norm_measures_its_own_input(body, count, whole_step, cuda, staged_batch_norm):
    compiled = trained(body, cuda, whole_step=whole_step)
    assert compiled.fusion_stats["moments_into_batch_norm"] == count


@pytest.fixture
def whole_convolutions(cuda, monkeypatch):
    """The simulator has no cuDNN. Launches that do nothing keep its place in the list."""
    backend = backend_for(cuda)
    if not backend.runtime.has_libraries:
        for name in cudnn_convolution.PLANNERS:
            monkeypatch.setitem(backend.planners, name, lambda *_: Plan(lambda arguments: None))
    find_plan.cache_clear()
    yield
    find_plan.cache_clear()


def test_the_launches_of_a_resnet_step(cuda, whole_convolutions):
    sizes = dataclasses.replace(WORKLOADS["resnet"], widths=(8, 16), blocks=1, side=4, batch=6)
    step = minifw.compile(build_step(build_model(sizes).to(cuda), cuda, capturable=False))
    step(*build_batches(sizes, cuda)[0])
    (recording,) = step._cache.recordings
    on_images = [
        node.name
        for node, _ in recording.program._steps
        if any(x.layout.ndim == 4 and x.layout.shape[0] == sizes.batch for x in node.reads)
    ]
    per_layer = "convolution channel_moments batch_norm batch_norm_backward"
    assert collections.Counter(on_images) == {
        "copy": 1,  # autocast's cast of the input
        **dict.fromkeys(per_layer.split(), 6),
        "convolution_weight_gradient": 6,
        "convolution_input_gradient": 5,
        "average_pool": 1,
        "average_pool_backward": 1,
    }
