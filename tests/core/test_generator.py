import copy
import pickle

import pytest

import minifw


def draw(device, generator=None):
    return minifw.rand(5, device=device, generator=generator).tolist()


def test_a_seed_repeats_a_run(device):
    runs = []
    for seed in (1, 1, 2):
        minifw.manual_seed(seed)
        runs.append([draw(device), draw(device)])
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]
    assert minifw.initial_seed() == 2


def test_state_resumes_the_stream(device):
    minifw.manual_seed(-3)
    draw(device)
    state = minifw.get_rng_state()
    expected = draw(device)
    minifw.manual_seed(4)
    draw(device)
    minifw.set_rng_state(state)
    assert draw(device) == expected
    assert draw(device, minifw.Generator().set_state(state)) == expected


def test_generators_do_not_disturb_each_other(device):
    expected = [draw(device), draw(device)]
    minifw.manual_seed(0)
    own = minifw.Generator().manual_seed(0)
    found = [draw(device), draw(device, own), draw(device, own), draw(device)]
    assert found == [expected[0], *expected, expected[1]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_from_the_same_place(duplicate, device):
    original = minifw.Generator().manual_seed(5)
    draw(device, original)
    copied = duplicate(original)
    assert draw(device, copied) == draw(device, original)


def test_a_foreign_state_is_refused():
    with pytest.raises(RuntimeError, match="16 bytes"):
        minifw.set_rng_state(minifw.zeros(100, dtype=minifw.uint8))
