"""Tensors that bring a history into a compiled call: hooks, `autograd.grad` and checkpoints."""

import gc
import random
import weakref

import pytest

import minifw
from minifw.autograd import Function, grad
from minifw.utils.checkpoint import checkpoint
from tests.compiler.twins import check, randn
from tests.oracle import assert_close

FALLS_BACK = "changes an argument's|recorded before the call"


def leaf(seed=0):
    return randn(4, seed=seed, requires_grad=True)


def halved(gradient):
    return gradient * 0.5


def hooked(h, y):
    h.register_hook(halved)
    return (h * y).sum()


def retained(h, y):
    h.retain_grad()
    return (h * y).sum()


def differentiated(h, y):
    return grad((h * y).sum(), h, create_graph=True)[0].square().sum()


def after_reading(function):
    """It ends a trace before it calls `function`."""
    return lambda *tensors: (tensors[0].sum().item(), function(*tensors))[1]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("step", [hooked, retained, differentiated])
def test_an_arguments_gradient_includes_its_uses_from_before_and_after_the_call(step, is_nested):
    """In the first calls the arguments are unrelated, which a replay must not rely on."""

    def scenario(compile):
        f = compile(after_reading(compile(step))) if is_nested else compile(step)
        for i in range(5):
            x = leaf(i)
            h = x.sin()
            (f(h, (h if i > 1 else x).exp()) + h.cos().sum()).backward()
            yield x.grad, h.grad if step is retained else None

    check(scenario, warns=FALLS_BACK)


def test_grad_of_the_only_computed_argument_is_replayed_until_it_has_a_hook():
    def scenario(compile, hooks_from):
        f = compile(lambda h: grad(h.sin().sum(), h)[0])
        for i in range(4):
            h = leaf(i) * 2
            if i >= hooks_from:
                h.register_hook(halved)
            yield f(h)

    check(lambda compile: scenario(compile, 4), traces=1)
    check(lambda compile: scenario(compile, 2), warns=FALLS_BACK)


def test_a_later_hook_on_a_computed_tensor_in_the_closure_is_run():
    def scenario(compile):
        h = leaf() * 2
        f = compile(lambda x: grad((x * h).sum(), h)[0])
        for i in range(4):
            if i == 2:
                h.register_hook(halved)
            yield f(randn(4, seed=i))

    check(scenario, warns=FALLS_BACK)


def test_an_argument_that_retained_its_gradient_is_not_taken_for_one_with_a_hook():
    def scenario(compile):
        f = compile(retained)
        for i in range(6):
            h = leaf(i) * 2
            _ = h.retain_grad() if i < 2 else h.register_hook(halved)
            f(h, randn(4)).backward()
            yield h.grad

    check(scenario, warns=FALLS_BACK)


@pytest.mark.parametrize("target", ["argument", "closure"])
def test_an_argument_may_later_be_a_leaf_of_the_closure(target):
    def scenario(compile):
        w = leaf()
        f = compile(lambda x: grad((x * w).sum(), x if target == "argument" else w)[0])
        for i in range(5):
            yield f(w if i > 1 else leaf(i + 1))

    check(scenario, traces=3, eager_calls=1)


def test_two_arguments_with_one_history_are_not_taken_for_any_two():
    """A checkpoint's second run gets a new tensor for each of its arguments."""

    def scenario(compile):
        f, x, y = compile(lambda a, b: (a.sin() * b).sum()), leaf(1), leaf(2)
        checkpoint(f, x, x).backward()
        yield x.grad
        f(x, y).backward()
        yield x.grad, y.grad

    check(scenario)


def calling_back(action):
    """A Function whose backward calls `action` with the tensor that it saved."""

    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square().sum()

        @staticmethod
        def backward(ctx, upstream):
            (x,) = ctx.saved_tensors
            gradient = 2 * x * upstream
            with minifw.enable_grad():
                action(x)
            return gradient

    return Square.apply


def test_a_saved_leaf_has_the_grad_of_the_original():
    def scenario(compile):
        square = calling_back(compile(lambda x: x.sin().sum().backward()))
        for i in range(3):
            square(x := leaf(i)).backward()
            assert_close(x.grad, 2 * x + x.cos())
            yield x.grad

    check(scenario, traces=1)


@pytest.mark.parametrize(
    "change", [minifw.Tensor.detach_, lambda x: setattr(x, "data", x.data.double())]
)
def test_a_change_to_a_saved_leaf_spares_the_original(change):
    calling_back(change)(x := leaf()).backward()
    assert_close(x.grad, 2 * x)


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize(
    "action", [lambda x: x.sum().backward(), lambda x: x.grad, lambda x: setattr(x, "grad", None)]
)
def test_a_functions_backward_cannot_reach_the_grad_of_a_compiled_argument(action, is_computed):
    y = minifw.compile(calling_back(action))(leaf() * 2 if is_computed else leaf())
    with pytest.raises(RuntimeError, match="Return that gradient instead"):
        y.backward()


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("is_result", [False, True])
def test_a_functions_backward_cannot_write_to_what_the_caller_has(is_result, through_data):
    square = calling_back(lambda x: (x.data if through_data else x.detach()).zero_())

    def function(x):
        saved = x @ x.new_ones(4, 4) if is_result else x
        return square(saved), saved.detach()

    with pytest.raises(RuntimeError, match="cannot write to a compiled function's"):
        minifw.compile(function)(leaf())[0].backward()


def scaling(spend):
    """A Function whose backward uses up the factor that forward left on `ctx`."""

    class Scale(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor, ctx.factors = 3.0, [3.0]
            return x.sum() * 3

        @staticmethod
        def backward(ctx, upstream):
            return (upstream * spend(ctx)).expand(4)

    return lambda x: Scale.apply(x)


def halving(ctx):
    ctx.factor /= 2
    return ctx.factor * 2


def deleting(ctx):
    factor = ctx.factor
    del ctx.factor
    return factor


@pytest.mark.parametrize("spend", [halving, deleting, lambda ctx: ctx.factors.pop()])
def test_a_backward_that_changes_ctx_does_not_spoil_other_calls(spend):
    f = minifw.compile(scaling(spend))
    for _ in range(3):
        assert grad(f(x := leaf()), x)[0].tolist() == [3] * 4
    with pytest.raises(RuntimeError, match=r"has changed .*ctx"):
        (f(leaf()) + f(leaf())).backward()


@pytest.mark.filterwarnings("ignore:minifw.compile")
@pytest.mark.parametrize(
    ("make", "spend"), [(iter, next), (lambda _: random.Random(0), random.Random.random)]
)
def test_a_backward_may_draw_from_a_source_on_ctx(make, spend):
    class Drawn(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.source = make([1.0, 2.0, 3.0])
            return x.sum()

        @staticmethod
        def backward(ctx, upstream):
            return upstream.expand(4) * spend(ctx.source)

    f, x = minifw.compile(lambda x: Drawn.apply(x)), leaf()
    for _ in range(3):
        assert_close(grad(f(x), x)[0], grad(Drawn.apply(x), x)[0])


@pytest.mark.filterwarnings("ignore:minifw.compile")
def test_a_backward_may_change_what_ctx_shares_with_the_caller():
    seen = []

    class Noted(Function):
        factor = 1

        @staticmethod
        def forward(ctx, x):
            ctx.seen = seen
            return x.sum()

        @staticmethod
        def backward(ctx, upstream):
            ctx.seen.append(Noted.factor)
            return upstream.expand(4) * Noted.factor

    f, x = minifw.compile(lambda x: Noted.apply(x)), leaf()
    total = f(x) + f(x)
    Noted.factor = 2
    assert grad(total, x)[0].tolist() == [4] * 4 and seen == [2, 2]


def test_a_saved_parameter_keeps_its_attributes():
    def scenario(compile):
        w = minifw.nn.Parameter(randn(4))
        w.total = minifw.zeros(4)
        square = calling_back(lambda saved: saved.total.add_(isinstance(saved, type(w))))
        f = compile(lambda x: square(w) * x)
        for i in range(3):
            f(minifw.ones(())).backward()
            assert w.total.tolist() == [i + 1] * 4
            yield w.grad

    check(scenario, traces=1)


def test_a_saved_parameter_with_new_data_comes_back_as_forward_saw_it():
    w = minifw.nn.Parameter(minifw.ones(4))
    y = calling_back(lambda _: None)(w)
    w.data = minifw.zeros(4)
    assert grad(y, w)[0].tolist() == [2] * 4


def test_a_saved_leaf_with_new_data_still_has_the_grad_of_the_original():
    def action(saved):
        saved.data = saved.data.clone()
        saved.grad = minifw.ones(4)

    calling_back(action)(x := leaf()).backward()
    assert_close(x.grad, 2 * x + 1)


@pytest.mark.parametrize("returns_leaf", [False, True])
def test_a_gradient_penalty_may_make_a_leaf_and_return_its_loss(returns_leaf):
    def scenario(compile):
        w = leaf()

        @compile
        def step(x):
            w.grad, mixed = None, (x / 2).requires_grad_()
            (slope,) = grad((mixed * w).tanh().sum(), mixed, create_graph=True)
            loss = (slope.norm() - 1) ** 2
            loss.backward()
            return loss, mixed.requires_grad_(False) if returns_leaf else None

        for i in range(4):
            loss, mixed = step(randn(4, seed=i))
            yield loss, w.grad, mixed.grad if returns_leaf else None

    check(scenario, warns="keeps a tensor" if returns_leaf else None)


def test_a_checkpoint_may_pass_a_weight_that_the_function_also_reaches():
    def scenario(compile):
        w, other = minifw.nn.Parameter(randn(4)), leaf(1)
        f = compile(lambda tied: (w.sin() * tied).sum())
        for i in range(5):
            (checkpoint(f, w) if i < 3 else f(other)).backward()
            yield w.grad, other.grad

    check(scenario, traces=3)


def captures_an_argument(compile):
    return compile(lambda x, memory: checkpoint(lambda u: (u * memory).sin(), x))


def is_inside_a_checkpoint(compile):
    f = compile(after_reading(lambda x, memory: (x * memory).sin()))
    return lambda x, memory: checkpoint(lambda u: f(u * 2, memory), x)


@pytest.mark.parametrize("build", [captures_an_argument, is_inside_a_checkpoint])
def test_a_call_that_falls_back_leaves_a_history_that_a_checkpoint_can_repeat(build):
    def scenario(compile):
        f = build(compile)
        for i in range(5):
            x, y = leaf(i), leaf(i + 5)
            f(x.cos(), y.exp()).sum().backward()
            yield x.grad, y.grad

    check(scenario, warns="eager")


STEPS = {
    "forward": minifw.sin,
    "checkpoint": lambda x: checkpoint(minifw.sin, x),
    "grad": lambda x: grad(x.sin().sum(), x, create_graph=True)[0],
}


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_recording_keeps_no_arguments_history_or_grad(name, is_computed):
    f, x = minifw.compile(STEPS[name]), leaf()
    f(x.exp() if is_computed else x).sum().backward()
    gradient = weakref.ref(x.grad._storage)
    del x
    gc.collect()
    assert gradient() is None and len(f._cache.recordings) == 1
