"""The profiler, anomaly detection, and the pictures of the tape and of compiled graphs."""

import itertools
import json
from xml.etree import ElementTree

import pytest

import minifw
from minifw import nn
from minifw.cuda import nvtx
from minifw.nn import functional as F
from minifw.profiler import (
    ProfilerActivity,
    emit_nvtx,
    profile,
    record_function,
    schedule,
    tensorboard_trace_handler,
)


def work(x):
    return F.layer_norm(x @ x + x, [len(x)]).sum()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_table_counts_ops_and_their_kernels(compiled, device):
    function, x = minifw.compile(work, disable=not compiled), minifw.randn(256, 256, device=device)
    expected = function(x).item()
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with profile(activities=activities, record_shapes=True) as recorded, record_function("mine"):
        results = [function(x) for _ in range(3)]
    function(x)
    rows = {(row.kind, row.key): row for row in recorded.key_averages()}
    norm = rows["op", "add_norm" if compiled else "norm"]
    (kernel,) = (row for (_, name), row in rows.items() if name.startswith("minifw_norm"))
    assert norm.count == kernel.count == rows["op", "matmul"].count == 3
    assert rows["range", "mine"].cpu_time_total > norm.cpu_time_total > kernel.cpu_time_total > 0
    assert norm.device_time_total == kernel.self_device_time_total
    assert (norm.device_time_total > 0) == (device == "cuda")
    assert [each.item() for each in results] == [expected] * 3
    table = recorded.key_averages(group_by_input_shape=True).table("cuda_time_total", row_limit=20)
    assert "[[256, 256], [256, 256]]" in table and ("Self GPU" in table) == (device == "cuda")


def test_a_schedule_writes_a_chrome_trace_per_cycle(device, tmp_path):
    x = minifw.ones(4, device=device)
    plan = schedule(skip_first=1, wait=1, warmup=1, active=2, repeat=2)
    with profile(schedule=plan, on_trace_ready=tensorboard_trace_handler(tmp_path)) as recorded:
        for step in range(14):
            with record_function(f'step "{step}"'):
                x.exp()
            recorded.step()
    traces = [json.loads(file.read_text())["traceEvents"] for file in sorted(tmp_path.iterdir())]
    ranges = [[x["name"] for x in trace if x.get("cat") == "range"] for trace in traces]
    assert ranges == [['step "3"', 'step "4"'], ['step "7"', 'step "8"']]
    tracks = [x["args"]["name"] for x in traces[0] if x["ph"] == "M"]
    assert tracks == ["host", "cuda:0"][: 1 + (device == "cuda")]
    assert all(x["dur"] >= 0 and x["ts"] >= 0 for x in traces[0] if x["ph"] == "X")


def test_nvtx_ranges_surround_ops(monkeypatch, device):
    calls, push, pop = [], nvtx.range_push, nvtx.range_pop
    monkeypatch.setattr(nvtx, "range_push", lambda name: (calls.append(name), push(name)))
    monkeypatch.setattr(nvtx, "range_pop", lambda: (calls.append("end"), pop()))
    x = minifw.ones(4, device=device)
    with emit_nvtx(), record_function("outer"):
        x.exp()
        with pytest.raises(RuntimeError, match="active already"):
            profile().start()
    x.exp()
    assert calls == ["outer", "exp", "end", "end"]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_anomaly_names_the_forward_line(compiled, device):
    def distance(x):
        squares = (x * x).sum()
        return squares.sqrt() + 1  # the culprit

    x = minifw.zeros(3, device=device, requires_grad=True)
    function = minifw.compile(distance, disable=not compiled)
    function(x).backward()
    assert x.grad.isnan().all()
    with minifw.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan") as caught:
        function(x).backward()
    assert "squares = (x * x).sum()" in str(caught.value).splitlines()[-1]
    assert not minifw.autograd.is_anomaly_enabled()


def test_an_error_in_backward_gets_the_forward_line():
    with minifw.autograd.set_detect_anomaly(True):
        y = minifw.ones(3, requires_grad=True).exp()
        with pytest.raises(RuntimeError, match="inplace") as caught:
            y.add_(1).sum().backward()
    assert caught.value.__notes__[0].endswith("y = minifw.ones(3, requires_grad=True).exp()")


def titles(svg):
    picture = ElementTree.fromstring(svg)
    boxes = [
        (float(x.get("y")), float(x.get("x")), float(x.get("width")))
        for x in picture
        if x.get("rx")
    ]
    boxes.sort()
    assert all(a[0] < b[0] or a[1] + a[2] < b[1] for a, b in itertools.pairwise(boxes))
    return [text.text for text in picture if text.get("font-weight")]


def test_the_tape_draws_itself():
    x, w = (minifw.ones(2, 2, requires_grad=True) for _ in range(2))
    loss = ((x @ w).tanh() * x).exp()
    assert sorted(titles(loss.grad_fn._repr_svg_())) == [
        "exp",
        "leaf",
        "leaf",
        "matmul",
        "mul",
        "tanh",
    ]
    assert loss.grad_fn.next_functions[0][0].name() == "mul"


def test_a_compiled_graph_draws_itself_before_and_after_fusion(cuda):
    norm = nn.LayerNorm(8).to(cuda)
    step = minifw.compile(lambda x, y: norm(x + F.dropout(y, 0.5)))
    with pytest.raises(RuntimeError, match="no trace yet"):
        step.graph()
    with minifw.no_grad():
        step(*minifw.ones(2, 4, 8, device=cuda).clone().unbind())
    values = {"argument", "tensor", "from the host"}
    assert set(titles(step.graph(fused=False).svg())) - values == {"dropout", "add", "norm"}
    assert set(titles(step._repr_svg_())) - values == {"add_norm"}
    assert "add_norm(%0, %1" in repr(step.graph())
