"""Sharing memory with NumPy, PyTorch, JAX and CuPy; streams, events and memory statistics."""

import gc
import weakref

import numpy as np
import pytest
import torch

import minifw
from minifw.core import dtypes
from minifw.nn import functional as F


@pytest.mark.parametrize("name", dtypes.BY_NAME)
def test_pytorch_shares_every_dtype_both_ways(name):
    ours = minifw.arange(12).to(dtypes.BY_NAME[name]).view(3, 4).T[1:, ::2]
    theirs = torch.from_dlpack(ours)
    assert (theirs.dtype, theirs.stride()) == (getattr(torch, name), ours.stride())
    assert (theirs.data_ptr(), theirs.tolist()) == (ours.data_ptr(), ours.tolist())
    back = minifw.from_dlpack(theirs)
    assert (back.dtype, back.data_ptr(), back.stride()) == (ours.dtype, ours.data_ptr(), (1, 8))
    theirs.zero_()
    assert back.tolist() == ours.tolist() == [[0, 0]] * 3


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_numpy_shares_any_shape(shape):
    array = np.ones(shape, np.float32)
    tensor = minifw.from_dlpack(array).mul_(3)
    assert tensor.shape == shape and (array == 3).all()
    np.testing.assert_array_equal(np.from_dlpack(tensor), array)
    assert np.shares_memory(np.asarray(tensor), array) or not array.size


def test_memory_lives_as_long_as_either_side_and_no_longer():
    array = np.arange(5.0)
    alive, tensor = weakref.ref(array), minifw.from_dlpack(array)
    theirs = torch.from_dlpack(tensor[1:])
    del array, tensor
    gc.collect()
    assert alive() is not None and theirs.tolist() == [1, 2, 3, 4]
    del theirs
    assert alive() is None


def test_a_gpu_tensor_survives_a_capsule(cuda):
    x = minifw.arange(6.0, device=cuda).bfloat16().view(2, 3).T
    capsule = x.__dlpack__(max_version=(1, 0))
    y = minifw.from_dlpack(capsule)
    assert x.__dlpack_device__() == (2, 0)
    assert (y.device, y.data_ptr(), y.tolist()) == (x.device, x.data_ptr(), x.tolist())
    assert np.from_dlpack(x.float(), device="cpu").tolist() == x.tolist()
    with pytest.raises(BufferError, match="used already"):
        minifw.from_dlpack(capsule)


def test_what_cannot_be_shared_is_copied_or_refused():
    frozen = np.broadcast_to(np.arange(3.0), (2, 3))
    assert minifw.from_dlpack(frozen).tolist() == frozen.tolist()
    refused = {
        "read-only": lambda: minifw.from_dlpack(frozen, copy=False),
        "negative": lambda: minifw.from_dlpack(np.arange(3)[::-1]),
        "no dtype": lambda: minifw.from_dlpack(np.ones(1, np.uint16)),
        "requires grad": lambda: np.from_dlpack(minifw.ones(1, requires_grad=True)),
        "on meta": lambda: minifw.ones(1, device="meta").__dlpack__(),
    }
    for words, attempt in refused.items():
        with pytest.raises(BufferError, match=words):
            attempt()
    assert not hasattr(minifw.ones(1), "__cuda_array_interface__")


def test_as_tensor_shares_and_tensor_copies():
    theirs = torch.ones(3)
    shared, copied = minifw.as_tensor(theirs), minifw.tensor(theirs)
    theirs += 1
    assert (shared.tolist(), copied.tolist()) == ([2] * 3, [1] * 3)


def test_jax_shares_both_ways():
    import jax

    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.numpy.arange(2**15, dtype="float32")
        ours = minifw.from_dlpack(theirs)
        assert (ours.data_ptr(), ours[-1].item()) == (theirs.unsafe_buffer_pointer(), 2**15 - 1)
        doubled = ours * 2
        back = jax.dlpack.from_dlpack(doubled)
        assert (back.unsafe_buffer_pointer(), back[3]) == (doubled.data_ptr(), 6)


def test_a_mask_that_a_neighbour_changes_is_no_constant(cuda):
    mask = minifw.ones(8, 8, device=cuda).triu(1).bool()

    def attend(x):
        return F.softmax((x @ x.mT).masked_fill(mask, -minifw.inf), -1) @ x

    compiled, x = minifw.compile(attend), minifw.randn(2, 2, 8, 16, device=cuda)
    compiled(x)
    minifw.from_dlpack(mask.__dlpack__()).zero_()
    assert minifw.allclose(compiled(x), attend(x), atol=1e-5)


def slow_ones(library, **where):
    """Ones that are written only after some tens of milliseconds of queued work."""
    x = library.ones((4096, 4096), dtype=library.float32, **where)
    for _ in range(12):
        x = x @ x / 4096
    return x


@pytest.mark.gpu
@pytest.mark.parametrize("neighbour", ["cupy", "torch"])
def test_work_on_other_streams_is_waited_for(neighbour):
    import cupy

    if neighbour == "cupy":
        library, where, side = cupy, {}, cupy.cuda.Stream(non_blocking=True)
    else:
        library, where, side = torch, {"device": "cuda"}, torch.cuda.stream(torch.cuda.Stream())
    for factor in (2, 3):  # the first round builds kernels, which hides a missing wait
        with side:
            theirs = slow_ones(library, **where) * factor
            assert minifw.from_dlpack(theirs).mean().item() == factor
            ours = slow_ones(minifw, device="cuda") * (factor + 2)
            assert float(library.from_dlpack(ours).mean()) == factor + 2
            with minifw.cuda.stream(minifw.cuda.Stream()):
                ours = slow_ones(minifw, device="cuda") * (factor + 4)
                assert float(library.from_dlpack(ours).mean()) == factor + 4


@pytest.mark.gpu
def test_jax_shares_gpu_memory(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    ours = slow_ones(minifw, device="cuda") * 5
    theirs = jax.dlpack.from_dlpack(ours)
    assert (theirs.unsafe_buffer_pointer(), theirs.mean()) == (ours.data_ptr(), 5)
    assert minifw.from_dlpack(slow_ones(jax.numpy) * 7).mean().item() == 7


@pytest.mark.gpu
def test_the_cuda_array_interface_shares_both_ways():
    import cupy

    class Interface:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    ours = (slow_ones(minifw, device="cuda") * 3).T[1:]
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.asarray(ours)
        assert (theirs.data.ptr, float(theirs.min())) == (ours.data_ptr(), 3)
    assert minifw.as_tensor(Interface(theirs)).data_ptr() == ours.data_ptr()


@pytest.mark.gpu
def test_streams_keep_one_order_and_events_time_it():
    cuda, step = minifw.cuda, minifw.compile(lambda x: x * 2 + 1)
    start, end, side = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True), cuda.Stream()
    for factor in (2, 3):
        start.record()
        x = slow_ones(minifw, device="cuda") * factor
        with cuda.stream(side):
            assert cuda.current_stream() == side
            y = step(x) * slow_ones(minifw, device="cuda")
        assert cuda.current_stream() == cuda.default_stream()
        end.record()
        assert y.mean().item() == 2 * factor + 1
    assert end.query() and side.query() and start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(side.record_event())


@pytest.mark.gpu
def test_memory_statistics_follow_a_tensor():
    cuda = minifw.cuda
    gc.collect()
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    x = minifw.empty(2**28, dtype=minifw.uint8, device="cuda")
    assert cuda.memory_allocated() == before + 2**28 <= cuda.memory_reserved()
    del x
    cuda.empty_cache()
    assert cuda.memory_stats()["allocated_bytes.all.current"] == before
    assert cuda.max_memory_allocated() == before + 2**28 <= cuda.max_memory_reserved()
    assert cuda.memory_reserved() < cuda.max_memory_reserved()
    theirs, ours = torch.cuda.get_device_properties(0), cuda.get_device_properties(0)
    assert all(getattr(theirs, name) == value for name, value in ours._asdict().items())
    assert (cuda.get_device_name(), cuda.get_device_capability()) == (ours.name, ours[1:3])
    assert 0 < cuda.mem_get_info()[0] < ours.total_memory
