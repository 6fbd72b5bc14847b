"""Which kernels complex ops, FFTs and joins launch, and the sizes at which those change course."""

import numpy as np
import pytest

import minifw
from minifw.autograd import gradcheck
from minifw.nn import functional as F
from tests.kernels.helpers import launches
from tests.oracle import assert_close, make, normal

TO_CHANNELS_LAST = (0, 2, 3, 1)


def test_complex_arithmetic_is_one_map_kernel(cuda):
    z, w = (minifw.randn(4, 6, dtype=minifw.complex64, device=cuda) for _ in range(2))
    step = minifw.compile(lambda z, w: (z / w.conj() + 1j).abs())
    with launches() as counts:
        z.T * w.T
    assert counts == {"map": 1}
    with launches() as counts:
        fused = step(z, w)
    assert counts == {"map": 1}
    assert_close(fused, (z / w.conj() + 1j).abs())


def test_long_complex_sums(device):
    array = (normal(3, 40000) + 1j).astype(np.complex64)
    found = make(minifw, array, device).mean(1)
    assert_close(found, minifw.tensor(array.astype(np.complex128).mean(1)).cfloat())


@pytest.mark.parametrize("n", [64, 97, 1000, 4096, 10007, 2**16])
def test_transforms_of_every_kind_of_size(device, n):
    """cuFFT has other algorithms, and needs a workspace, for large and for prime sizes."""
    array = (normal(3, n) + 1j * normal(3, n, seed=1)).astype(np.complex64)
    z = make(minifw, array, device)
    misaligned = make(minifw, np.append(np.float32(0), array.real), device)[1:].view(3, n)

    def transforms(fft, z, x):
        half = z[:, : n // 2 + 1] * 1
        results = fft.fft(z, norm="ortho"), fft.ifft(z, norm="ortho"), fft.rfft(x, norm="ortho")
        return *results, fft.irfft(half, n, norm="ortho"), half

    wanted = transforms(np.fft, array.astype(np.complex128), array.real.astype(np.float64))
    compiled = minifw.compile(lambda z, x: transforms(minifw.fft, z, x), fullgraph=True)
    compiled(z * 0, misaligned)
    for results in transforms(minifw.fft, z, misaligned), compiled(z, misaligned):
        for found, exact in zip(results, wanted, strict=True):
            assert_close(found, minifw.tensor(exact).to(found.dtype))


def test_gradcheck_runs_the_kernels(cuda):
    def function(x, y):
        joined = F.transpose_flatten_concat([x, y], TO_CHANNELS_LAST, 1, 1)
        return F.irfft(F.rfft(joined) * F.fft(joined, 10))

    inputs = [make(minifw, normal(2, 3, 1, n, dtype="float64"), cuda, True) for n in (2, 4)]
    with launches() as counts:
        assert gradcheck(function, inputs, fast_mode=True)
    assert {"pieces", "hermitian", "map"} <= counts.keys()


@pytest.mark.parametrize(
    ("shapes", "dims", "kernels"),
    [
        (
            [(2, 70, 7, 9), (2, 3, 40, 41), (2, 2100, 1, 2), (2, 5, 1, 1), (2, 0, 2, 2)],
            TO_CHANNELS_LAST,
            1,
        ),
        ([(2, 72, 5, 20), (2, 4, 2, 4), (2, 1100, 1, 4)], TO_CHANNELS_LAST, 1),
        ([(2, 3, 40, 48), (2, 5, 2, 8)], (0, 2, 1, 3), 1),
        ([(2, 2, 3, 1 + i % 3) for i in range(30)], TO_CHANNELS_LAST, 1),
        ([(2, 2, 3, 1 + i % 3) for i in range(100)], TO_CHANNELS_LAST, 3),
    ],
    ids=["tiles", "tiles of packs", "runs", "many", "chunked"],
)
def test_transpose_flatten_concat_is_one_kernel_each_way(cuda, shapes, dims, kernels):
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    wanted = np.concatenate([x.transpose(dims).reshape(2, x.size // 2) for x in arrays], 1)
    parts = [make(minifw, x, cuda, True) for x in arrays]
    with launches() as forward:
        whole = F.transpose_flatten_concat(parts, dims, 1, 1)
    with launches() as backward:
        grads = minifw.autograd.grad(whole, parts, whole.detach())
    assert forward == backward == {"pieces": kernels}
    assert_close(whole, minifw.tensor(wanted), exact=True)
    for grad, part in zip(grads, parts, strict=True):
        assert_close(grad, part, exact=True)


def test_eager_cat_is_one_kernel(cuda):
    arrays = normal(3, 8), normal(8, 5).T, normal(0, 8), normal(1, 8)
    parts = [
        make(minifw, x.T, cuda).T if x.shape[0] == 5 else make(minifw, x, cuda) for x in arrays
    ]
    with launches() as counts:
        whole = minifw.cat(parts)
    assert counts == {"pieces": 1}
    assert whole.tolist() == np.concatenate(arrays).tolist()
