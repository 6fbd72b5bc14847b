import pytest

import minifw
from tests.oracle import assert_same_as_torch, make, normal

FORMATS = ("contiguous_format", "channels_last")


@pytest.mark.parametrize("before", FORMATS)
@pytest.mark.parametrize("after", [*FORMATS, "preserve_format"])
def test_strides_values_and_gradients(before, after, device):
    def scenario(library, device):
        leaf = make(library, normal(2, 3, 4, 5), device, requires_grad=True)
        x = leaf.contiguous(memory_format=getattr(library, before))
        wanted = {"memory_format": getattr(library, after)}
        results = [x.clone(**wanted), x.to(**wanted), x.to(library.float64, **wanted)]
        results += [library.ones_like(x, **wanted), x * 2]
        if after in FORMATS:
            results.append(x.contiguous(**wanted))
        for y in results:
            yield from (y, y.stride(), y is x)
            yield [y.is_contiguous(memory_format=getattr(library, name)) for name in FORMATS]
        yield from library.autograd.grad(results[0], leaf, leaf.detach())

    assert_same_as_torch(scenario, device)


def test_a_module_reorders_only_what_has_four_dimensions():
    module = minifw.nn.Linear(2, 3)
    filters = module.filters = minifw.nn.Parameter(minifw.randn(2, 3, 4, 5))
    values, filters.grad = filters.detach().clone(), minifw.ones(2, 3, 4, 5)
    assert module.to(memory_format=minifw.channels_last).filters is filters
    assert filters.stride() == filters.grad.stride() == (60, 1, 15, 3)
    assert minifw.equal(filters, values) and module.weight.stride() == (2, 1)


def test_refusals():
    x = minifw.zeros(2, 3, 4)
    assert not x.is_contiguous(memory_format=minifw.channels_last)
    for method in (x.to, x.clone, x.contiguous):
        with pytest.raises(RuntimeError, match="rank 4"):
            method(memory_format=minifw.channels_last)
        with pytest.raises(TypeError, match=r"minifw\.channels_last"):
            method(memory_format="channels_last")
    with pytest.raises(RuntimeError, match="preserve_format"):
        x.mT.contiguous(memory_format=minifw.preserve_format)
