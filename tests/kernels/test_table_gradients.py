"""A table's gradient, when the rows that are used once are written and not zeroed first."""

import numpy as np
import pytest

import minifw
from minifw.kernels.cuda import embedding
from minifw.nn import functional as F
from tests.kernels.helpers import launches, relative_error, values_and_gradients

ROWS = 307  # no other test has tables of this size, so no plan is shared with one
IDS = np.random.default_rng(0).integers(0, ROWS, (2, 3, 90))  # rows used never, once and often
ONCE, OFTEN = (int(np.flatnonzero(np.bincount(IDS[0].ravel()) == n)[0]) for n in (1, 3))


@pytest.fixture(autouse=True)
def small_tables_are_counted(monkeypatch):
    monkeypatch.setattr(embedding, "COUNTED_BYTES", 0)


def compare(function, cuda, shapes, counted):
    inputs = [minifw.randn(shape) for shape in shapes]
    expected = values_and_gradients(function, inputs)
    inputs = [x.to(cuda) for x in inputs]
    values_and_gradients(function, [x + 1 for x in inputs])  # so that the pool's memory is not zero
    with launches() as counts:
        found = values_and_gradients(function, inputs)
    assert counts["count_lookups"] == counts["zero_rows"] == counted
    assert max(map(relative_error, found, expected)) < 1e-5


@pytest.mark.parametrize("padding", [None, ONCE, OFTEN])
@pytest.mark.parametrize(("width", "dtype"), [(3, minifw.int32), (132, minifw.int64)])
def test_embedding(cuda, width, dtype, padding):
    def look_up(table):
        return F.embedding(minifw.tensor(IDS[0], dtype=dtype, device=table.device), table, padding)

    compare(look_up, cuda, [(ROWS, width)], counted=1)


@pytest.mark.parametrize(
    ("view", "counted"),
    [
        (lambda ids: ids, 2),
        (lambda ids: ids.t().contiguous().t(), 2),
        (lambda ids: ids[0], 1),
        (lambda ids: ids[:, :1].expand(3, 90), 1),
    ],
    ids=["whole", "transposed", "broadcast", "expanded"],
)
def test_embedding_sum_layer_norm(cuda, view, counted):
    def normed(*tables):
        first, second = (minifw.tensor(each, device=tables[0].device) for each in IDS)
        return F.embedding_sum_layer_norm([first, view(second)], tables)

    compare(normed, cuda, [(ROWS, 20), (ROWS + 1, 20)], counted)


def test_each_replay_counts_anew(cuda):
    table = minifw.ones(ROWS, 8, device=cuda, requires_grad=True)
    step = minifw.compile(
        lambda ids: minifw.autograd.grad(F.embedding(ids, table).sum(), table)[0], fullgraph=True
    )
    for ids in (*IDS, IDS[0] * 0, IDS[0]):
        found = step(minifw.tensor(ids, device=cuda)).cpu().numpy()
        assert (np.bincount(ids.ravel(), minlength=ROWS) == found.T).all()


def test_a_bad_id_is_reported_and_not_counted(cuda):
    table = minifw.ones(ROWS, 4, device=cuda, requires_grad=True)
    ids = minifw.tensor([5, ROWS, -1, 2**40, ROWS + 1], device=cuda)
    F.embedding(ids, table).sum().backward()
    with pytest.raises(IndexError, match="embedding: index"):
        minifw.cuda.synchronize()
    assert ((np.arange(ROWS) == 5) == table.grad.cpu().numpy().T).all()
