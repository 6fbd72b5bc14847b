"""The logical ops on views: strides, copies, the two switches, and writing in place."""

import itertools

import numpy as np
import pytest
import torch

import minifw
from minifw.backends import strided
from tests.kernels.helpers import launches
from tests.oracle import assert_same_as_torch, make

VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.permute(2, 1, 0),
    "rotated": lambda x: x.permute(1, 2, 0),
    "with gaps": lambda x: x.repeat(2, 1, 2)[::2, :, ::2].transpose(0, 1),
    "expanded": lambda x: x[:1].transpose(1, 2).expand(4, 4, 4),
    "broadcast": lambda x: x[0].T,
    "column": lambda x: x[:, :1, :1],
}


def cube(library, device, seed=0):
    return make(library, np.random.default_rng(seed).integers(0, 2, (4, 4, 4)) * 0.5, device)


def test_results_are_stored_in_the_inputs_order():
    def scenario(library, device):
        for first, second in itertools.product(VIEWS.values(), repeat=2):
            result = library.logical_xor(
                first(cube(library, device)), second(cube(library, device, 1))
            )
            yield result
            yield [
                step for step, size in zip(result.stride(), result.shape, strict=True) if size > 1
            ]

    assert_same_as_torch(scenario, "cpu")


@pytest.mark.parametrize(
    ("reads_views", "row_major", "kernels", "strides"),
    [(True, False, 1, (1, 4, 16)), (True, True, 1, (16, 4, 1)), (False, False, 3, (16, 4, 1))],
)
def test_switches(cuda, monkeypatch, reads_views, row_major, kernels, strides):
    monkeypatch.setattr(strided, "use_stride_compute_kernel", reads_views)
    monkeypatch.setattr(strided, "force_stride_compute_contig_out", row_major)
    x, y = cube(minifw, cuda).T, VIEWS["with gaps"](cube(minifw, cuda, 1))
    wanted = np.logical_and(x.numpy(force=True), y.numpy(force=True)).tolist()
    with launches() as counts:
        result = minifw.logical_and(x, y)
    assert (counts, result.stride(), result.tolist()) == ({"map": kernels}, strides, wanted)
    with launches() as counts:
        x.logical_and_(y)
    assert (counts, x.stride(), x.tolist()) == ({"map": kernels}, (1, 4, 16), wanted)


def test_a_misspelt_switch_is_refused():
    with pytest.raises(AttributeError):
        strided.use_strided_compute_kernel = False


def test_a_compiled_step_follows_the_switches(monkeypatch):
    step, x = minifw.compile(lambda x: x.logical_not(), fullgraph=True), minifw.ones(2, 3).T
    for name, value in (
        ("force_stride_compute_contig_out", True),
        ("use_stride_compute_kernel", False),
    ):
        assert step(x).stride() == (1, 3)
        with monkeypatch.context() as patch:
            patch.setattr(strided, name, value)
            assert step(x).stride() == (2, 1)


def test_empty_inputs_launch_nothing(cuda):
    x = minifw.empty(3, 0, 2, device=cuda).T
    with launches() as counts:
        results = x.logical_or(minifw.empty(3, device=cuda)), x.logical_not()
    assert not counts and all(y.is_contiguous() and y.shape == (2, 0, 3) for y in results)


def test_writes_keep_the_dtype_and_allow_exact_or_interleaved_aliases(device):
    def scenario(library, device):
        x, y, z = (cube(library, device, seed) for seed in range(3))
        x[0].logical_xor_(x[0])
        y[..., 0].logical_or_(y[..., 1])
        assert library.logical_and(x, z, out=z) is z
        out = library.zeros(4, 4, 4, dtype=library.int16, device=device).permute(2, 0, 1)
        return x, y, z, library.logical_not(y, out=out)

    assert_same_as_torch(scenario, device)


def test_overlapping_views_with_gaps_are_read_before_they_are_written(device):
    x = cube(minifw, device)
    wanted = x[1:, ::2].logical_xor(x[:-1, ::2])
    assert x[1:, ::2].logical_xor_(x[:-1, ::2]).bool().equal(wanted)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda library, x: x[1:].logical_and_(x[:-1]), "partly overlap"),
        (lambda library, x: x.logical_or_(x.transpose(0, 1)), "partly overlap"),
        (lambda library, x: x.logical_xor_(x[0]), "partly overlap"),
        (lambda library, x: library.logical_not(x[1:], out=x[:-1]), "partly overlap"),
        (lambda library, x: x[0].expand(2, 4, 4).logical_not_(), "single memory location"),
        (lambda library, x: library.logical_not(x[:2], out=x[3].expand(2, 4, 4)), "single memory"),
        (lambda library, x: x[0].clone().logical_and_(x), "never resized"),
    ],
)
def test_refused_writes(write, message):
    x = cube(minifw, "cpu")
    with pytest.raises(RuntimeError, match=f"logical_.*{message}"):
        write(minifw, x)
    assert x.equal(cube(minifw, "cpu"))
    with pytest.raises(RuntimeError):
        write(torch, cube(torch, "cpu"))


def test_no_gradient_passes_through_a_write():
    x = minifw.ones(3, requires_grad=True)
    y = x * 2
    y[1:].logical_not_()
    y.sum().backward()
    assert x.grad.tolist() == [2, 0, 0]
