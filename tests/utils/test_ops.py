"""What the table of ops cannot say about `utils` and `quant`: time, launches and in-place work."""

import time

import numpy as np
import pytest
import torch

import minifw
from minifw import quant, utils
from tests.oracle import assert_close, normal


def seconds_for(work, device):
    start = time.perf_counter()
    work()
    if device == "cuda":
        minifw.cuda.synchronize()
    return time.perf_counter() - start


def test_sleep_takes_at_least_its_time(device):
    utils.sleep(0, device)  # building the kernel would count as sleep
    assert seconds_for(lambda: utils.sleep(0.05, device), device) >= 0.049


def test_every_replay_of_a_compiled_step_sleeps(device):
    step = minifw.compile(lambda: utils.sleep(0.05, device), fullgraph=True)
    for _ in range(3):
        assert seconds_for(step, device) >= 0.049


@pytest.mark.gpu
def test_sleep_on_a_gpu_returns_before_it_ends():
    utils.sleep(0, "cuda")
    utils.sleep(1, "cuda")
    done = minifw.cuda.Event()
    done.record()
    assert not done.query()
    done.synchronize()


def test_a_compiled_step_updates_a_packed_parameter_in_place():
    weight = minifw.ones(2, 3, requires_grad=True)
    flat, offsets = utils.pack_params([minifw.zeros(1), minifw.full((2, 3), 8.0)], align=4)
    _, grad = utils.unpack_params(flat, offsets, [(1,), (2, 3)])

    @minifw.compile(fullgraph=True)
    def step():
        overflowed = utils.check_non_finite([flat], 0.5)
        utils.add_update_(weight, grad, beta=-1)
        return overflowed

    assert [step().item() for _ in range(3)] == [False] * 3
    assert weight.tolist() == [[1 - 4 - 2 - 1] * 3] * 2
    assert weight.is_leaf
    flat[0] = minifw.nan
    assert step().item()


def test_fake_quantisers_launch_one_kernel_over_the_tensor_each_way(cuda):
    x, upstream = (minifw.tensor(normal(3, 8), device=cuda) for _ in range(2))
    scale = minifw.tensor(np.full((3, 1), 0.3, np.float32), device=cuda, requires_grad=True)
    x.requires_grad_()
    for call, leaves in (
        (lambda: quant.fake_quantize_per_tensor_affine(x, 0.3, 1, -4, 3), [x]),
        (lambda: quant.lsq(x, scale, 0, 7, 3), [x, scale]),
    ):
        with minifw.profiler.profile() as profile:
            minifw.autograd.grad(call(), leaves, upstream)
        assert [event.name for event in profile.events()].count("minifw_map") == 2


def test_fake_quantize_breaks_near_ties_as_pytorch_does_in_a_large_tensor(device):
    """A division in place of the reciprocal's product would round some of these the other way."""
    x = (np.arange(-(2**15), 2**15, dtype=np.float32) + 0.5) * np.float32(0.3)
    grid = 0.3, 1, -(2**15), 2**15
    actual = quant.fake_quantize_per_tensor_affine(minifw.tensor(x, device=device), *grid)
    assert_close(actual, torch.fake_quantize_per_tensor_affine(torch.tensor(x), *grid), exact=True)


def test_a_scale_per_channel_that_was_meant_to_learn_is_refused():
    x, scale = minifw.ones(3), minifw.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"learn it with quant\.lsq"):
        quant.fake_quantize_per_channel_affine(x, scale, x.int(), 0, -4, 3)


def test_fake_quantisers_keep_a_nan():
    x, one = minifw.tensor([minifw.nan]), minifw.ones(())
    assert quant.fake_quantize_per_tensor_affine(x, 1.0, 0, -4, 3).isnan().all()
    assert quant.lsq(x, one, -4, 3).isnan().all()
    assert quant.mul_add(x, 1, 1, minifw.int32).tolist() == [0]
