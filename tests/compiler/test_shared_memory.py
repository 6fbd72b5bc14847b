"""Memory that tensors share through NumPy, and arguments that are sparse views of large ones."""

import numpy as np
import pytest

import minifw

pytestmark = pytest.mark.filterwarnings("ignore:minifw.compile")


@pytest.mark.parametrize("shared_from", [0, 3])
def test_an_argument_over_the_array_of_a_written_tensor(shared_from):
    array = np.ones(4, np.float32)
    counter = minifw.from_numpy(array)

    @minifw.compile
    def step(x):
        counter.add_(1)
        return x + 0

    for call in range(6):
        given = array if call >= shared_from else np.zeros(4, np.float32)
        assert step(minifw.from_numpy(given)).tolist() == given.tolist()
    assert array.tolist() == [7] * 4


def test_two_written_arguments_over_one_array():
    step, array = minifw.compile(lambda x, y: (x.add_(1), y.add_(1))), np.zeros(4, np.float32)
    step(minifw.zeros(4), minifw.zeros(4))
    step(minifw.from_numpy(array), minifw.from_numpy(array))
    assert array.tolist() == [2] * 4


def test_an_overlapping_write_through_numpy():
    array = np.arange(512 * 512, dtype=np.float32).reshape(512, 512)
    expected = array + array.T
    minifw.from_numpy(array).add_(minifw.from_numpy(array).t())
    np.testing.assert_array_equal(array, expected)


def test_a_few_columns_of_a_large_tensor_are_read_and_written(device):
    data = minifw.arange(300, device=device).view(3, 100)
    expected = data.cpu().numpy().copy()
    step = minifw.compile(lambda x: x.mul_(2) + 1)
    for start in (0, 7, 50, 8):
        expected[:, start : start + 4] *= 2
        found = step(data[:, start : start + 4])
        assert found.tolist() == (expected[:, start : start + 4] + 1).tolist()
    assert data.tolist() == expected.tolist()
    assert "1 traces, 0 eager" in step.explain()
