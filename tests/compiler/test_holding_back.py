"""Every late pass fires on a value, and respects what else has a claim on it."""

import pytest

import minifw
from minifw.autograd import grad
from minifw.compiler.passes import head
from minifw.compiler.passes.pipeline import LATE_PASSES
from minifw.nn import functional as F
from tests.compiler.twins import check, randn


def gradient(function):
    return lambda x, w, via: grad(function(x, w, via).square().sum(), [x, w], allow_unused=True)


def hooked(y, via):
    """So that `via` gets the gradient of this one use of y."""
    (alias := y.view_as(y)).register_hook(via)
    return alias


def loss_of(logits):
    return F.cross_entropy(logits, minifw.arange(len(logits), device=logits.device))


def head_gradients(x, w, via):
    return grad(loss_of(via(F.linear(x, w))), [x, w])


def forked_batch_norm(x, w, via):
    y = F.batch_norm(x.view(2, 8, 2, 2), None, None, training=True).relu()
    y.register_hook(via)
    return y.sin() + y.exp()


def rotated_slice(x, w, via):
    packed = x.detach().sin()
    part = via(packed[:, :4])
    return F.rotary_embedding(part, w[:, :2].detach(), w[:, 2:4].detach()) * packed[:, 4:]


def wide_product(x, w, via):
    rows, matrix = x.detach().repeat(8192, 1).half(), w.detach().repeat(1, 32).half()
    return via(rows @ matrix).relu()


def rotated_attention(x, w, via):
    heads, table = x.repeat(40, 8).half()[None, None], w.detach().repeat(40, 4)
    q, k = (F.rotary_embedding(each, table, table) for each in (heads, heads.sin()))
    out = F.scaled_dot_product_attention(hooked(q, via), k, heads, scale=0.01)
    return grad(out, heads, out.detach())[0].isfinite()  # test_rotary_attention has the values


# Each takes two matrices, and passes the value that its pass would save through `via`.
STEPS = {
    "dead_code": lambda x, w, via: (via(x.exp()), w + 1)[1],
    "common_subexpressions": lambda x, w, via: x.exp() + via(x.exp()),
    "sums_into_products": gradient(lambda x, w, via: hooked(x, via) @ w + x.sin()),
    "sums_into_norms": gradient(lambda x, w, via: x + F.layer_norm(hooked(x, via), [8]).sin()),
    "gradient_sums": gradient(forked_batch_norm),
    "moments_into_batch_norm": lambda x, w, via: F.batch_norm(
        via(x.sin()).view(2, 8, 2, 2), None, None, training=True
    ),
    "casts_into_readers": lambda x, w, via: F.layer_norm(via(x.half().float()), [8]),
    "copies_into_readers": lambda x, w, via: via(x.t().contiguous()) + 1,
    "copies_into_producers": lambda x, w, via: via(x * 3).half(),
    "rotary_into_attention": rotated_attention,
    "slices_in_place": rotated_slice,
    "loss_with_gradient": lambda x, w, via: grad(loss_of(via(x + 1)), x),
    "chunked_head": head_gradients,
    "weight_casts": lambda x, w, via: w[:4].half() + via(w[4:].half()),
    "recomputation": gradient(lambda x, w, via: via(x * 3).sin() + x.sin()),
    "row_group": lambda x, w, via: via(x.sin()).sum(-1),
    "fusion_group": lambda x, w, via: via(x * 2).tanh(),
    "product_epilogue": wide_product,
}
NEEDS_GRADIENTS = {
    *("sums_into_products", "sums_into_norms", "gradient_sums"),
    *("loss_with_gradient", "chunked_head", "recomputation", "rotary_into_attention"),
}
HOPPER_ONLY = {"product_epilogue", "rotary_into_attention"}
NAMES = [
    pytest.param(name, marks=[pytest.mark.gpu] if name in HOPPER_ONLY else [])
    for name in dict.fromkeys(late.name for late in LATE_PASSES)
]


def count(name, device, meddle, **options):
    """How often the pass fires. `meddle(value, results)` may add to the step's results."""

    def scenario(compile):
        w = randn(8, 8, device=device, seed=7, requires_grad=True)

        def step(x):
            results = []
            with minifw.set_grad_enabled(name in NEEDS_GRADIENTS):
                results.append(STEPS[name](x, w, lambda value: meddle(value, results)))
            return results

        step = compile(step)
        for seed in range(2):
            yield step(randn(8, 8, device=device, seed=seed, requires_grad=True))

    return check(scenario, **options).fusion_stats.get(name, 0)


def untouched(value, results):
    return value


def returned(value, results):
    results.append(value.detach())
    return value


def written_through_an_alias(value, results):
    value.data[0].mul_(2)
    return value


@pytest.fixture(autouse=True)
def small_sizes_count(monkeypatch, staged_batch_norm):
    monkeypatch.setattr(head, "CHUNK_BYTES", 4 * 8 * 4)


@pytest.mark.parametrize("name", NAMES)
def test_it_fires(name, cuda):
    is_hopper = minifw.cuda.get_device_capability() == (9, 0)
    assert bool(count(name, cuda, untouched)) == (name not in HOPPER_ONLY or is_hopper)


@pytest.mark.parametrize("name", NAMES)
def test_another_user_still_gets_the_value(name, cuda):
    still_store_it = {"casts_into_readers", "loss_with_gradient", "weight_casts"}
    still_store_it |= {"row_group", "fusion_group", "product_epilogue", "moments_into_batch_norm"}
    expected = count(name, cuda, untouched) if name in still_store_it else 0
    assert count(name, cuda, returned) == expected


@pytest.mark.parametrize("name", NAMES)
def test_a_write_through_an_alias_is_seen(name, cuda):
    # These cross no write: it is dead too, or it comes before or after all that they rewrite.
    unhindered = {"dead_code": 2, "slices_in_place": 1, "loss_with_gradient": 1, "weight_casts": 2}
    unhindered |= {"moments_into_batch_norm": 1}
    assert count(name, cuda, written_through_an_alias) == unhindered.get(name, 0)


@pytest.mark.parametrize("name", NAMES)
def test_a_value_on_another_device_is_left_alone(name, cuda):
    assert count(name, cuda, lambda x, results: x.cpu().to(cuda), warns="moves a tensor") == 0
