import collections
import errno
import io
import json
import math
import os
import pickle
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import minifw
from minifw import nn
from minifw.core.dtypes import BY_NAME


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a file.safetensors"


def round_trip(obj, **options):
    buffer = io.BytesIO()
    minifw.save(obj, buffer)
    buffer.seek(0)
    return minifw.load(buffer, **options)


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def test_plain_values_keep_their_types_and_order():
    obj = {
        "z": [None, True, 1, 1.0, -0.0, 2**80, 0.1, math.inf, -math.inf, math.nan],
        0: ("é\ud800\0", (), [], {}),
        "0": {None: {"tuple": [1]}, 1.5: "dict"},
    }
    assert repr(round_trip(obj)) == repr(obj)


def test_subclasses_of_containers_load_as_plain_ones():
    loaded = round_trip(collections.OrderedDict(shape=minifw.zeros(2, 3).shape))
    assert (type(loaded), type(loaded["shape"])) == (dict, tuple)
    assert loaded == {"shape": (2, 3)}


@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=BY_NAME)
def test_every_dtype_and_layout(dtype, path):
    x = minifw.arange(12).view(3, 4).to(dtype)
    tensors = [x, x.t(), x[1:, ::2], x[1, 1], x[:0], x[2].expand(2, 4)]
    minifw.save(tensors, path)
    for loaded in minifw.load(path), round_trip(tensors):
        for got, wanted in zip(loaded, tensors, strict=True):
            assert (got.dtype, got.shape, got.tolist()) == (dtype, wanted.shape, wanted.tolist())


def test_numpy_arrays_and_scalars():
    values = [np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.array(2.5), np.float64(0.1)]
    for got, wanted in zip(round_trip(values), values, strict=True):
        assert type(got) is type(wanted)
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_names_that_collide_stay_apart():
    one, two, three, four = (minifw.tensor(value) for value in range(1, 5))
    loaded = round_trip({"a.b": one, "a": {"b": two}, "__metadata__": three, "\ud800": four})
    values = loaded["a.b"], loaded["a"]["b"], loaded["__metadata__"], loaded["\ud800"]
    assert [value.item() for value in values] == [1, 2, 3, 4]


def test_ties_survive():
    shared = round_trip(tied_model().state_dict())
    shared["0.weight"].fill_(7)
    assert shared["1.weight"].tolist() == [[7] * 3] * 5
    same = round_trip(tied_model().state_dict(keep_vars=True))
    assert same["0.weight"] is same["1.weight"]


def test_parameters_and_requires_grad():
    weight = nn.Parameter(minifw.ones(2))
    loaded = round_trip([weight, weight.detach(), nn.Parameter(minifw.ones(2), False), weight * 2])
    assert [isinstance(x, nn.Parameter) for x in loaded] == [True, False, True, False]
    assert [x.requires_grad for x in loaded] == [True, False, False, True]
    assert all(x.is_leaf for x in loaded)


def test_devices_are_restored_or_mapped(cuda):
    obj = [minifw.tensor([[1.0, 2.0], [3.0, 4.0]], device=cuda).t(), minifw.tensor([5.0])]
    for map_location, wanted in [
        (None, ["cuda", "cpu"]),
        ("cpu", ["cpu", "cpu"]),
        (minifw.device(cuda), ["cuda", "cuda"]),
        ({"cuda:0": "cpu", "cpu": cuda}, ["cpu", "cuda"]),
        (lambda tensor, saved: tensor, ["cpu", "cpu"]),
    ]:
        loaded = round_trip(obj, map_location=map_location)
        assert [x.device.type for x in loaded] == wanted
        assert [x.tolist() for x in loaded] == [[[1, 3], [2, 4]], [5]]


def test_pytorch_loads_a_state_dict(path):
    model = tied_model()
    minifw.save(model.state_dict(), path)
    theirs = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert theirs[1].weight.tolist() == model[1].weight.tolist()


def test_plain_safetensors_files_load(path):
    safetensors.torch.save_file({"w": torch.tensor([1.5, -2]).bfloat16()}, path, {"format": "pt"})
    (name, weight), *rest = minifw.load(path).items()
    assert (name, weight.dtype, weight.tolist(), rest) == ("w", minifw.bfloat16, [1.5, -2], [])


def test_version_1_still_opens():
    loaded = minifw.load(Path(__file__).with_name("version_1.safetensors"), "cpu")
    weight = loaded["weight"]
    assert isinstance(weight, nn.Parameter) and weight.requires_grad
    assert weight.tolist() == [[1, 2], [3, 4]]
    assert loaded["same"] is weight
    assert loaded["shared"].data_ptr() == weight.data_ptr()
    assert (loaded["half"].dtype, loaded["half"].item()) == (minifw.bfloat16, 0.5)
    assert loaded["numpy"][0].tolist() == [1, 2] and loaded["numpy"][1] == np.float32(3)
    assert loaded["plain"] == {0: (None, True), "list": [1, math.inf, "é"]}


def test_version_2_still_opens():
    loaded = minifw.load(Path(__file__).with_name("version_2.safetensors"))
    assert (loaded["z"].dtype, loaded["z"].tolist()) == (minifw.complex64, [1 + 2j, -3j])
    assert loaded["real"].tolist() == [1.5]


def test_a_missing_device_suggests_map_location(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(minifw.Tensor, "device", minifw.device("cuda:99"))
        minifw.save(minifw.Tensor([1.0]), path)
    with pytest.raises(RuntimeError, match=r"cuda:99, so pass map_location='cpu'"):
        minifw.load(path)
    assert minifw.load(path, "cpu").tolist() == [1]


def looped():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        ({"model": nn.ReLU()}, r"obj\['model'\], a ReLU. Save its state_dict"),
        ([1, {2}], r"obj\[1\], a set"),
        ({(1, 2): 3}, "key of type tuple"),
        (np.array(["a"]), "dtype <U1"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (looped(), "contains itself"),
    ],
)
def test_other_objects_are_refused_and_the_old_file_stays(obj, message, path):
    minifw.save("old", path)
    with pytest.raises((TypeError, ValueError), match=message):
        minifw.save(obj, path)
    assert minifw.load(path) == "old"


def test_a_full_disk_leaves_the_old_file_and_no_draft(path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    minifw.save("old", path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        minifw.save("new", path)
    assert minifw.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_permissions_and_links_behave_as_with_open(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    minifw.save(1, path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    minifw.save(2, link)
    assert (minifw.load(path), stat.S_IMODE(path.stat().st_mode)) == (2, 0o640)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/file'"):
        minifw.save(1, tmp_path / "missing" / "file")


def test_every_cut_is_named(path):
    minifw.save({"w": minifw.ones(3)}, path)
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(RuntimeError, match=r"a file.safetensors: it is (cut off|empty)"):
            minifw.load(path)


def test_no_flipped_bit_changes_a_value_silently():
    obj, buffer = {"w": minifw.tensor([1.0, 2.0]), "step": 12}, io.BytesIO()
    minifw.save(obj, buffer)
    for place in range(buffer.tell()):
        for bit in range(8):
            content = bytearray(buffer.getvalue())
            content[place] ^= 1 << bit
            try:
                assert repr(minifw.load(io.BytesIO(content))) == repr(obj)
            except RuntimeError as error:
                assert str(error).startswith("load: cannot read")


def test_a_newer_version_is_refused(path):
    safetensors.numpy.save_file({}, path, {"minifw.version": "3"})
    with pytest.raises(RuntimeError, match=r"a file.safetensors: it has format version 3"):
        minifw.load(path)


def test_other_formats_are_refused(path):
    torch.save({"w": torch.ones(1)}, path, _use_new_zipfile_serialization=False)
    for content, cause in [
        (path.read_bytes(), "legacy format"),
        (pickle.dumps({"a": [1, 2, 3]}), "pickle"),
        (json.dumps({"a": [1, 2, 3]}).encode(), "not a safetensors file"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            minifw.load(io.BytesIO(content), weights_only=False)
