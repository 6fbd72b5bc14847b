"""Checkpoints that cross between minifw and PyTorch, and files that claim too much."""

import argparse
import collections
import dataclasses
import io
import os
import pickle
import sys
import tracemalloc
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import minifw
from minifw import nn
from minifw.core.dtypes import BY_NAME
from minifw.serialization import _layers, safe_globals
from tests.oracle import assert_close, make, normal

BOTH_WAYS = pytest.mark.parametrize(("source", "target"), [(torch, minifw), (minifw, torch)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a file.pt"


@BOTH_WAYS
@pytest.mark.parametrize("mmap", [False, True])
def test_every_dtype_with_its_views_and_ties(source, target, mmap, path):
    saved = {}
    for name in BY_NAME:
        x = source.arange(12).view(3, 4).to(getattr(source, name))
        saved[name] = [x, x.t(), x[1:, ::2], x[1, 1], x[:0], x[2].expand(2, 4), x]
    source.save(saved, path)
    content = path.read_bytes()
    for name, views in target.load(path, mmap=mmap).items():
        for found, wanted in zip(views, saved[name], strict=True):
            assert_close(found, wanted, exact=True)
            assert found.stride() == wanted.stride()
        views[0].zero_()
        assert views[-1] is views[0] and not views[2].any()
    assert path.read_bytes() == content


@BOTH_WAYS
def test_a_training_checkpoint(source, target, path):
    def build(library):
        model = library.nn.Sequential(library.nn.Linear(3, 3), library.nn.BatchNorm1d(3))
        optimizer = library.optim.AdamW(model.parameters(), eps=0.1)
        return model, optimizer, library.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    def train(library, model, optimizer, scheduler):
        optimizer.zero_grad()
        model(make(library, normal(4, 3))).exp().sum().backward()
        optimizer.step()
        scheduler.step()
        return model[0].weight

    def extras(x):
        return [x.Size([2]), x.device("cuda:1"), x.bfloat16, {1}, b"\xff", 1j, 2**80]

    first, second = build(source), build(target)
    weight = train(source, *first)
    weight.label = "marked"
    source.save([[x.state_dict() for x in first], weight, extras(source)], path)
    states, weight, others = target.load(path)
    assert type(weight) is target.nn.Parameter and weight.requires_grad and weight.label == "marked"
    assert repr(others) == repr(extras(target))
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    for _ in range(2):
        assert_close(train(target, *second), train(source, *first))


@pytest.mark.parametrize("source", [torch, minifw])
def test_numpy_values_and_namespaces_need_no_trust(source, path):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(["é"]), np.ones(2, ">i4"), np.zeros(0)]
    others = [np.float32(2), argparse.Namespace(out=Path("a")), collections.OrderedDict(a=range(2))]
    source.save([arrays, others, torch.__version__[:3]], path)
    found_arrays, found_others, _ = minifw.load(path)
    assert [x.tolist() for x in found_arrays] == [x.tolist() for x in arrays]
    assert repr(found_others) == repr(others)


def test_pytorchs_lazy_conjugate_and_version(path):
    torch.save([torch.tensor([1 + 2j]).conj(), torch.__version__], path)
    tensor, version = minifw.load(path)
    assert (tensor.tolist(), version) == ([1 - 2j], str(torch.__version__))


def test_devices(cuda, path):
    x = minifw.tensor([1.0, 2.0], device=cuda)
    minifw.save([x, x[1:]], path)
    assert torch.load(path, "cpu")[1].tolist() == [2]
    for map_location, wanted in [(None, "cuda"), ("cpu", "cpu"), (lambda x, saved: x, "cpu")]:
        whole, part = minifw.load(path, map_location)
        whole.add_(1)
        assert (part.device.type, part.tolist()) == (wanted, [3])


def test_classes_need_trust_or_a_listing(monkeypatch):
    module = types.ModuleType("users_script")
    module.Config = dataclasses.make_dataclass("Config", ["width"])
    module.Config.__module__ = module.__name__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    buffer = io.BytesIO()
    minifw.save(module.Config(3), buffer)

    def load(**options):
        return minifw.load(io.BytesIO(buffer.getvalue()), **options)

    with safe_globals([module.Config]):
        assert load() == load(weights_only=False) == module.Config(3)
    with pytest.raises(RuntimeError, match=r"users_script.Config.*weights_only=False"):
        load()


LAYERS = {
    **dict.fromkeys(["Identity", "Flatten", "ReLU", "ReLU6", "SiLU", "Tanh", "Sigmoid"], ()),
    **dict.fromkeys(["LayerNorm", "RMSNorm", "BatchNorm1d", "BatchNorm2d"], (4,)),
    **{f"{x}Pool{n}d": (2,) for x in ("Max", "Avg", "AdaptiveAvg") for n in (1, 2)},
    **dict.fromkeys(["Conv1d", "Conv2d", "ConvTranspose2d"], (4, 2, 3, 2, 1)),
    **{
        "Linear": (4, 2),
        "GELU": ("tanh",),
        "Softmax": (1,),
        "LogSoftmax": (1,),
        "LeakyReLU": (0.3,),
        "Dropout": (1.0,),
        "Embedding": (4, 2),
    },
}


@pytest.mark.parametrize("source", [torch, minifw])
def test_whole_modules(source, path):
    assert _layers.ALIKE - LAYERS.keys() == {"Module", "Sequential", "ModuleList", "ModuleDict"}
    n = source.nn
    layers = {name: n.Sequential(getattr(n, name)(*given)) for name, given in LAYERS.items()}
    source.save(n.ModuleList([n.ModuleDict(layers)]), path)
    with safe_globals([getattr(nn, name) for name in _layers.ALIKE]):
        (loaded,) = minifw.load(path)
    for name, layer in layers.items():
        x = np.arange(3) if name == "Embedding" else normal(*[4] * (3 + name.endswith("2d")))
        assert_close(loaded[name](make(minifw, x)), layer(make(source, x)))
        assert list(loaded[name].state_dict()) == list(layer.state_dict())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: torch.nn.Conv2d(1, 1, 1, padding_mode="reflect"), "padding_mode='reflect'"),
        (lambda: torch.nn.LSTM(1, 1), "LSTM.*state_dict"),
        (lambda: torch.zeros(1, dtype=torch.float8_e5m2), "float8_e5m2, which minifw lacks"),
    ],
)
def test_what_would_differ_is_refused(build, cause, path):
    torch.save(build(), path)
    with pytest.raises(RuntimeError, match=cause):
        minifw.load(path, weights_only=False)


def test_a_file_that_minifw_wrote_still_opens():
    with safe_globals([nn.Sequential, nn.Linear]):
        loaded = minifw.load(Path(__file__).with_name("archive.pt"))
    assert loaded["model"](minifw.ones(2)).tolist() == [7]
    assert loaded["view"].data_ptr() == loaded["model"][0].weight[0, 1:].data_ptr()


def rewritten(path, edit, compression=zipfile.ZIP_STORED):
    result = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(result, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(".pkl") else old.read(name))
    return io.BytesIO(result.getvalue())


def test_an_archive_that_was_compressed(path):
    torch.save(torch.ones(3), path)
    assert minifw.load(rewritten(path, bytes, zipfile.ZIP_DEFLATED)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"K\x07\x85", b"K\x08\x85", "needs 32 bytes"),  # shape
        (b"K\x01\x85", b"K\x02\x85", "needs 52 bytes"),  # strides
        (b"K\x01\x85", b"J\xff\xff\xff\xff\x85", "claims shape"),
        (b"QK\x00", b"QK\x01", "needs 32 bytes"),  # offset
        (b"K\x07t", b"K\x09t", "has 28 bytes, not 36"),
    ],
)
def test_claims_are_checked(old, new, cause, path):
    torch.save(torch.ones(7), path)
    with pytest.raises(RuntimeError, match=cause):
        minifw.load(rewritten(path, lambda data: data.replace(old, new)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps(os.getcwd, 2), "getcwd"),
        (pickle.dumps(np.array([None]), 2), "not numbers or text"),
        (b"\x80\x02ctorch\nfloat32\n}b.", "tries to change a dtype"),
        (b"\x80\x02cargparse\nNamespace\n}b.", "tries to change a type"),
    ],
)
def test_the_allow_list(content, cause, path):
    minifw.save(1, path)
    with pytest.raises(RuntimeError, match=cause):
        minifw.load(rewritten(path, lambda data: content))


def test_damage_is_named_and_never_changes_a_value(path):
    minifw.save({"w": minifw.tensor([1.0, 2.0])}, path)
    content = path.read_bytes()
    for place in range(len(content)):
        with pytest.raises(RuntimeError, match=r"cut off|empty"):
            minifw.load(io.BytesIO(content[:place]))
        flipped = content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]
        try:
            assert minifw.load(io.BytesIO(flipped))["w"].tolist() == [1, 2]
        except RuntimeError as error:
            assert str(error).startswith("load: cannot read")


def test_a_failed_save_leaves_the_old_file(path):
    minifw.save("old", path)
    with pytest.raises(pickle.PicklingError):
        minifw.save(lambda: 0, path)
    assert minifw.load(path) == "old" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["large.pt", "large.safetensors"])
@pytest.mark.parametrize(("mmap", "most"), [(False, 1.2), (True, 0.2)])
def test_loading_takes_the_files_size_at_most(name, mmap, most, tmp_path):
    minifw.save(minifw.ones(2**21), tmp_path / name)
    tracemalloc.start()
    loaded = minifw.load(tmp_path / name, mmap=mmap)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < most * 2**23 and loaded.sum().item() == 2**21
