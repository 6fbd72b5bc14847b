import dataclasses

import pytest

from benchmarks.models import MODELS
from benchmarks.run import measure, report
from benchmarks.workloads import WORKLOADS

MINIATURE = {"layers": 1, "heads": 2, "width": 16, "vocabulary": 11, "batch": 2, "length": 8}
QUICK = {"rounds": 2, "seconds": 0.001, "timeout": 300}


def miniature(name, **changes):
    return {name: dataclasses.replace(WORKLOADS[name], **{**MINIATURE, **changes})}


def test_tiny_has_its_published_size():
    assert sum(p.numel() for p in MODELS["gpt"](WORKLOADS["tiny"]).parameters()) == 804_096


@pytest.mark.parametrize("name", ["gpt2", "llama"])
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
