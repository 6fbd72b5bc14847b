import math

import pytest

import minifw
from minifw.nn.utils import clip_grad_norm_
from tests.oracle import assert_same_as_torch, make, normal


def with_gradients(library, device, dtypes=("float32",) * 3):
    """Among them a transposed gradient, a misaligned one, an empty one and none at all."""
    grads = [
        make(library, normal(5, 3, dtype=dtypes[0]), device).t(),
        make(library, normal(38, dtype=dtypes[1]), device)[1:],
        make(library, normal(dtype=dtypes[2]), device),
        library.zeros(0, 2, device=device),
    ]
    parameters = [grad.new_zeros(grad.shape, requires_grad=True) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return [*parameters, library.ones(2, device=device, requires_grad=True)]


@pytest.mark.parametrize(("max_norm", "norm_type"), [(1, 2), (100, 2), (1, 1), (0.5, math.inf)])
def test_clip_grad_norm(max_norm, norm_type, device):
    def scenario(library, device):
        parameters = with_gradients(library, device)
        if norm_type == math.inf:  # of no elements, there is no largest
            del parameters[3]
        norm = library.nn.utils.clip_grad_norm_(iter(parameters), max_norm, norm_type)
        return [norm, *(parameter.grad for parameter in parameters)]

    assert_same_as_torch(scenario, device)


def test_clip_grad_norm_over_mixed_dtypes(device):
    def scenario(library, device):
        parameters = with_gradients(library, device, ("bfloat16", "float32", "float64"))
        norm = library.nn.utils.clip_grad_norm_(parameters, 1)
        return [norm, *(parameter.grad for parameter in parameters)]

    assert_same_as_torch(scenario, device, precision="bfloat16")


def test_clip_grad_value(device):
    def scenario(library, device):
        parameters = with_gradients(library, device)
        library.nn.utils.clip_grad_value_(parameters, 0.5)
        return [parameter.grad for parameter in parameters]

    assert_same_as_torch(scenario, device)


def test_a_nonfinite_norm_is_returned_or_refused(device):
    x = minifw.ones(2, device=device, requires_grad=True)
    assert clip_grad_norm_(x, 1).item() == 0
    x.grad = minifw.tensor([1, math.inf], device=device)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(x, 1, error_if_nonfinite=True)
    assert x.grad.tolist() == [1, math.inf]
    assert clip_grad_norm_(x, 1).item() == math.inf
