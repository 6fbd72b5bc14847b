import pytest

import minifw
from benchmarks import bandwidth
from benchmarks.kernel_cases import CASES, Inputs
from benchmarks.kernel_timer import MinifwTimer, as_tuple
from tests.kernels.helpers import launches


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].fused and name != "adamw"])
def test_a_fused_call_gives_what_its_definition_gives(name):
    case, results = CASES[name], []
    inputs = case.inputs(Inputs("cpu", miniature=True))
    for function in case.plain, case.fused:
        minifw.manual_seed(1)
        results.append(as_tuple(function(*inputs)))
    for plain, fused in zip(*results, strict=True):
        assert (fused.shape, fused.dtype) == (plain.shape, plain.dtype)
        assert (fused.float() - plain.float()).norm() < 0.01 * plain.float().norm()


def test_the_plain_adamw_is_the_optimizers():
    optimizer, weight, grad, *_ = Inputs("cpu", miniature=True).optimizer_state()
    (parameter,) = optimizer.param_groups[0]["params"]
    optimizer.state.clear()
    parameter.data.copy_(weight)
    state = minifw.zeros_like(weight), minifw.zeros_like(weight), minifw.zeros(())
    for _ in range(2):
        CASES["adamw"].plain(optimizer, weight, grad, *state)
        CASES["adamw"].fused(optimizer)
    assert minifw.allclose(weight, parameter, atol=1e-6)


def test_each_graph_holds_its_own_direction_for_every_set(cuda):
    timer, case = MinifwTimer(cuda, miniature=True), CASES["softmax"]
    sets = [case.inputs(timer.make) for _ in range(2)]
    with launches() as counts, timer._graphs(case, sets) as (_, graphs):
        assert len(graphs) == 2
    # Once in a call's own graph, and once in the chain.
    assert counts["softmax_forward"] == counts["softmax_backward"] == 4


def test_every_case_runs_and_a_failure_is_only_reported(monkeypatch, capsys):
    monkeypatch.setattr(minifw.cuda, "empty_cache", lambda: None)  # the simulator has no pool
    monkeypatch.setitem(CASES, "copy", CASES["copy"]._replace(plain=lambda x: x.no_such_op()))
    timer = MinifwTimer("cpu", miniature=True)
    assert [name for name in CASES if timer.measure(name, rounds=1) is None] == ["copy"]
    assert "copy failed in minifw" in capsys.readouterr().err


def test_shares_are_of_the_faster_copy():
    def result(*microseconds):
        return {"elements": 2**20, "microseconds": microseconds}

    results = {
        "copy": {"minifw": result(5), "torch": result(4)},
        "norm": {"minifw": result(4, 4), "torch": result(8, 3)},
        "other": {"minifw": None, "torch": result(1)},
    }
    lines = bandwidth.report(results, {"copy": [8], "norm": [4, 6], "other": [1]}).splitlines()
    assert lines[0] == "Copy bandwidth: 2097 GB/s"
    assert [line.replace("|", "").split() for line in lines[5:]] == [
        ["norm", "forward", "4", "4.0", "50%", "8.0", "25%", "2.00x"],
        ["norm", "backward", "6", "4.0", "75%", "3.0", "100%", "0.75x"],
        ["other", "forward", "1", "failed", "1.0", "50%"],
    ]


def test_the_command_times_both_frameworks(monkeypatch, capsys):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # its compiler would take a minute
    flags = "--miniature --device cpu --rounds 1 --cases layer_norm"
    assert bandwidth.main(flags.split()) == 0
    rows = capsys.readouterr().out.splitlines()[5:]
    assert [row.rstrip(" |")[-1] for row in rows] == ["x"] * 3  # each ends in a speed
