"""The passes for sums of embeddings and for a relu before an add-and-norm."""

import pytest

import minifw
from minifw import nn
from minifw.nn import functional as F
from minifw.ops.norms import ADD_NORM
from tests.compiler.patterns import (
    HOLDS_BACK,
    another_user,
    detached,
    fused,
    hooked,
    near_misses,
    trained,
    viewed,
    written_through_an_alias,
)
from tests.kernels.helpers import launches

LOOKUPS = "embedding_sum_layer_norm"


def tables():
    return {
        "words": nn.Embedding(5, 8),
        "places": nn.Embedding(4, 8),
        "padded": nn.Embedding(5, 8, padding_idx=0),
        "narrow": nn.Embedding(5, 1),
    }


def embedded(body, device, shape=(2, 4, 8), **options):
    """`body(m, tokens, positions)`, with tokens that differ from call to call."""

    def with_ids(x, m):
        tokens = x.detach()[..., :5].argmax(-1)
        return body(m, tokens, minifw.arange(4, device=x.device))

    return trained(with_ids, device, shape=shape, build=tables, **options)


def in_place(m, tokens, positions):
    total = m.words(tokens)
    total += m.places(positions)
    return m.norm(total)


SUMS = {
    "two": lambda m, t, p: m.norm(m.words(t) + m.places(p)),
    "one table twice": lambda m, t, p: m.norm(m.places(p)[None] + (m.words(t) + m.words(t // 2))),
    "in place": in_place,
    "rms": lambda m, t, p: F.rms_norm(m.words(t) + m.places(p), [8]),
}


@pytest.mark.parametrize("case", SUMS)
def test_a_sum_of_lookups_fuses(case, cuda):
    assert fused(embedded(SUMS[case], cuda).fusion_stats) == {LOOKUPS: 1}


def test_no_lookup_is_left_to_launch(cuda):
    m, tokens = nn.ModuleDict(tables()).to(cuda), minifw.tensor([[1, 0, 3, 3]], device=cuda)
    step = minifw.compile(lambda t: F.layer_norm(m["words"](t) + m["places"](t), [8]))
    with launches() as counts:
        y = step(tokens)
        y.backward(y.detach())
    assert "embedding" not in counts
    assert counts["norm_forward"] == counts["norm_backward"] == 1


def test_lookups_fuse_when_backward_is_left_to_the_caller(cuda):
    compiled = embedded(SUMS["two"], cuda, shape=(4, 8), whole_step=False)
    assert fused(compiled.fusion_stats) == {LOOKUPS: 1}


OTHER_SUMS = {
    "one lookup": (lambda m, t, p: m.norm(m.words(t)), ""),
    "padding": (lambda m, t, p: m.norm(m.padded(t) + m.places(p)), "padding_idx"),
    "another addend": (lambda m, t, p: m.norm(m.words(t) + m.places(p) + m.bias), ""),
    "a number": (lambda m, t, p: m.norm(m.words(t) + 1), ""),
    "another width": (lambda m, t, p: m.norm(m.words(t) + m.narrow(t)), ""),
}


@pytest.mark.parametrize("case", OTHER_SUMS)
def test_other_sums_are_left_alone(case, cuda):
    body, reason = OTHER_SUMS[case]
    compiled = embedded(body, cuda)
    assert compiled.fusion_stats[LOOKUPS] == 0
    assert reason in near_misses(compiled)


@pytest.mark.parametrize(
    "meddle", [another_user, written_through_an_alias, detached, hooked, viewed]
)
@pytest.mark.parametrize("value", ["lookup", "sum"])
def test_lookups_hold_back(meddle, value, cuda):
    def body(m, tokens, positions):
        if value == "sum":
            return meddle(m.words(tokens) + m.places(positions), m.norm)
        return meddle(m.words(tokens), lambda z: m.norm(z + m.places(positions)))

    compiled = embedded(body, cuda, shape=(4, 8))
    assert compiled.fusion_stats[LOOKUPS] == 0
    if value == "lookup":  # the sum may go to add_norm instead, and is then no near miss
        assert (HOLDS_BACK[meddle] or "") in near_misses(compiled)


def test_lookups_hold_back_when_a_table_changes_before_backward(cuda):
    def body(m, tokens, positions):
        y = SUMS["two"](m, tokens, positions)
        m.words.weight.data.mul_(2)
        return y

    compiled = embedded(body, cuda)
    assert compiled.fusion_stats[LOOKUPS] == 0
    assert "an input is written in place" in near_misses(compiled)


def test_lookups_stay_apart_where_there_is_no_kernel():
    assert embedded(SUMS["two"], "cpu").fusion_stats[LOOKUPS] == 0


RELUS = {
    "linear": lambda x, m: m.norm(F.relu(m.linear(x)) + x),
    "in place": lambda x, m: m.norm(x + F.relu(m.linear(x), inplace=True)),
    "dropout": lambda x, m: m.norm(x + F.dropout(m.linear(x).relu(), 0.25)),
    "sum used later": lambda x, m: m.norm(h := x + F.relu(m.linear(x))) * h,
}


@pytest.mark.parametrize("whole_step", [True, False])
@pytest.mark.parametrize("case", RELUS)
def test_a_relu_joins_the_add_and_norm(case, whole_step):
    assert fused(trained(RELUS[case], whole_step=whole_step).fusion_stats) == {"add_norm": 1}


def test_a_linear_relu_add_and_norm_launch_one_row_kernel(cuda):
    assert fused(trained(RELUS["dropout"], cuda).fusion_stats) == {"add_norm": 1}
    layer, x = nn.Linear(8, 8).to(cuda), minifw.randn(4, 8, device=cuda)
    with launches() as counts:
        minifw.compile(lambda x: F.layer_norm(F.relu(layer(x)) + x, [8]))(x)
    assert counts == {"norm_forward": 1}


@pytest.mark.parametrize("meddle", HOLDS_BACK)
def test_a_relu_holds_back(meddle, monkeypatch):
    acts, fuse = [], ADD_NORM.all_outputs

    def recording(*inputs, act, **settings):
        acts.append(act)
        return fuse(*inputs, act=act, **settings)

    def body(x, m):
        # A relu's backward reads its result, so a write to that is an error even in eager mode.
        z = m.linear(x)
        z = F.relu(z.detach() if "written" in meddle.__name__ else z)
        return meddle(z, lambda z: m.norm(z + x))

    monkeypatch.setattr(ADD_NORM, "all_outputs", recording)
    trained(RELUS["linear"])
    assert acts.pop() == "relu"
    trained(body)
    assert "relu" not in acts


@pytest.mark.parametrize("case", ["lookup", "relu"])
def test_a_value_from_another_device_is_not_fused(case, cuda):
    def body(x, m):
        ids = minifw.arange(4, device=cuda)
        z = m.words(ids) if case == "lookup" else F.relu(m.linear(x))
        return m.norm(z.cpu().to(cuda) + m.places(ids))

    compiled = trained(body, cuda, build=tables, warns="moves a tensor")
    assert not any(compiled.fusion_stats.values())


def test_an_add_joins_a_quantised_norm(device):
    def body(x, m):
        return x * 2, F.fused_rms_norm(x + x.exp(), m.norm.weight, quant_scale=0.5)

    assert fused(trained(body, device).fusion_stats) == {"add_norm": 1}
