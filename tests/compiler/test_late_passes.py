"""Row groups, recomputation, sums of gradients and the head."""

import math

import numpy as np
import pytest

import minifw
from minifw import nn
from minifw.autograd import grad
from minifw.compiler.passes import head
from minifw.core.backend import backend_for
from minifw.nn import functional as F
from tests.compiler.patterns import near_misses
from tests.compiler.twins import check, grads, randn


def launches(compiled):
    return dict(+compiled._cache.recordings[0].program.kernels)


def differentiated(function, device, shape, dtype=minifw.float32, **options):
    """Check `function(x, gain, shift)`, and its gradients."""

    def scenario(compile):
        vectors = [randn(shape[-1], device=device, seed=s).requires_grad_() for s in (5, 6)]

        def step(x, upstream):
            y = function(x, *vectors)
            found = grad(y, [x, *vectors], upstream.to(y), allow_unused=True)
            return y.detach(), found

        step = compile(step)
        for i in range(2):
            x, upstream = (randn(*shape, device=device, seed=i + s).to(dtype) for s in (0, 9))
            yield step(x.requires_grad_(), upstream)

    return check(scenario, traces=1, **options)


def l1_norm(x, gain, shift):
    centred = x - x.mean(-1, keepdim=True)
    return gain * (centred / (centred.abs().mean(-1, keepdim=True) + 0.1)) + shift


def annotated_norm(x, gain, shift):
    return gain * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6) + shift


def peak_norm(x, gain, shift):
    return (x.float() / x.float().abs().amax(-1)[..., None] * gain).to(x.dtype)


@pytest.mark.parametrize(
    ("norm", "shape", "dtype"),
    [
        (l1_norm, (3, 7, 40), minifw.float32),
        (l1_norm, (70, 5), minifw.float64),
        (l1_norm, (3, 1100), minifw.float32),
        (l1_norm, (9, 320), minifw.float32),
        (peak_norm, (9, 384), minifw.bfloat16),
        (annotated_norm, (9, 24), minifw.float32),
        (peak_norm, (2, 5, 24), minifw.bfloat16),
    ],
)
def test_an_unforeseen_norm_is_one_kernel_each_way_and_one_for_its_parameters(
    cuda, norm, shape, dtype
):
    precision = "bfloat16" if dtype is minifw.bfloat16 else "float32"
    assert launches(differentiated(norm, cuda, shape, dtype, precision=precision)) == {
        "row_group": 3
    }


def test_a_group_may_make_a_gradient_that_is_clipped_later(cuda):
    def scenario(compile):
        layer = nn.LayerNorm(8).to(cuda)

        def step(x):
            layer.zero_grad()
            l1_norm(x, layer.weight, layer.bias).backward(x.detach())
            nn.utils.clip_grad_norm_(layer.parameters(), 0.1)

        x = randn(5, 8, device=cuda, requires_grad=True)
        yield compile(step)(x), x.grad, grads(layer)

    assert launches(check(scenario)) == {
        "row_group": 3,
        "sum_of_squares": 2,
        "fusion_group": 1,
        "scale_all": 1,
    }


def test_backward_recomputes_what_it_can(cuda):
    compiled = differentiated(l1_norm, cuda, (64, 64))
    forward = next(node for node, _ in compiled._cache.recordings[0].program._steps)
    assert sorted(place.layout.numel for place in forward.writes) == [64, 64, 64 * 64]


@pytest.mark.parametrize("last", [lambda x: x, minifw.abs])
def test_a_sum_that_backward_compares_with_its_peak_is_kept(cuda, last):
    """Recomputed, it would be a multiply-add with one rounding, where forward's had two."""

    def peaks(x, gain, shift):
        product = x * gain
        return x * last(product + shift).amax(-1, True) + product.detach().amin(-1, True)

    compiled = differentiated(peaks, cuda, (4, 64))
    forward = next(node for node, _ in compiled._cache.recordings[0].program._steps)
    assert sum(place.layout.numel == 4 * 64 for place in forward.writes) == 2


def test_a_backward_that_is_left_to_the_caller_recomputes_too(cuda):
    def scenario(compile):
        gain, f = randn(64, device=cuda, requires_grad=True), compile(peak_norm)
        inputs = [randn(64, 65, device=cuda, seed=i).bfloat16().requires_grad_() for i in range(3)]
        results = [f(x[:, 1:] * 1, gain, None) for x in inputs]
        for x, y in zip(inputs, results, strict=True):
            yield y, grad(y, [x, gain], y.detach())

    forward = check(scenario, precision="bfloat16")._cache.recordings[0].program._steps
    assert sorted(x.slot.nbytes for node, _ in forward for x in node.writes)[-2:] == [
        256,
        2 * 64 * 64,
    ]


def written_between(x, gain, shift):
    z = x * gain
    total = z.sum(-1, True)
    z[0].mul_(2)
    return z + total


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gain, shift: x * gain[0] / x.norm(dim=-1, keepdim=True),  # a sum of everything
        lambda x, gain, shift: x - x.sum(-1),  # the rows' sums, read along a row
        lambda x, gain, shift: (z := x * gain) - z.mean(0) + z.mean(-1, True),
        lambda x, gain, shift: x.t().exp() / x.t().abs().sum(-1, True),
        lambda x, gain, shift: ((z := x.sin()).sum(-1, True) * (z @ x)).tanh(),
        lambda x, gain, shift: (x > 0).sum(-1, True) * x.amin(-1, True) * shift,
        lambda x, gain, shift: x[:, :1].expand(6, 6).sum(-1, True).expand(6, 6) * 2,
        written_between,
    ],
)
def test_row_groups_change_no_result(cuda, function):
    differentiated(function, cuda, (6, 6))


@pytest.mark.parametrize("width", [6, 41, 300])
def test_the_places_past_a_rows_end_reach_no_sum(cuda, width):
    def nan_at_zero(x, gain, shift):
        ones = x.detach() / x.detach()
        return gain * x * ones + shift[0] * ones * (x * ones).mean(-1, True)

    assert "row_group" in launches(differentiated(nan_at_zero, cuda, (5, width)))


def test_widths_share_a_row_groups_kernel(cuda):
    def centred(x):
        return x - x.amax(-1, True)

    loaded, built = backend_for(cuda).load.cache_info, []
    for width in 129, 191, 255:
        x, compiled = randn(3, width, device=cuda), minifw.compile(centred)
        found = compiled(x).cpu()
        assert launches(compiled) == {"row_group": 1} and minifw.equal(found, centred(x.cpu()))
        built.append(loaded().currsize)
    assert built[0] == built[-1]


def test_a_rows_division_by_one_number_is_rounded_like_any_other(cuda):
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, 3e38, 1e-44, 1e-35, 1e35]
    scales = minifw.tensor([*edges, -3.0, 0.1, 7.0, 1e-20, 1e20], device=cuda)[:, None]
    x = minifw.cat([minifw.tensor(edges, device=cuda), randn(503, device=cuda)])
    x, ones = x.repeat(len(scales), 1), minifw.ones(len(scales), 512, device=cuda)

    def divided(x, ones):
        return x / (ones.amax(-1, keepdim=True) * scales)

    compiled = minifw.compile(divided)
    got, expected = (f(x, ones).cpu().numpy() for f in (compiled, divided))
    assert launches(compiled) == {"row_group": 1}
    is_tiny = (x.abs() < 1e-30).cpu().numpy()  # the step's remainder is then subnormal
    np.testing.assert_array_equal(got[~is_tiny], expected[~is_tiny])
    np.testing.assert_allclose(got[is_tiny], expected[is_tiny], rtol=2**-23, atol=2**-149)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


def linear_step(device, dtype, forward, *, accumulates=False, classes=24):
    def scenario(compile):
        layers = nn.ModuleList(nn.Linear(8, classes) for _ in range(2)).to(device)
        targets = minifw.arange(42, device=device) % classes
        targets[5] = -100

        def step(x):
            if not accumulates:
                layers.zero_grad()
            with minifw.autocast(device, minifw.bfloat16, enabled=dtype == "bfloat16"):
                loss, *rest = forward(x, layers, targets)
            loss.backward()
            return loss.detach(), [each.detach() for each in rest]

        step = compile(step)
        for i in range(3):
            x = randn(6, 7, 8, device=device, seed=i, requires_grad=True)
            yield step(x), x.grad, grads(layers)

    return check(scenario, precision=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("accumulates", "count"), [(False, 1), (True, 3)])
def test_sums_into_products(cuda, dtype, accumulates, count):
    def forward(x, layers, _):
        h = x.sin()
        return [(layers[0](h) * layers[1](h)).sum()]

    compiled = linear_step(cuda, dtype, forward, accumulates=accumulates)
    assert compiled.fusion_stats["sums_into_products"] == count


@pytest.mark.parametrize(
    "meddle", [lambda z: z, lambda z: z[0].mul_(2) * 0], ids=["used", "written"]
)
def test_a_product_that_others_need_adds_nothing(cuda, meddle):
    def scenario(compile):
        weight = randn(8, 8, device=cuda, requires_grad=True)

        def step(x):
            (found,) = grad(weight.sin().sum(), weight)
            other = meddle(product := x @ x)
            return found + product, other

        step = compile(step)
        yield from (step(randn(8, 8, device=cuda, seed=i)) for i in range(2))

    assert check(scenario).fusion_stats["sums_into_products"] == 0


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, gain, shift: x + F.layer_norm(x, [8], gain, shift).sin(), 1),
        (lambda x, gain, shift: x.sin() * F.rms_norm(x, [8], gain), 0),  # the other comes later
    ],
)
def test_sums_into_norms(device, function, count):
    assert differentiated(function, device, (4, 8)).fusion_stats["sums_into_norms"] == count


def test_a_sum_takes_an_addend_as_it_was(cuda):
    def scenario(compile):
        def step(x):
            grad(x.sum(), x)
            half = x.detach().bfloat16()
            before = (changed := half.sin()).float()
            changed[0].zero_()
            return before + (half @ half).float(), changed

        yield compile(step)(randn(8, 8, device=cuda, requires_grad=True))

    check(scenario, precision="bfloat16")


@pytest.mark.parametrize(
    ("also", "count"),
    [(lambda qkv: 0, 4), (lambda qkv: qkv[:, :, 0].detach().sum(), 3)],
    ids=["alone", "read again"],
)
def test_rotary_works_in_place_on_a_packed_tensor(cuda, also, count):
    def scenario(compile):
        cos, sin = (randn(6, 4, device=cuda, seed=s) for s in (1, 2))

        def step(x):
            qkv = x.sin()
            q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
            q, k = (F.rotary_embedding(part, cos, sin) for part in (q, k))
            y = F.scaled_dot_product_attention(q, k, v) + also(qkv)
            return y.detach(), grad(y.square().sum(), x)

        step = compile(step)
        for i in range(2):
            yield step(randn(2, 6, 3, 2, 8, device=cuda, seed=i, requires_grad=True))

    assert check(scenario).fusion_stats["slices_in_place"] == count


def loss_of(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets, **options)


def altered(x, layers, targets):
    logits = layers[0](x)
    logits[0].mul_(2)
    return [loss_of(logits, targets)]


HEADS = {  # with whether it is chunked, and whether the loss makes its gradient at once
    "plain": (lambda x, m, t: [loss_of(m[0](x), t)], True, True),
    "smoothed": (lambda x, m, t: [loss_of(m[0](x), t, label_smoothing=0.1) / 4], True, True),
    "capped": (lambda x, m, t: [loss_of(3 * (m[0](x) / 3).tanh(), t)], True, True),
    "untransposed": (lambda x, m, t: [loss_of(x @ m[0].weight.t().clone(), t)], True, True),
    "returned": (lambda x, m, t: [loss_of(z := m[0](x), t), z], False, True),
    "another user": (lambda x, m, t: [loss_of(z := m[0](x), t) + z.amax()], False, True),
    "altered": (altered, False, True),
    "squared": (lambda x, m, t: [loss_of(m[0](x), t) ** 2], False, False),
}


@pytest.mark.parametrize("case", HEADS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_head(device, monkeypatch, case, dtype):
    monkeypatch.setattr(head, "CHUNK_BYTES", 16 * 24 * (2 if dtype == "bfloat16" else 4))
    forward, is_chunked, is_fused = HEADS[case]
    compiled = linear_step(device, dtype, forward, accumulates=case == "smoothed")
    stats = compiled.fusion_stats
    assert ("chunked_head" in near_misses(compiled)) != is_chunked
    assert stats["chunked_head"] == is_chunked
    assert stats["loss_with_gradient"] == (is_fused and device == "cuda")


@pytest.mark.parametrize("chunk_bytes", [2**30, 16 * 24 * 2])
@pytest.mark.parametrize("case", ["plain", "smoothed", "squared"])
def test_an_odd_vocabulary_is_padded_and_never_copied(
    cuda, monkeypatch, pad_small_products, case, chunk_bytes
):
    pad_small_products()
    monkeypatch.setattr(head, "CHUNK_BYTES", chunk_bytes)
    compiled = linear_step(cuda, "bfloat16", HEADS[case][0], classes=21)
    assert compiled.fusion_stats["chunked_head"] == (chunk_bytes < 2**30 and case != "squared")
    copies = [x for x, _ in compiled._cache.recordings[0].program._steps if x.name == "copy"]
    shapes = [x.outputs[0].layout.shape for x in copies]
    assert not [
        shape for shape in shapes if len(shape) > 1 and min(shape[-2:]) > 1 and shape[-1] > 20
    ]


def test_chunked_logits_never_exist_whole(device, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_BYTES", 2**18)
    weight = randn(1024, 4, device=device, requires_grad=True)
    x, targets = randn(512, 4, device=device), minifw.arange(512, device=device)

    def step():
        return grad(F.cross_entropy(F.linear(x, weight), targets), weight)[0]

    compiled = minifw.compile(step)
    assert minifw.allclose(compiled(), step(), atol=1e-6)
    nodes = [node for node, _ in compiled._cache.recordings[0].program._steps]
    assert max(place.slot.nbytes for node in nodes for place in node.writes) == 2**18


def test_a_bad_target_is_still_reported(cuda):
    x = randn(4, 8, device=cuda, requires_grad=True)
    step = minifw.compile(lambda targets: grad(F.cross_entropy(x, targets), x)[0])
    with pytest.raises(IndexError, match="cross_entropy: index 8"):
        step(minifw.tensor([0, 1, 8, 2], device=cuda)).cpu()
    assert step.fusion_stats["loss_with_gradient"] == 1
