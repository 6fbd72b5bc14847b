import pytest

import minifw
from minifw.autograd import Function, GradcheckError, gradcheck, gradgradcheck
from tests.oracle import make, normal

both_modes = pytest.mark.parametrize("fast_mode", [False, True])


def leaf(device="cpu"):
    return make(minifw, normal(2, 3, dtype="float64"), device, True)


def square_with(gradient):
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return gradient(grad, *ctx.saved_tensors)

    return Square.apply


def wrong_in_one_element(grad, x):
    result = 2 * x * grad
    result[1, 2] *= 1.1
    return result


@both_modes
def test_a_right_gradient_passes_and_the_input_is_left_alone(fast_mode, device):
    x = leaf(device)
    before = x.tolist()
    square = square_with(lambda grad, x: 2 * x * grad)
    assert gradcheck(square, x, fast_mode=fast_mode)
    assert gradgradcheck(square, x, fast_mode=fast_mode)
    assert (x.tolist(), x.grad) == (before, None)


@both_modes
@pytest.mark.parametrize(
    "function",
    [
        square_with(wrong_in_one_element),
        square_with(lambda grad, x: 2 * x),
        square_with(lambda grad, x: 2 * x * grad.flip(1)),
        square_with(lambda grad, x: grad * minifw.nan),
        square_with(lambda grad, x: None),
        lambda x: x * x.detach(),
        lambda x: x.detach() * 2,
    ],
)
def test_a_wrong_gradient_fails(function, fast_mode):
    with pytest.raises(GradcheckError, match="Jacobian mismatch"):
        gradcheck(function, leaf(), fast_mode=fast_mode)
    assert not gradcheck(function, leaf(), fast_mode=fast_mode, raise_exception=False)


@both_modes
def test_the_message_names_the_element(fast_mode):
    square = square_with(wrong_in_one_element)
    with pytest.raises(
        GradcheckError, match=r"output 1, element \(1, 2\).*input 1, element \(1, 2"
    ):
        gradcheck(lambda n, x: (x * n, square(x)), (3, leaf()), fast_mode=fast_mode)


@both_modes
def test_a_wrong_second_derivative_fails(fast_mode):
    square = square_with(lambda grad, x: 2 * x.detach() * grad)
    assert gradcheck(square, leaf(), fast_mode=fast_mode)
    with pytest.raises(GradcheckError):
        gradgradcheck(square, leaf(), fast_mode=fast_mode)


def test_a_modules_parameters_can_be_checked():
    layer, x = minifw.nn.Linear(3, 2).double(), leaf().detach()
    assert gradcheck(lambda *parameters: layer(x).tanh(), list(layer.parameters()))


def test_unsuitable_inputs_are_pointed_out():
    with pytest.raises(ValueError, match="require grad"):
        gradcheck(minifw.exp, leaf().detach())
    with pytest.warns(UserWarning, match="float64"):
        gradcheck(minifw.exp, leaf().detach().float().requires_grad_(), raise_exception=False)
