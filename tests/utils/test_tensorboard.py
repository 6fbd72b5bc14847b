import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

import minifw
from minifw.utils.tensorboard import SummaryWriter


def logged(folder):
    """A record is its length, a checksum, an event and a checksum."""
    (file,) = folder.glob("events.*")
    content, found = file.read_bytes(), {}
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event = Event.FromString(content[12 : 12 + length])
        found |= {value.tag: (event.step, value) for value in event.summary.value}
        content = content[16 + length :]
    return found


def test_tensors_reach_the_event_file(device, tmp_path):
    weight = minifw.tensor([1.0, 2.0, 4.5], device=device, requires_grad=True)
    with SummaryWriter(log_dir=tmp_path) as writer:
        writer.add_scalar("loss", weight.sum().bfloat16(), minifw.tensor(3))
        writer.add_histogram("weight", values=weight, global_step=4)
        writer.add_image("image", minifw.rand(3, 4, 5, device=device))
        writer.add_hparams({"lr": 0.1}, {"best": weight[0]}, run_name="run")
        with pytest.raises(NotImplementedError, match="TorchScript"):
            writer.add_graph(None)
    found = logged(tmp_path)
    assert (found["loss"][0], found["loss"][1].simple_value) == (3, 7.5)
    assert (found["weight"][0], found["weight"][1].histo.sum) == (4, 7.5)
    assert (found["image"][1].image.height, found["image"][1].image.width) == (4, 5)
    assert logged(tmp_path / "run")["best"][1].simple_value == 1
    assert writer.log_dir == str(tmp_path)
