"""The collectives against NumPy. Every rank runs each check, and can work out the others' input."""

import contextlib
import re
import warnings

import numpy as np

import minifw
from minifw import distributed as dist
from minifw.kernels.collectives import LARGEST_PACKED

Op = dist.ReduceOp
REDUCTIONS = {Op.SUM: np.sum, Op.MAX: np.max, Op.MIN: np.min, Op.PRODUCT: np.prod, Op.AVG: np.mean}


@contextlib.contextmanager
def raises(kind, pattern):
    """pytest's own would double the time that a rank takes to start."""
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def values_of(rank, shape=(3, 4)):
    """Small integers, which every dtype holds exactly, and its products too."""
    return np.random.default_rng(rank).integers(0, 4, shape)


def on(device, array, dtype=minifw.float32):
    return minifw.tensor(np.asarray(array)).to(dtype).to(device)


def assert_equal(tensor, array):
    wanted = minifw.tensor(np.asarray(array)).to(tensor.dtype)
    np.testing.assert_array_equal(tensor.tolist(), wanted.tolist())


def check_reductions(device, rank, size):
    everyone = np.array([values_of(other) for other in range(size)])
    names = "float32 bfloat16 float16 float64 int64 int32 int8 uint8 bool complex64"
    for dtype in (getattr(minifw, name) for name in names.split()):
        for op, combine in REDUCTIONS.items():
            x = on(device, everyone[rank], dtype)
            is_refused = op not in (Op.SUM, Op.AVG) if dtype.is_complex else op is Op.AVG
            if is_refused and not dtype.is_floating_point:
                with raises(TypeError, op.name):
                    dist.all_reduce(x, op)
            else:
                assert dist.all_reduce(x, op) is None
                assert_equal(x, combine(everyone, 0))


def check_odd_tensors(device, rank, size):
    for shape in (), (0, 3), (LARGEST_PACKED // 4 + 1,):
        x = on(device, values_of(rank, shape))
        dist.all_reduce(x)
        assert_equal(x, sum(values_of(other, shape) for other in range(size)))
    # Elements pair up by index, though the ranks lay them out differently.
    whole = on(device, values_of(rank).T.copy()).T if rank else on(device, values_of(rank))
    dist.all_reduce(whole[:, 1::2])
    expected = values_of(rank)
    expected[:, 1::2] = sum(map(values_of, range(size)))[:, 1::2]
    assert_equal(whole, expected)


def check_nan_wins(device, rank, size):
    for op in (Op.MAX, Op.MIN) if device == "cpu" else ():
        x = on(device, np.where(np.arange(size) == rank, np.nan, 1))
        dist.all_reduce(x, op)
        assert x.isnan().all()


def check_moves(device, rank, size):
    everyone, last = np.array([values_of(other) for other in range(size)]), size - 1
    for dtype in minifw.float32, minifw.int16:
        x = on(device, everyone[rank], dtype)
        whole, parts = x.new_empty(size * 3, 4), [x.new_empty(3, 4) for _ in range(size)]
        dist.all_gather_into_tensor(whole, x)
        dist.all_gather(parts, x)
        dist.broadcast(x, last)
        assert_equal(whole, np.concatenate(everyone))
        assert_equal(minifw.stack(parts), everyone)
        assert_equal(x, everyone[last])
    x = on(device, everyone[rank])
    dist.reduce(x, last)
    assert_equal(x, everyone.sum(0) if rank == last else everyone[rank])


def check_shards_in_place(device, rank, size):
    """As a sharded optimizer uses them: the part is a slice of the whole."""
    everyone = np.array([values_of(other, (size, 5)) for other in range(size)])
    for dtype, op in (minifw.float32, Op.SUM), (minifw.bfloat16, Op.AVG):
        whole = on(device, everyone[rank], dtype)
        dist.reduce_scatter_tensor(whole[rank], whole, op)
        dist.all_gather_into_tensor(whole, whole[rank])
        assert_equal(whole, REDUCTIONS[op](everyone, 0))


def check_objects(device, rank, size):
    found, sent = [None] * size, [{"rank": rank}, "é"]
    dist.all_gather_object(found, (rank, "x" * rank))
    dist.broadcast_object_list(sent, size - 1)
    dist.barrier()
    assert found == [(other, "x" * other) for other in range(size)]
    assert sent == [{"rank": size - 1}, "é"]


def check_a_start_does_not_wait(device, rank, size):
    """Rank 1 starts only after a message that rank 0 sends once it has started."""
    from mpi4py import MPI

    x = on(device, values_of(rank))
    if rank == 1:
        MPI.COMM_WORLD.recv(source=0)
    works = [dist.all_reduce(x, async_op=True), dist.broadcast(y := x.new_ones(2), 0, None, True)]
    if rank == 0 and size > 1:
        MPI.COMM_WORLD.send(None, 1)
    assert all(work.wait() for work in reversed(works))
    assert_equal(x, sum(map(values_of, range(size))))
    assert_equal(y, [1, 1])


def check_compiled(device, rank, size):
    """One rank stays eager, so each call must be kept, unused or repeated, and keep its place."""

    def step(x):
        dist.all_reduce(x * 2)
        first, second, whole = x + 1, x + 1, x.new_empty(size, 3, 4)
        work = dist.all_reduce(first, async_op=True)
        dist.all_reduce(second, Op.MAX)
        dist.all_gather_into_tensor(whole, x)
        work.wait()
        dist.broadcast(x, 0)
        return first - second, whole

    step = minifw.compile(step, fullgraph=True, disable=rank == 1)
    for call in range(3):
        everyone = np.array([values_of(10 * call + other) for other in range(size)])
        difference, whole = step(x := on(device, everyone[rank]))
        assert_equal(difference, (everyone + 1).sum(0) - (everyone + 1).max(0))
        assert_equal(whole, everyone)
        assert_equal(x, everyone[0])
    assert rank == 1 or "1 traces, 0 eager calls" in step.explain()


def check_a_step_that_never_waits_stays_eager(device, rank, size):
    total = on(device, [1.0])

    @minifw.compile
    def step():
        dist.all_reduce(total, async_op=True)

    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        for _ in range(2):
            step()
            dist.barrier()
    assert_equal(total, [size**2])
    assert "2 eager calls" in step.explain()


def check_refusals(device, rank, size):
    x = on(device, values_of(rank))
    with raises(ValueError, f"no rank {size} among"):
        dist.broadcast(x, size)
    with raises(ValueError, f"partner of {12 * size} elements"):
        dist.all_gather_into_tensor(x.new_empty(5), x)
    with raises(TypeError, "must be alike"):
        dist.reduce_scatter_tensor(x, x.double())
    with raises(RuntimeError, "overlap"):
        dist.all_reduce(x[0].expand(2, 4))
    with raises(TypeError, "expected a Tensor"):
        dist.all_reduce(1.0)
    with raises(ValueError, "already"):
        dist.init_process_group()
    if size > 1 and device == "cpu":
        with raises(RuntimeError, r"rank 0 is at \[all_reduce SUM of 1 x float32\].* 2 x float32"):
            dist.all_reduce(x.new_ones(1 + rank))
