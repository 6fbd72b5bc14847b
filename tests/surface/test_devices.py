"""The `meta` device, the default device and pinned memory."""

import copy

import pytest

import minifw
from minifw import nn
from minifw.nn import functional as F


def tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    return model


def test_a_model_of_terabytes_is_built_and_run_on_meta():
    with minifw.device("meta"):
        layer = nn.TransformerEncoderLayer(2**19, 2**12, 2**21)
        out = layer(minifw.randn(128, 2, 2**19))
        out.sum().backward()
    assert (out.shape, out.device) == ((128, 2, 2**19), minifw.device("meta"))
    assert layer.linear1.weight.grad.shape == (2**21, 2**19)
    assert copy.deepcopy(layer).linear1.weight.is_meta
    assert "device='meta', size=(128, 2, 524288)" in repr(out)
    assert minifw.ones(1).is_cpu


def test_meta_values_cannot_be_read():
    x = minifw.empty(2**40, device="meta")
    for read in (x.cpu, x.tolist, x[0].item, x.nonzero):
        with pytest.raises(NotImplementedError, match="to_empty"):
            read()


def test_to_empty_keeps_ties_and_then_takes_weights(device):
    source = tied().to(device).eval()
    with minifw.device("meta"):
        model = tied().eval()
    with pytest.raises(RuntimeError, match="assign=True"):
        model.load_state_dict(source.state_dict())
    assert model.to_empty(device=device) is model
    model.load_state_dict(source.state_dict())
    ids = minifw.tensor([1, 5], device=device)
    assert model[2].weight is model[0].weight
    assert minifw.equal(model(ids), source(ids))


def test_assign_brings_a_meta_model_to_life():
    source, model = tied(), tied().to("meta")
    model.load_state_dict(source.state_dict(), assign=True)
    ids = minifw.tensor([1, 5])
    assert minifw.equal(model(ids), source(ids))


def test_a_compiled_function_runs_on_meta():
    compiled = minifw.compile(lambda x: F.layer_norm(x @ x.T, [5]).relu(), fullgraph=True)
    assert compiled(minifw.empty(5, 3, device="meta")).shape == (5, 5)


def test_the_default_device_nests_and_is_guarded(cuda):
    make = minifw.compile(lambda: minifw.arange(3))
    assert make().is_cpu
    try:
        minifw.set_default_device(cuda)
        with minifw.device("meta"):
            assert minifw.tensor([1.0]).is_meta and minifw.zeros(1, device="cpu").is_cpu
        assert minifw.get_default_device().type == "cuda"
        assert make().is_cuda and make().tolist() == [0, 1, 2]
    finally:
        minifw.set_default_device(None)
    assert make().is_cpu


def test_other_accelerators_can_be_named_but_not_used():
    with pytest.raises(RuntimeError, match="Cannot use mps"):
        minifw.ones(1, device=minifw.device("mps"))


def test_pinned_memory_moves_to_the_gpu(cuda):
    x = minifw.arange(2**22).view(2, -1).T
    pinned = x.pin_memory()
    assert pinned.is_pinned() and not x.is_pinned() and pinned.pin_memory() is pinned
    moved = pinned.to(cuda)
    pinned.zero_()  # a blocking move has read it by now
    later = [x.pin_memory().add_(i).cuda(non_blocking=True) for i in range(3)]  # freed at once
    assert minifw.equal(moved.cpu(), x)
    assert all(minifw.equal(each.cpu(), x + i) for i, each in enumerate(later))
    with pytest.raises(RuntimeError, match="only CPU tensors"):
        moved.pin_memory()


def test_attributes_that_describe_a_tensor(device):
    x = minifw.ones(2, 3, dtype=minifw.bfloat16, device=device)
    assert (x.itemsize, x.element_size(), x.nbytes, x.is_sparse) == (2, 2, 12, False)
    assert (x.is_cuda, x.is_cpu) == (device == "cuda", device == "cpu")
    assert x.get_device() == (0 if x.is_cuda else -1)
    assert x[1].data_ptr() == x.data_ptr() + 6
    y = x.requires_grad_() * 2
    assert y.detach_() is y and y.grad_fn is None
