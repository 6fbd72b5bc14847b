import dataclasses

import pytest

from benchmarks.models import MODELS
from benchmarks.run import measure, report
from benchmarks.workloads import WORKLOADS

MINIATURE = {"layers": 1, "heads": 2, "width": 16, "vocabulary": 11, "batch": 2, "length": 8}
MINIATURE_RESNET = {"widths": (4, 8), "blocks": 1, "side": 6, "batch": 4}
QUICK = {"rounds": 2, "seconds": 0.001, "timeout": 300}


def miniature(name, **changes):
    sizes = MINIATURE_RESNET if name == "resnet" else MINIATURE
    return {name: dataclasses.replace(WORKLOADS[name], **{**sizes, **changes})}


@pytest.mark.parametrize(("name", "count"), [("tiny", 804_096), ("resnet", 11_173_962)])
def test_a_model_has_its_published_size(name, count):
    sizes = WORKLOADS[name]
    assert sum(p.numel() for p in MODELS[sizes.family](sizes).parameters()) == count


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
def test_both_frameworks_reach_the_same_loss(name):
    ours, theirs = entries = measure(miniature(name), ["minifw", "torch-eager"], "cpu", **QUICK)
    assert ours.warm_up["loss"] == pytest.approx(theirs.warm_up["loss"], rel=1e-4)
    assert [entry.warm_up["version"].split()[0] for entry in entries] == ["minifw", "torch"]
    assert len(ours.times) == len(theirs.times) == 2

    ours.times, theirs.times, theirs.contender = [1, 2, 9], [3], "rival"
    assert report(entries).splitlines()[2].split()[2:5] == ["2.000", "1.000-9.000", "1.50x"]


def test_one_failure_loses_no_other_result(capfd):
    workloads = miniature("char", heads=3) | miniature("tiny")
    entries = measure(workloads, ["minifw-eager"], "cpu", **QUICK)
    assert "minifw-eager failed on char: Traceback" in capfd.readouterr().err
    failed, finished = (line.split() for line in report(entries).splitlines()[2:4])
    assert failed == ["char", "minifw-eager", "failed"]
    assert float(finished[2]) > 0
