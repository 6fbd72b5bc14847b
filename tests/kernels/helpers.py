import collections
import contextlib
from unittest import mock

import minifw
from minifw.kernels.cuda.backend import Kernel


def values_and_gradients(function, inputs):
    """The output, then each float input's gradient. Masks and the upstream gradient are fixed."""
    minifw.manual_seed(1)
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = function(*leaves)
    upstream = minifw.randn(out.shape, dtype=minifw.float64).bfloat16().to(out)
    return [
        out.detach(),
        *minifw.autograd.grad(out, [x for x in leaves if x.requires_grad], upstream),
    ]


def relative_error(found, expected):
    found, expected = found.cpu().double(), expected.cpu().double()
    error = ((found - expected).norm() / expected.norm()).item()
    assert error == error, "NaN"
    return error


@contextlib.contextmanager
def launches():
    """Count the launches of minifw's own CUDA kernels, by file."""
    counts, launch = collections.Counter(), Kernel.__call__

    def counting(kernel, *arguments):
        counts[kernel.file] += 1
        launch(kernel, *arguments)

    with mock.patch.object(Kernel, "__call__", counting):
        yield counts
