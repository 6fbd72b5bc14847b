"""A tensor as a Python object: descriptions, conversions, copies and text."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch

import minifw
from tests.ops.table.entry import ALL
from tests.oracle import assert_same_as_torch, dtype_name, make, normal


def test_descriptions(device):
    def scenario(library, device):
        x = library.ones(2, 3, 4, dtype=library.float16, device=device)[1, :, 1:]
        assert (x.is_cuda, x.device.type) == (device == "cuda", device)
        sizes = x.size(), x.size(-1), len(x), x.dim(), x.ndim, x.numel(), x.nelement()
        return [*sizes, x.stride(), x.stride(0), x.element_size(), x.is_floating_point()]

    assert_same_as_torch(scenario, device)


def test_promotion_is_pytorchs():
    def types(library, first, second):
        a, b = (library.ones(2, dtype=getattr(library, name)) for name in (first, second))
        promoted = library.empty(0, dtype=library.promote_types(a.dtype, b.dtype))
        results = a * b, a * b[0], a[0] * b[0], a / b, a * 2, a * 2.5, a * True, a[0] * 2.5
        return [dtype_name(x) for x in (promoted, *results)]

    for pair in itertools.product(ALL, repeat=2):
        assert types(minifw, *pair) == types(torch, *pair), pair


def test_division_of_integers(device):
    x = minifw.tensor([-3, 3], device=device)
    assert [(x / 2).tolist(), (x // 2).tolist(), (x % 2).tolist()] == [[-1.5, 1.5], [-2, 1], [1, 1]]


def test_a_0d_tensor_acts_as_a_number(device):
    two, half = minifw.tensor(2, device=device), minifw.tensor(0.5, device=device)
    assert f"{half:.2f} {two:03d} {half}" == "0.50 002 0.5"
    assert ("abc"[two], np.arange(4)[:two].tolist(), float(half), int(half)) == (
        "c",
        [0, 1],
        0.5,
        0,
    )
    assert bool(half) and not two - 2
    assert minifw.tensor([half, two]).tolist() == [0.5, 2]
    assert minifw.full((1,), half).tolist() == [0.5]
    assert minifw.zeros(6).view(two, -1).shape == (2, 3)


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda library: bool(library.ones(2)), RuntimeError),
        (lambda library: len(library.ones(())), TypeError),
        (lambda library: iter(library.ones(())), TypeError),
        (lambda library: library.ones(()).size(0), IndexError),
        (lambda library: "abc"[library.ones(())], TypeError),
        (lambda library: library.ones(2) + "1", TypeError),
        (lambda library: library.ones(2, requires_grad=True).numpy(), RuntimeError),
        (lambda library: library.ones(2, dtype=np.float32), TypeError),
        (lambda library: library.ones(2, dtype=library.int64, requires_grad=True), RuntimeError),
        (lambda library: library.from_numpy(np.ones(3)[::-1]), ValueError),
        (lambda library: library.from_numpy([1.0]), TypeError),
        (lambda library: library.device("gpu"), RuntimeError),
        (lambda library: library.ones(2, dtype=library.int64) // 0, RuntimeError),
    ],
)
def test_misuse_raises_as_in_pytorch(misuse, error):
    for library in (minifw, torch):
        with pytest.raises(error):
            misuse(library)


def test_numpy_shares_memory_both_ways():
    array = np.arange(12, dtype=np.int16).reshape(3, 4)
    x = minifw.from_numpy(array[1:, ::2].T)
    assert (x.dtype, x.stride()) == (minifw.int16, (2, 4))
    x[1, 0] = 100
    x.numpy()[0, 1] = 200
    minifw.as_tensor(array)[0, 0] = 300
    minifw.tensor(array)[0, 1] = 400
    assert array.tolist() == [[300, 1, 2, 3], [4, 5, 100, 7], [200, 9, 10, 11]]


def test_an_array_keeps_its_tensors_memory_alive():
    array = minifw.full((1000,), 7.0).numpy()
    others = [minifw.zeros(1000) for _ in range(10)]
    assert (array == 7).all() and not any(x.any() for x in others)


def test_numpy_values_as_operands():
    x, array = minifw.tensor([1.0, 2.0]), np.array([1.0, 3.0])
    assert (x == array).tolist() == (array == x).tolist() == [True, False]
    assert (x * array).dtype is minifw.float64
    assert (np.float64(2) * x).dtype is minifw.float32
    assert np.exp(x * 0).tolist() == np.asarray(x / x).tolist() == [1, 1]


def test_the_constructor_makes_floats():
    assert (minifw.Tensor([1, 2]).dtype, minifw.Tensor(2, 3).shape) == (minifw.float32, (2, 3))


def test_tensors_hash_by_identity():
    a, b = minifw.ones(2), minifw.ones(2)
    assert {a: "a", b: "b"}[b] == "b"


def test_moving_between_devices_keeps_values_strides_and_history(cuda):
    x = make(minifw, normal(3, 4), requires_grad=True)
    moved = x.t().cuda()
    assert (moved.stride(), moved.tolist()) == ((1, 4), x.t().tolist())
    assert moved.cuda() is moved and x.cpu() is x
    (moved[::2].cpu() * 2).sum().backward()
    assert (x.grad.device.type, x.grad.tolist()) == ("cpu", [[2, 0, 2, 0]] * 3)
    with pytest.raises(TypeError, match=r"cpu\(\)"):
        moved.detach().numpy()


def test_only_0d_tensors_and_indices_cross_devices_unasked(cuda):
    x = minifw.ones(2, device=cuda)
    assert (minifw.tensor(3.0) * x)[minifw.tensor([1])].tolist() == [3]
    with pytest.raises(RuntimeError, match="same device"):
        x + minifw.ones(2)


def test_deepcopy_keeps_sharing_but_not_with_the_original(device):
    x = minifw.zeros(4, device=device)
    leaf = minifw.ones(2, device=device, requires_grad=True)
    leaf.sum().backward()
    whole, tail, copied = copy.deepcopy([x, x[2:], leaf])
    tail.fill_(1)
    assert (whole.tolist(), x.tolist()) == ([0, 0, 1, 1], [0] * 4)
    assert copied.requires_grad and copied.grad is not leaf.grad and copied.grad.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="leaves"):
        copy.deepcopy(leaf * 2)


def test_pickle(device):
    x = minifw.nn.Parameter(make(minifw, normal(2, 3, dtype="bfloat16"), device).t())
    y = pickle.loads(pickle.dumps(x))
    assert (type(y), y.dtype, y.device, y.requires_grad) == (type(x), x.dtype, x.device, True)
    assert y.tolist() == x.tolist()


def test_text():
    x = minifw.tensor([[1.5, -2.25], [0, 3]], requires_grad=True)
    assert (
        repr(x) == "tensor([[ 1.5000, -2.2500],\n        [ 0.0000,  3.0000]], requires_grad=True)"
    )
    assert repr(x[0, 0] * 2) == "tensor(3., grad_fn=<mul>)"
    assert repr(minifw.ones(1).bfloat16()) == "tensor([1.], dtype=minifw.bfloat16)"
    assert repr(minifw.ones(0, 2).long()) == "tensor([], size=(0, 2), dtype=minifw.int64)"
    assert repr(minifw.arange(10_000)).count(",") == 6
