"""The pass that finds `transpose_flatten_concat`."""

import pytest

import minifw
from tests.compiler.patterns import HOLDS_BACK, fused, moved_to, near_misses, trained
from tests.kernels.helpers import launches

NAME = "transpose_flatten_concat"


def heads(x):
    """Two maps of (N, C, H, W) for N = 4."""
    first, second = x.split([12, 12], 1)
    return (first * 2).view(4, 2, 2, 3), second.sin().view(4, 4, 3, 1)


def flat(head):
    return head.permute(0, 2, 3, 1).flatten(1)


SPELLINGS = {
    "flatten": lambda a, b: minifw.cat([flat(a), flat(b)], 1),
    "boxes": lambda *maps: minifw.cat(
        [x.movedim(1, -1).contiguous().view(4, -1, 2) for x in maps], 1
    ),
    "rows": lambda *maps: minifw.cat([x.transpose(0, 1).reshape(-1, 3) for x in maps]),
    "stack": lambda a, b: minifw.stack([flat(a), flat(b)], 1),
    "other ranks": lambda a, b: minifw.cat([flat(a), b.view(2, 2, 4, 3).mT.reshape(4, 12)], -1),
    "a plain part": lambda a, b: minifw.cat([flat(a), flat(b), b.flatten(1)], 1)[:, 6:30],
}


def joined(join, device, **options):
    return trained(lambda x, m: join(*heads(x)).reshape(4, 24), device, shape=(4, 24), **options)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_fires(spelling, cuda):
    assert fused(joined(SPELLINGS[spelling], cuda).fusion_stats) == {NAME: 1}


def test_one_kernel_runs_each_way(cuda):
    maps = [minifw.randn(2, 3, n, n, device=cuda, requires_grad=True) for n in (4, 2, 1)]
    step = minifw.compile(lambda maps: minifw.cat([flat(x) for x in maps], 1))
    with launches() as forward:
        y = step(maps)
    with launches() as backward:
        grads = minifw.autograd.grad(y, maps, y.detach())
    assert forward == backward == {"pieces": 1}
    assert all(map(minifw.equal, grads, maps))


def test_a_lone_copy_or_the_cpu_gains_nothing(cuda):
    assert not fused(joined(lambda a, b: minifw.cat([flat(a), b.flatten(1)], 1), cuda).fusion_stats)
    assert not fused(joined(SPELLINGS["flatten"], "cpu").fusion_stats)


def meddled(meddle):
    def body(x, m):
        first, second = (flat(x.view(4, 2, 2, 2) * factor) for factor in (2, 3))
        return meddle(first, lambda z: minifw.cat([z, second], 1)[:, 4:12].square())

    return body


@pytest.mark.parametrize("meddle", HOLDS_BACK)
def test_it_holds_back(meddle, cuda):
    compiled = trained(meddled(meddle), cuda)
    assert compiled.fusion_stats[NAME] == 0
    assert (HOLDS_BACK[meddle] or "") in near_misses(compiled)


def test_it_fires_when_nothing_meddles(cuda):
    assert trained(meddled(lambda z, tail: tail(z)), cuda).fusion_stats[NAME] == 1


def test_it_holds_back_when_a_part_has_been_on_another_device(cuda):
    assert not trained(meddled(moved_to("cpu")), cuda, warns="moves a tensor").fusion_stats


def test_it_holds_back_when_a_source_changes_after_it_is_flattened(cuda):
    def join(a, b):
        parts = [flat(a), flat(b)]
        a[0].mul_(3)
        return minifw.cat(parts, 1)

    compiled = joined(join, cuda)
    assert compiled.fusion_stats[NAME] == 0
