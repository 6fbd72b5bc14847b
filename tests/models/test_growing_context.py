"""A user's own eager loop meets a new length at every token."""

from unittest import mock

import pytest

import minifw
from minifw.core.backend import backend_for
from minifw.models import GPT


@pytest.mark.parametrize("mixed", [False, True])
def test_a_new_length_builds_no_kernel(cuda, mixed):
    model = GPT(13, context=40, layers=1, heads=2, width=32, device=cuda).eval()
    ids, backend = minifw.tensor([[1]], device=cuda), backend_for(cuda)
    sources = []  # those asked for so far, after each token
    with (
        mock.patch.object(backend, "load", wraps=backend.load) as load,
        minifw.no_grad(),
        minifw.autocast(cuda, minifw.bfloat16, enabled=mixed),
    ):
        for _ in range(model.context):
            ids = minifw.cat([ids, model(ids)[:, -1].argmax(-1, True)], 1)
            sources.append({call.args for call in load.call_args_list})
    assert sources[3] and sources[3] == sources[-1]
