import dataclasses

import pytest

import minifw
from benchmarks import spellings
from benchmarks.contender import build_batches, build_model
from benchmarks.spelled_models import SPELLINGS, build_spelled, plain_twin
from benchmarks.workloads import WORKLOADS, miniature

SIZES = dataclasses.replace(miniature(WORKLOADS["char"]), bias=True)


def loss_and_gradient(model):
    minifw.manual_seed(0)
    loss = model(*build_batches(SIZES, "cpu")[0])
    loss.backward()
    return [loss.item(), *model.positions.weight.grad.flatten().tolist()]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_computes_what_its_twin_does_and_only_that(name):
    plain = build_model(SIZES)
    for weight in plain.parameters():
        minifw.nn.init.normal_(weight, std=0.5)  # large enough for attention's scale to matter
    twin = plain_twin(name)
    found = pytest.approx(loss_and_gradient(build_spelled(SIZES, name, plain)), abs=2e-6)
    assert loss_and_gradient(build_spelled(SIZES, twin, plain)) == found
    assert (loss_and_gradient(plain) == found) == (twin == "plain")


def test_the_table_has_the_twins_and_survives_a_failure(capsys, monkeypatch):
    monkeypatch.setitem(SPELLINGS, "einsum", dataclasses.replace(SPELLINGS["plain"], attention="?"))
    flags = "--miniature --device cpu --rounds 1 --steps 1 --spellings einsum relu-in-place"
    assert spellings.main(flags.split()) == 1
    lines = capsys.readouterr().out.splitlines()[2:]
    plain, failed, twin, spelled = ([x.strip() for x in line.split("|")[1:-1]] for line in lines)
    assert (plain[0], plain[2], failed[:2]) == ("plain", "1.00", ["einsum", "failed"])
    assert spelled[3].endswith("(relu)") and int(spelled[4]) > 0
    assert spelled[5] == twin[5]
