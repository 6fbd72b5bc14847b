import dataclasses
import json
from types import SimpleNamespace

import pytest

from benchmarks import generation, run, scaling
from benchmarks.contender import build_batches
from benchmarks.costs import memory_estimate, product_flops
from benchmarks.models import MODELS, nn
from benchmarks.plot import bars_of
from benchmarks.results import report
from benchmarks.workloads import CONTENDERS, WORKLOADS, miniature

QUICK = {"rounds": 2, "seconds": 0.001, "timeout": 300}
QUICK_FLAGS = ["--miniature", "--device", "cpu", "--rounds", "1", "--seconds", "0.001"]


def rows_of(text):
    lines = [line for line in text.splitlines() if line.startswith("|")][2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.parametrize(("name", "count"), [("tiny", 804_096), ("resnet", 11_173_962)])
def test_a_model_has_its_published_size(name, count):
    sizes = WORKLOADS[name]
    assert sum(p.numel() for p in MODELS[sizes.family](sizes).parameters()) == count


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
def test_the_flops_are_those_of_the_models_layers(name, monkeypatch):
    sizes, products = miniature(WORKLOADS[name]), []
    model = MODELS[sizes.family](sizes)
    for kind in nn.Linear, nn.Conv2d:

        def counting(layer, x, forward=kind.forward):
            out = forward(layer, x)
            products.append(out.numel() * layer.weight[0].numel())
            return out

        monkeypatch.setattr(kind, "forward", counting)
    model(*build_batches(sizes, "cpu")[0])
    attention = 0 if name == "resnet" else sizes.batch * sizes.length**2 * sizes.width
    assert product_flops(sizes) == 6 * (sum(products) + attention)


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
def test_both_frameworks_reach_the_same_loss(name):
    workloads = {name: miniature(WORKLOADS[name])}
    ours, theirs = run.measure(workloads, ["minifw", "torch-eager"], "cpu", **QUICK)["records"]
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    assert [record["version"].split()[0] for record in (ours, theirs)] == ["minifw", "torch"]
    assert len(ours["ms"]) == len(theirs["ms"]) == 2


def test_a_compiled_model_accumulates_as_pytorch_does(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # its compiler would take a minute
    file = tmp_path / "results.json"
    assert run.main([*QUICK_FLAGS, "--contenders", "model", "--json", str(file)]) == 0
    results = json.loads(file.read_text())
    ours, theirs = results["records"]
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    assert capsys.readouterr().out == report(results) + "\n"


def test_ratios_are_against_pytorch_used_in_the_same_way():
    def record(contender, ms, mebibytes):
        facts = {"workload": "char", "card": "a card", "loss": 1, "failed": False}
        return {**facts, "contender": contender, "ms": ms, "peak_bytes": mebibytes * 2**20}

    records = [
        *(record("minifw", [1, 2, 9], 10), record("rival", [3], 40)),
        *(record("minifw-eager", [8], 60), record("torch-eager", [4], 50)),
        record("minifw-model", [5], 20),
    ]
    results = {"machine": [], "flops_per_second": 1e12, "flops": {"char": 5e8}, "records": records}
    ours, _, eager, _, unpaired = rows_of(report(results))
    assert ours[2:8] == ["2.000", "1.000-9.000", "1.50x", "10", "0.25x", "4.00x"]
    assert (eager[4], unpaired[4]) == ("0.50x", "")
    assert bars_of([results]) == [("char", 1.5, 0.25), ("char, eager", 0.5, 1.2)]

    records[3]["ms"] = [2.5]
    assert rows_of(report(results))[0][4] == "1.50x"
    records[0]["card"] = None  # on a CPU, the better of PyTorch's two ways counts
    assert rows_of(report(results))[0][4] == "1.25x"


def test_warm_ups_share_the_card_as_far_as_they_fit():
    sizes = WORKLOADS["gpt2"]
    eager, rival, model = entries = [
        SimpleNamespace(contender=CONTENDERS[name], sizes=sizes)
        for name in ("torch-eager", "rival", "torch-model")
    ]
    room = 2 * memory_estimate(sizes, compiled=True)
    assert list(run.groups_that_fit(entries, room)) == [[rival, model], [eager]]
    assert list(run.groups_that_fit(entries, 0)) == [[rival], [model], [eager]]


def test_one_failure_loses_no_other_result(capfd):
    tiny = miniature(WORKLOADS["tiny"])
    workloads = {"char": dataclasses.replace(tiny, heads=3), "tiny": tiny}
    results = run.measure(workloads, ["minifw-eager"], "cpu", **QUICK)
    assert "minifw-eager on char failed: Traceback" in capfd.readouterr().err
    failed, finished = rows_of(report(results))
    assert failed[:3] == ["char", "minifw-eager", "failed"]
    assert float(finished[2]) > 0


def test_scaling_sets_each_size_against_the_base(capsys):
    assert scaling.main(QUICK_FLAGS) == 0
    rows = rows_of(capsys.readouterr().out)
    assert [row[0] for row in rows] == ["char", "10x batch", "10x layers", "10x length"]
    assert rows[0][2].endswith("(1.0x)") and rows[1][1].endswith("(10.0x)")


def test_the_growing_context_is_timed_at_new_and_known_lengths(capsys):
    generation.main(["--miniature", "--device", "cpu"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[3].strip() for row in rows] == ["new", "seen before"] * 2
    assert all(0 < float(row[4]) <= float(row[6]) for row in rows)
