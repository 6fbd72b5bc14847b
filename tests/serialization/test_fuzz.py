"""A file that is changed at random either loads, or is refused by name.

For the long check, set MINIFW_FUZZ to the number of files for each test.
"""

import argparse
import collections
import io
import json
import math
import os
import pickletools
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

import minifw
from minifw.models import GPT2, Llama
from tests.serialization.files import archive, parts_of, records_of, safetensors_file

FILES = int(os.environ.get("MINIFW_FUZZ", 200))
NUMBERS = [-1, 0, 1, 2, 7, 2**31, 2**40, 2**63, 10**400]
VALUES = [*NUMBERS, 0.5, math.inf, math.nan, None, True, "", "\ud800", "meta", "U16", [], [[]], {}]


def saved(name):
    weight, buffer = minifw.nn.Parameter(minifw.ones(2, 3)), io.BytesIO()
    tensors = [weight, weight, weight.detach().t(), minifw.tensor([1j]), minifw.arange(3)[:0]]
    obj = {"tensors": tensors, 1: (np.ones(2), np.float32(2), None, 1.5)}
    if name.endswith(".pt"):
        tensors[2].label = {(1, 2), b"a"}
        obj["more"] = argparse.Namespace(a=range(9), b=Path("b"), c=collections.Counter("c"))
    buffer.name = name
    minifw.save(obj, buffer)
    return buffer.getvalue()


def with_other_bytes(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at, size = chance.randrange(len(content)), chance.choice([1, 1, 2, 4, 8])
        new = chance.choice([chance.randbytes(size), b"\xff" * size, bytes(size), b""])
        content[at : at + size] = new
    return bytes(content)


def places_in(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


def with_another_value(node, chance):
    node = json.loads(json.dumps(node))
    (holder, key), (other, other_key) = chance.choices(list(places_in(node)), k=2)
    if chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = json.loads(json.dumps(chance.choice([*VALUES, *[other[other_key]] * 5])))
    return node


def with_another_header(content, chance):
    header, data = parts_of(content)
    return safetensors_file(with_another_value(header, chance), data)


def with_another_structure(content, chance):
    header, data = parts_of(content)
    structure = json.loads(header["__metadata__"]["minifw.structure"])
    header["__metadata__"]["minifw.structure"] = json.dumps(with_another_value(structure, chance))
    return safetensors_file(header, data)


def compressed_with_other_bytes(content, chance):
    return with_other_bytes(archive(records_of(content), zipfile.ZIP_DEFLATED), chance)


def with_other_instructions(content, chance):
    records = records_of(content)
    starts = [start for _, _, start in pickletools.genops(records["data.pkl"])]
    steps = [records["data.pkl"][a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    for _ in range(chance.randint(1, 2)):
        at, number = chance.randrange(len(steps)), b"I%d\n" % chance.choice(NUMBERS)
        if chance.random() < 0.5:  # most often a size, a stride or an offset
            at = chance.choice([i for i, step in enumerate(steps) if step.startswith(b"K")])
        others = [chance.choice(steps), chance.choice(pickletools.opcodes).code.encode("latin1")]
        steps[at : at + chance.choice([0, 1, 1])] = [chance.choice([number, number, b"", *others])]
    return archive(records | {"data.pkl": b"".join(steps)})


def check_tensors(obj):
    tensors = obj.get("tensors") if isinstance(obj, dict) else None
    for x in tensors if isinstance(tensors, list) else []:
        if isinstance(x, minifw.Tensor) and x.numel() and not x.is_meta:
            last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
            assert (x.storage_offset() + last + 1) * x.element_size() <= x._storage.nbytes
            assert min(x.stride(), default=0) >= 0


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.safetensors", with_other_bytes),
        ("a.safetensors", with_another_header),
        ("a.safetensors", with_another_structure),
        ("a.pt", with_other_bytes),
        ("a.pt", compressed_with_other_bytes),
        ("a.pt", with_other_instructions),
    ],
)
def test_a_checkpoint(name, change, tmp_path):
    sound, path, refused = saved(name), tmp_path / name, 0
    for seed in range(FILES):
        path.unlink(missing_ok=True)
        path.write_bytes(change(sound, random.Random(seed)))
        try:
            check_tensors(minifw.load(path, mmap=seed % 4 != 0))  # mapping skips most checksums
        except RuntimeError as error:
            assert str(error).startswith(f"load: cannot read {path}: "), f"seed {seed}"
            refused += 1
    assert refused > FILES / 4


@pytest.mark.parametrize("kind", [GPT2, Llama])
def test_a_config(kind, tmp_path):
    if kind is GPT2:
        model = GPT2(vocab_size=5, n_positions=4, n_layer=1, n_head=1, n_embd=4)
    else:
        sizes = {"num_attention_heads": 2, "hidden_size": 4, "intermediate_size": 4}
        scaling = {"rope_type": "linear", "factor": 2}
        model = Llama(vocab_size=5, num_hidden_layers=1, rope_scaling=scaling, **sizes)
    model.save_pretrained(tmp_path)
    path, refused = tmp_path / "config.json", 0
    sound = json.loads(path.read_text()) | {"pad_token_id": 0}
    for seed in range(FILES // 4):
        path.write_text(json.dumps(with_another_value(sound, random.Random(seed))))
        try:
            kind.from_pretrained(tmp_path)
        except (ValueError, TypeError) as error:
            assert str(tmp_path) in str(error), f"seed {seed}"
            refused += 1
    assert refused > FILES / 16
