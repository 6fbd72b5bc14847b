"""`compile` itself: its options, its report, and errors in the middle of a trace."""

import warnings

import pytest

import minifw
from minifw import optim
from minifw.nn import functional as F
from tests.compiler.twins import check, counts, grads, mlp, randn


def test_it_works_as_a_decorator_of_functions_and_methods():
    class Scaler:
        def __init__(self, k):
            self.k = k

        @minifw.compile(fullgraph=True, mode="max-autotune", dynamic=False)
        def scale(self, x, *, shift=0):
            """Scale it."""
            return x * self.k + shift

    scalers, x = [Scaler(2), Scaler(3)], minifw.ones(())
    assert [each.scale(x, shift=1).item() for each in scalers * 3] == [3, 4] * 3
    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Scale it.")
    assert counts(Scaler.scale) == (2, 0)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="a function or a Module, not int"):
        minifw.compile(3)
    with pytest.raises(ValueError, match="mode must be one of"):
        minifw.compile(mlp(), mode="fast")


def test_it_can_be_turned_off(monkeypatch):
    model = mlp()
    assert minifw.compile(model, disable=True) is model
    monkeypatch.setenv("MINIFW_COMPILE", "0")
    f = minifw.compile(lambda x: x.sum().item(), fullgraph=True)
    assert [f(minifw.ones(2)) for _ in range(2)] == [2, 2]
    assert counts(f) == (0, 2) and f.fusion_stats == {} and "MINIFW_COMPILE=0" in f.explain()


def test_a_compiled_function_inside_another_is_part_of_its_trace():
    def scenario(compile):
        step = compile(lambda x: model(x).sum().backward())
        model = compile(mlp())
        for i in range(3):
            model.zero_grad()
            yield step(randn(4, 8, seed=i)), grads(model)

    assert check(scenario, traces=1).fusion_stats["bias_act_dropout"] == 1


def test_python_runs_only_while_tracing(capsys):
    f = minifw.compile(lambda x: print("traced") or x * 2)
    for _ in range(3):
        f(randn(3))
    assert capsys.readouterr().out == "traced\n"


def test_explain_reports_passes_near_misses_launches_replays_and_memory(cuda):
    model = mlp(cuda).requires_grad_(False)

    def forward(x):
        z = model[0](x)
        return F.gelu(z) * z + model(x)

    f = minifw.compile(forward)
    assert f.explain() == "forward: 0 traces, 0 eager calls"
    for rows in (2, 4, 4, 4):
        f(randn(rows, 8, device=cuda))
    report, line = " ".join(f.explain().split()), forward.__code__.co_firstlineno + 1
    assert "forward: 2 traces, 0 eager calls" in report
    assert "argument 0 is another kind of tensor (shape (4, 8)" in report
    assert "Replays: 3 on cuda:0" in report and "bias_act_dropout 1" in report
    assert f"{__file__}:{line} is left alone: its result has another user" in report
    assert "Launches:" in report and "matmul" in report and "MiB of arena" in report


def test_the_cache_is_bounded_and_keeps_what_was_used_last():
    f = minifw.compile(lambda x: x * 2)
    for size in range(1, 11):
        for _ in range(10):
            f(randn(size)), f(randn(99))
    assert counts(f) == (11, 0)
    f(randn(1))
    assert counts(f) == (12, 0)


def test_a_warning_comes_once_and_points_at_the_call():
    f = minifw.compile(lambda x: x.sum().item())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [f(minifw.ones(2)) for _ in range(6)] == [2] * 6
    assert [each.filename for each in caught] == [__file__]


def test_fullgraph_raises_where_a_value_is_read():
    f = minifw.compile(lambda x: x.sum().item(), fullgraph=True)
    for _ in range(5):
        with pytest.raises(RuntimeError, match=r"reads a tensor's value, at .*test_interface"):
            f(randn(3))
    assert (randn(3) * 0).tolist() == [0] * 3


def test_fullgraph_allows_lazy_set_up_but_not_endless_changes():
    log = []
    f = minifw.compile(lambda: log.append(1), fullgraph=True)
    f(), f()
    for _ in range(3):
        with pytest.raises(RuntimeError, match=r"cannot replay the step: it changes len\(log\)"):
            f()


def test_fullgraph_never_backs_off_to_eager():
    f = minifw.compile(lambda x, k: x * k, fullgraph=True)
    with pytest.warns(UserWarning, match="pass a changing number as a tensor"):
        assert [f(minifw.ones(()), k).item() for k in range(20)] == list(range(20))
    assert counts(f) == (20, 0)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_mid_trace_leaves_what_eager_would(device, error):
    def scenario(compile):
        model, kept = mlp(device, dropout=0.25), []
        optimizer = optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x, fails):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), x)).backward()
            optimizer.step()
            x.mul_(2)
            if fails:
                with minifw.no_grad():
                    raise error(loss)
            return loss

        for fails in (True, False, False, True, False):
            x = randn(4, 8, device=device)
            try:
                kept.append(step(x, fails))
            except error as raised:
                kept.append(raised.args[0])
            yield x, kept, grads(model), list(model.parameters()), minifw.is_grad_enabled()

    check(scenario, traces=3)


def test_a_bad_index_raises_at_every_call_and_spoils_nothing(device):
    table = randn(4, 8, device=device)
    f = minifw.compile(lambda indices: F.embedding(indices, table))
    for _ in range(2):
        with pytest.raises(IndexError, match="9"):
            f(minifw.tensor([9], device=device)).tolist()
        assert f(minifw.tensor([2], device=device)).tolist() == table[2:3].tolist()
    assert counts(f) == (1, 0)


def test_reading_a_value_midway_runs_each_half_once(device):
    def scenario(compile):
        model = mlp(device, dropout=0.25)
        optimizer = optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x):
            F.mse_loss(model(x), x).backward()
            optimizer.step()
            loss = F.mse_loss(model(x), x)
            (loss * float(loss.detach() > 0)).backward()
            return loss

        for i in range(5):
            yield step(randn(4, 8, device=device, seed=i)), grads(model)

    check(scenario, warns="reads a tensor's value")
