"""What a file claims is checked before memory is taken for it."""

import collections
import errno
import io
import json
import os
import pickle
import resource
import tracemalloc
import zipfile

import numpy as np
import pytest

import minifw
from minifw.models import GPT2
from minifw.serialization import _source, safe_globals
from tests.serialization.files import archive, records_of, safetensors_file

HUGE = b"\x8a\x06" + (10**12).to_bytes(6, "little")
RANGE = b"cbuiltins\nrange\n" + HUGE + b"\x85R"
DEEP = b")" + b"\x85" * 10_000
DOUBLING = b")" + b"2\x86" * 60
STORAGE = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x01tQ"


def tensor(shape, strides, more=b""):
    fields = STORAGE + b"K\x00(" + shape + b"t(" + strides + b"t\x89N" + more
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + fields + b"tR"


EXPANDED = tensor(HUGE, b"K\x00")
TEXT = b"X" + (10_000).to_bytes(4, "little") + b"a" * 10_000
CLAIMS = {
    "a set of a range": (b"cbuiltins\nset\n" + RANGE + b"\x85R", "100 times its size"),
    "a size of a range": (b"ctorch\nSize\n" + RANGE + b"\x85\x81", "100 times its size"),
    "a range as arguments": (b"cbuiltins\nset\n" + RANGE + b"R", "not a tuple"),
    "a set of a tensor": (b"cbuiltins\nset\n" + EXPANDED + b"\x85R", "100 times its size"),
    "a negated tensor": (tensor(HUGE, b"K\x00", b"}Vneg\n\x88s"), "100 times its size"),
    "a write to a tensor": (EXPANDED + b"K\x00K\x01s", "tries to change a Tensor"),
    "dimensions": (tensor(b"K\x01" * 65, b"K\x01" * 65), "over 64 dimensions"),
    "an empty tensor": (tensor(b"K\x00" + HUGE * 2, b"K\x01" * 3), "claims shape"),
    "a byte array": (b"\x96" + (10**12).to_bytes(8, "little"), "EOFError"),
    "copies": (
        b"c_codecs\nencode\nq\x00" + TEXT + b"N\x86q\x01" + b"h\x00h\x01R" * 500,
        "100 times",
    ),
    "paths": (b"Va\nq\x00" + b"cpathlib\nPosixPath\nh\x00h\x00\x86Rq\x00" * 40, "100 times"),
    "a deep key": (b"}" + DEEP + b"Ns", "over 64 deep"),
    "deep keys": (b"}(" + DEEP + b"Nu", "over 64 deep"),
    "a deep member": (b"\x8f(" + DEEP + b"\x90", "over 64 deep"),
    "a deep frozen member": (b"(" + DEEP + b"\x91", "over 64 deep"),
    "a doubling key": (b"(" + DOUBLING + b"Nd", "100 times its size"),
    "a doubling storage": (DOUBLING + b"Q", "100 times its size"),
    "an unchecked call": (b"(" + RANGE + b"ibuiltins\nset\n", "no checkpoint needs"),
    "an extension": (b"\x82\x01", "no checkpoint needs"),
    "a planted method": (b"cargparse\nNamespace\n)\x81}V__setstate__\nNsb", "state of a Namespace"),
}


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """The error of loading some bytes, which must name the file and come without much memory."""
    monkeypatch.setattr(_source, "ALLOWANCE", 2**16)

    def load(content, **options):
        (tmp_path / "a file").write_bytes(content)
        tracemalloc.start()
        try:
            with pytest.raises(RuntimeError, match=r"load: cannot read .*a file: ") as caught:
                minifw.load(tmp_path / "a file", **options)
            assert tracemalloc.get_traced_memory()[1] < 2**22
        finally:
            tracemalloc.stop()
        return str(caught.value)

    return load


@pytest.mark.parametrize(("program", "cause"), CLAIMS.values(), ids=CLAIMS)
def test_a_small_pickle_cannot_claim_much(program, cause, refusal):
    assert cause in refusal(archive({"data.pkl": program + b".", "data/0": bytes(4)}))


@pytest.mark.parametrize("protocol", [2, 5])
def test_what_is_large_or_deep_without_cost_still_loads(protocol):
    deep = []
    for _ in range(100):
        deep = [deep]
    values = [range(10**12), deep, {(1, (2,)): bytearray(b"a")}, {1}, collections.deque([1])]
    with safe_globals([collections.deque]):
        content = archive({"data.pkl": pickle.dumps(values, protocol)})
        assert minifw.load(io.BytesIO(content)) == values
    content = archive({"data.pkl": EXPANDED + b".", "data/0": bytes(4)})
    assert minifw.load(io.BytesIO(content)).shape == (10**12,)


def test_what_a_compressed_archive_unpacks_to_is_limited_unless_it_is_trusted(refusal):
    buffer = io.BytesIO()
    buffer.name = "zeros.pt"
    minifw.save(minifw.from_numpy(np.zeros(2**23, np.uint8)), buffer)
    records = records_of(buffer.getvalue())
    content = archive(records, zipfile.ZIP_DEFLATED)
    assert "100 times its size" in refusal(content)
    assert minifw.load(io.BytesIO(content), weights_only=False).shape == (2**23,)
    assert "than deflate" in refusal(archive({"data.pkl": b"N."}, zipfile.ZIP_BZIP2))


def test_a_newer_archive_is_refused(refusal):
    assert "format version 11" in refusal(archive({"data.pkl": b"N.", "version": b"11\n"}))


@pytest.mark.parametrize(
    ("entry", "structure", "cause"),
    [
        ({"shape": [10**12], "data_offsets": [0, 4 * 10**12]}, None, "cut off"),
        ({"shape": [1] * 65}, None, "over 64 dimensions"),
        ({"dtype": "U32"}, None, "'w' has the dtype uint32, which minifw lacks"),
        ({}, "[" * 66 + "]" * 66, "over 64 deep"),
        ({}, "[" * 10_000, "structure is damaged"),
        ({}, '{"dict": [[[], 1]]}', "structure is damaged"),
        ({}, 5, "header is damaged"),
    ],
    ids=range(7),
)
def test_a_safetensors_header_cannot_claim_much(entry, structure, cause, refusal):
    header = {"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | entry}
    if structure is not None:
        header["__metadata__"] = {"minifw.structure": structure}
    assert cause in refusal(safetensors_file(header, bytes(4)), mmap=True)  # so no checksum


def test_the_deepest_object_that_is_saved_loads(tmp_path):
    obj = 1
    for level in range(64):
        obj = [[obj], (obj,), {"key": obj}][level % 3]
    minifw.save(obj, tmp_path / "deep.safetensors")
    assert minifw.load(tmp_path / "deep.safetensors") == obj


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_full_disk_names_the_file_and_leaves_the_old_one(name, tmp_path):
    path, previous = tmp_path / name, resource.getrlimit(resource.RLIMIT_FSIZE)
    minifw.save("old", path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, previous[1]))
    try:
        with pytest.raises(OSError) as caught:
            minifw.save(minifw.ones(5000), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert minifw.load(path) == "old" and os.listdir(tmp_path) == [name]


@pytest.fixture
def folder(tmp_path):
    GPT2(vocab_size=5, n_positions=4, n_layer=1, n_head=1, n_embd=4).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_layer": 10**9}, "n_layer must be at most 1024"),
        ({"vocab_size": 10**12}, "calls for 4,000,000,000,268 weights"),
        ({"layer_norm_epsilon": 10**400}, "layer_norm_epsilon must be a number"),
    ],
)
def test_a_config_cannot_claim_much(changes, cause, folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=f"config.json of {folder}.*{cause}"):
        GPT2.from_pretrained(folder)


def test_a_models_other_files_are_checked(folder):
    weights, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    minifw.save([minifw.ones(1000)], weights)
    with pytest.raises(ValueError, match=r"model.safetensors holds something else"):
        GPT2.from_pretrained(folder)
    weights.rename(folder / "shard")
    for name in f"../{folder.name}/shard", str(folder / "shard"), "*":
        index.write_text(json.dumps({"weight_map": {"w": name}}))
        with pytest.raises(ValueError, match="no file of its folder"):
            GPT2.from_pretrained(folder)
    index.write_text("[" * 100_000)
    with pytest.raises(ValueError, match=r"index.json is not valid JSON"):
        GPT2.from_pretrained(folder)
