"""Arguments and results: views, aliases, writes and nesting."""

import collections
import dataclasses

import pytest

import minifw
from minifw.nn import functional as F
from tests.compiler.twins import check, randn

VIEWS = {
    "whole": lambda x, i: x,
    "row": lambda x, i: x[i],
    "column": lambda x, i: x[:, i],
    "transposed": lambda x, i: x.t(),
    "misaligned": lambda x, i: x.flatten()[i + 1 : i + 9],
    "element": lambda x, i: x[i, i],
    "empty": lambda x, i: x[i:i],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_to_a_view_reaches_its_base_and_nothing_else(device, view):
    def scenario(compile):
        f, base = compile(lambda x: (x + 1, x.mul_(2)[None], x)), randn(5, 5, device=device)
        for i in range(5):
            before, alias, same = f(given := view(base, i))
            assert same is given
            yield before, alias.add_(1), base

    check(scenario, traces=1)


def test_overlapping_slices_that_are_only_read_are_replayed():
    def scenario(compile):
        data = randn(20)
        f = compile(lambda x, y: x * y + data[0])
        yield from (f(data[i : i + 4], data[i + 1 : i + 5]) for i in range(8))

    check(scenario, traces=1)


@pytest.mark.parametrize("aliased_first", [False, True])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.t(), lambda x: x[1]])
def test_arguments_that_alias_each_other_see_writes(device, alias, aliased_first):
    def scenario(compile):
        f, a = compile(lambda a, b: (b * 1, a.add_(b) * 1, b * 1)), randn(40, 40, device=device)
        pairs = [(a.clone(), alias(a.clone())), (a, alias(a))]
        for pair in pairs[:: -1 if aliased_first else 1] * 4:
            yield f(*pair), pair

    check(scenario, eager_calls=int(alias(x := randn(2, 2)) is not x))


@pytest.mark.parametrize("aliased_first", [False, True])
@pytest.mark.parametrize("writes_argument", [False, True])
def test_an_argument_that_aliases_the_closure_sees_writes(aliased_first, writes_argument):
    def scenario(compile):
        kept = randn(4, 4)
        f = compile(lambda x: (x if writes_argument else kept).add_(1) * x * kept)
        for x in [randn(4, 4, seed=1).t(), kept.t()][:: -1 if aliased_first else 1] * 4:
            yield f(x), x, kept

    check(scenario, eager_calls=1)


def test_no_pattern_moves_a_read_past_a_write_under_another_name():
    def scenario(compile):
        bias = randn(8, requires_grad=True)

        def step(x, alias):
            z = x + bias
            alias.add_(1)
            (y := F.gelu(z)).sum().backward()
            return y

        x = randn(4, 8)
        yield compile(step)(x, x[:]), bias.grad

    check(scenario, eager_calls=1)


def test_a_leaf_given_later_that_the_closure_also_holds_gets_both_gradients():
    def scenario(compile):
        w = randn(3, requires_grad=True)
        f = compile(lambda x: (x * w.exp()).sum().backward())
        for x in (randn(3, seed=1, requires_grad=True), w, w, w):
            w.grad = None
            yield f(x), w.grad, x.grad

    check(scenario, eager_calls=1)


def test_a_gradient_given_as_an_argument_sees_the_steps_backward():
    def scenario(compile):
        w = randn(3, requires_grad=True)
        w.grad = minifw.zeros(3)
        f = compile(lambda x: (w.exp().sum().backward(), x * 2))
        yield from (f(x) for x in (randn(3), w.grad, w.grad, w.grad))

    check(scenario, eager_calls=1)


@pytest.mark.parametrize("writes", [False, True])
def test_arguments_with_one_history(writes):
    def scenario(compile):
        f = compile(lambda h, row: (h.mul_(3) if writes else h) + row)
        for i in range(5):
            x = randn(3, 3, seed=i, requires_grad=True)
            h = x * 1
            y = f(h, h[0])
            yield y, minifw.autograd.grad(y + h, x, randn(3, 3))

    check(scenario, **({"warns": "changes an argument's history"} if writes else {}))


@pytest.mark.parametrize("written", range(3))
@pytest.mark.parametrize("passed", ["0", "1", "01", "10", "12", "012"])
def test_a_write_with_history_reaches_the_base_and_its_views(passed, written):
    def scenario(compile):
        weight, captured = randn(3, requires_grad=True), {}

        def step(*given):
            found = captured | dict(zip(map(int, passed), given, strict=True))
            found[written][:].mul_(weight.tanh())
            return [found[number].exp() for number in range(3)]

        compiled = compile(step)
        for seed in range(4):
            base = randn(3, 3, seed=seed)
            family = base, base[1:], base[-1]
            captured.update((i, x) for i, x in enumerate(family) if str(i) not in passed)
            for y in (*compiled(*(family[int(i)] for i in passed)), *family):
                yield minifw.autograd.grad(y.sum(), weight, retain_graph=True)

    check(scenario, warns="stays eager")


CHANGES = {
    "history": lambda x: x.mul_(2),
    "hook": lambda x: x.register_hook(lambda grad: grad * 2),
    "attribute": lambda x: setattr(x, "tag", 1),
    "data": lambda x: setattr(x, "data", x.data * 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changing_an_argument_itself_is_done_every_time(change):
    def scenario(compile):
        f = compile(lambda x: (change(x), x.exp())[1])
        for i in range(5):
            leaf = randn(3, 3, seed=i, requires_grad=True)
            y = f(x := (h := leaf * 1)[1])
            yield y, hasattr(x, "tag"), minifw.autograd.grad(y + h, leaf, randn(3, 3))

    check(scenario, warns="changes an argument's")


def test_attributes_of_an_argument_are_read_afresh():
    def scenario(compile):
        f, x = compile(lambda x: x * x.scale), randn(3)
        for x.scale in (2, 2, 3, 3):
            yield f(x)

    check(scenario, traces=2)


def test_a_step_that_depends_on_an_arguments_offset():
    def scenario(compile):
        f, data = compile(lambda x: x.as_strided([3], [2]) + x.storage_offset()), randn(20)
        yield from map(f, [data[1:3], data[4:6]] * 3)

    check(scenario, eager_calls=1)


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_replayed_write_counts_against_saved_values(through_data, is_argument):
    w, kept = randn(3, requires_grad=True), randn(3)

    def write(x):
        (x.data if through_data else x).add_(1)

    f = minifw.compile(write if is_argument else lambda: write(kept))
    for _ in range(3):
        loss = (w * kept).sum()
        f(*[kept] * is_argument)
        if through_data:
            loss.backward()
        else:
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                loss.backward()


def test_a_write_counts_although_an_earlier_argument_was_data():
    w, kept = randn(3, requires_grad=True), randn(3)
    f = minifw.compile(lambda x: x.add_(1))
    f(kept.data)
    loss = (w * kept).sum()
    f(kept)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    x: minifw.Tensor
    extras: dict


def test_nested_arguments_and_results_keep_their_form():
    def step(batch, *, pair):
        y = batch.x + pair.first * batch.extras["scale"]
        return Batch(y, {"pair": Pair(y, None), "rest": [y.shape, "text", y.max(0)]})

    def scenario(compile):
        f = compile(step)
        for i in range(4):
            result = f(Batch(randn(3, seed=i), {"scale": 2}), pair=Pair(randn(3), None))
            assert result.extras["pair"].first is result.x
            yield vars(result), result.extras["rest"][2].indices

    check(scenario, traces=1)


def test_appending_to_a_list_argument_is_done_every_time():
    def scenario(compile):
        f = compile(lambda x, out: out.append(x * 2))
        for i in range(5):
            f(randn(3, seed=i), out := [])
            yield out

    check(scenario, warns="changes a list")


@pytest.mark.parametrize("pick", [lambda h: (h, h[0]), lambda h: (h[:2], h[1:])])
def test_results_that_are_views_of_each_other_share_writes_and_history(pick):
    def scenario(compile):
        f = compile(lambda x: pick(x * 2))
        for i in range(3):
            first, second = f(x := randn(3, 3, seed=i, requires_grad=True))
            first.mul_(3)
            yield second, minifw.autograd.grad(second, x, randn(*second.shape))

    check(scenario, traces=1)
