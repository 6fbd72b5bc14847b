"""Real MPI jobs that run `collective_checks` and `parallel_checks`."""

import pytest

from tests.distributed.jobs import mpiexec

STAGED = "staged through the host and MPI, since "


def passes(ranks, device, backend):
    status, output = mpiexec(ranks, "-m", "tests.distributed.rank", device, backend)
    assert (status, output.count(f"of {ranks} passed")) == (0, ranks), output
    return output


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_the_cpu(ranks):
    assert STAGED not in passes(ranks, "cpu", "gloo")


def test_ranks_that_share_a_card(request):
    device = "cuda" if request.config.getoption("--device") == "cuda" else "simulator"
    assert passes(2, device, "nccl").count(STAGED + "some ranks share a card") == 1


def test_the_calls_to_nccl():
    assert STAGED not in passes(2, "simulators", "nccl")


@pytest.mark.gpu
def test_nccl_itself():
    assert STAGED not in passes(1, "cuda", "nccl")
