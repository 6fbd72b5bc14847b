"""`autograd.grad` and `autograd.backward`."""

import pytest

import minifw
from minifw.autograd import grad
from tests.oracle import assert_same_as_torch, make, normal


def leaves(library=minifw, device="cpu"):
    return [make(library, normal(3, seed=seed), device, True) for seed in range(2)]


def test_grad_of_several_outputs_for_leaves_and_intermediates(device):
    def scenario(library, device):
        x, w = leaves(library, device)
        h = x * w
        outputs = [h.sin(), (h * x).sum(), h]
        found = library.autograd.grad(outputs, [x, h, x, outputs[0]], [w, None, x])
        return [*found, x.grad, w.grad, found[0].requires_grad]

    assert_same_as_torch(scenario, device)


def test_an_unused_input_raises_unless_allowed():
    x, w = leaves()
    with pytest.raises(RuntimeError, match="allow_unused"):
        grad(x.sum(), [x, w])
    assert grad(x.sum(), [x, w], allow_unused=True)[1] is None
    with pytest.raises(RuntimeError, match="input 0 does not require grad"):
        grad(x.sum(), w.detach())
    with pytest.raises(RuntimeError, match="2 gradients"):
        grad(x, x, [x, x])


def test_grad_leaves_other_branches_unrun_and_unfreed():
    x, w = leaves()
    side, calls = w.exp(), []
    side.register_hook(calls.append)
    grad((x * side).sum(), x)
    assert not calls
    side.sum().backward()
    assert w.grad.tolist() == side.tolist()


def test_higher_derivatives(device):
    x = minifw.tensor(2.0, device=device, requires_grad=True)
    y, found = x**4, []
    for _ in range(3):
        (y,) = grad(y, x, create_graph=True)
        found.append(y.item())
    assert found == [32, 48, 48]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_penalty_on_the_gradient_that_backward_left(device):
    def scenario(library, device):
        x, w = leaves(library, device)
        for _ in range(2):
            (x * w).tanh().sum().backward(create_graph=True)
        return library.autograd.grad(x.grad.square().sum(), [x, w])

    assert_same_as_torch(scenario, device)


def test_backward_into_chosen_inputs_only(device):
    def scenario(library, device):
        x, w = leaves(library, device)
        h, retained = x * w, x + w
        retained.retain_grad()
        library.autograd.backward([h * retained, x.sum()], [w, None], inputs=[x, h, retained])
        return [x.grad, w.grad, h.grad, retained.grad]

    assert_same_as_torch(scenario, device)
