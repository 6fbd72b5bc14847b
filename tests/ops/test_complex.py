"""Complex tensors beyond the table: shared memory, files, refusals and whole programs."""

import io
import itertools

import numpy as np
import pytest
import torch

import minifw
from minifw.autograd import Function, gradcheck
from minifw.core.dtypes import BY_NAME
from tests.oracle import assert_close, assert_same_as_torch, make, normal


def complex_normal(*shape, dtype="complex64"):
    return (normal(*shape) + 1j * normal(*shape, seed=1)).astype(dtype)


def test_promotion():
    for names in itertools.product(("complex64", "complex128"), BY_NAME):
        found, wanted = (
            library.promote_types(*(getattr(library, name) for name in names))
            for library in (minifw, torch)
        )
        assert found.name == str(wanted).removeprefix("torch."), names
    assert (minifw.cfloat, minifw.cdouble) == (minifw.complex64, minifw.complex128)
    assert (minifw.ones(2, dtype=minifw.float16) * 1j).dtype is minifw.complex64


def test_values_reach_python_and_numpy():
    array = complex_normal(2, 3, dtype="complex128")
    z = minifw.from_numpy(array)
    z.imag[0] = 5
    assert array[0].imag.tolist() == [5, 5, 5] and np.shares_memory(z.numpy(), array)
    assert z[1, 2].item() == complex(z[1, 2]) == array[1, 2]
    assert z.is_complex() and minifw.is_complex(z) and not z.is_floating_point()
    assert repr(minifw.tensor([1 + 2j, 0.5])) == "tensor([1.0000+2.j, 0.5000+0.j])"
    assert repr(minifw.tensor(1j, dtype=minifw.cdouble)).endswith("dtype=minifw.complex128)")


def test_normal_numbers_have_unit_variance():
    z = minifw.randn(20000, dtype=minifw.complex64)
    found = z.real.var(), z.imag.var(), (z.real * z.imag).mean()
    assert [x.item() for x in found] == pytest.approx([0.5, 0.5, 0], abs=0.02)


def test_files_keep_complex_values_and_say_that_they_are_newer():
    z = minifw.tensor(complex_normal(2, 3, dtype="complex128"), requires_grad=True)
    saved = {"z": z, "tied": z.detach(), "t": z.detach().cfloat().T, "one": minifw.tensor(1j)}
    file, real_file = io.BytesIO(), io.BytesIO()
    minifw.save(saved | {"array": np.array([2j])}, file)
    minifw.save(z.real, real_file)
    loaded = minifw.load(io.BytesIO(file.getvalue()))
    for name, wanted in saved.items():
        assert_close(loaded[name], wanted, exact=True)
    assert loaded["z"].requires_grad and loaded["z"].data_ptr() == loaded["tied"].data_ptr()
    assert loaded["array"].tolist() == [2j]
    assert b'"minifw.version":"2"' in file.getvalue()
    assert b'"minifw.version":"1"' in real_file.getvalue()


def through_the_parts(library, x, z):
    whole = z * 2
    imaginary = whole.imag  # taken before the writes, and read after them
    whole.real[1:].mul_(x[1:, :, 0])
    whole.imag[:, 1] = x[:, 0, 1]
    return whole, imaginary * 3


def through_a_complex_view(library, x, z):
    whole = x * 2
    view = library.view_as_complex(whole)
    view[1:] *= z[:-1]
    view[0, 1] = 2j
    view[0, 2:] = x[1, 2:, 0]
    whole[2] += x[0]
    return whole, view * z


def into_a_constant(library, x, z):
    whole = library.zeros_like(z)
    whole.real, whole.imag = x[..., 0], z.abs()
    return (whole,)


def copies_of_views(library, x, z):
    pairs = library.view_as_real(z * z).clone()
    buffer = library.zeros_like(z)
    buffer.real[2] = x[0, :, 0]
    early = x.exp()
    seen = buffer.imag[1] * 1
    library.view_as_real(buffer)[1:2] = early[:1]
    return pairs, library.view_as_complex(x * x).clone(), buffer, seen


def rotary(library, x, z):
    angles = library.outer(*(library.arange(n, device=x.device) * 0.3 for n in z.shape))
    turned = library.view_as_complex(x) * library.polar(library.ones_like(angles), angles)
    return (library.view_as_real(turned).flatten(1) * z.real.sum(),)


def spectral_filter(library, x, z):
    spectrum = library.fft.rfft(x.flatten(1), 7) * z
    return library.fft.irfft(spectrum, 7), library.fft.ifft(z, dim=0)


def with_gradients(program, library, x, z):
    results = program(library, x, z)
    loss = sum((y * (y.detach() + 1)).real.sum() for y in results)
    return *(y.detach() for y in results), *library.autograd.grad(loss, [x, z])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "program",
    [
        through_the_parts,
        through_a_complex_view,
        into_a_constant,
        copies_of_views,
        rotary,
        spectral_filter,
    ],
)
def test_programs(program, compiled, device):
    def scenario(library, device):
        def step(x, z):
            return with_gradients(program, library, x, z)

        if compiled and library is minifw:
            step = minifw.compile(step, fullgraph=True)
        arrays = normal(3, 4, 2), complex_normal(3, 4)
        calls = [[make(library, x * scale, device, True) for x in arrays] for scale in (0.5, 0.25)]
        return [result for tensors in calls for result in step(*tensors)]

    assert_same_as_torch(scenario, device)


def test_a_compiled_step_returns_views_of_its_arguments():
    step = minifw.compile(lambda z: (z.imag, z * 2), fullgraph=True)
    z = minifw.tensor(complex_normal(3, 4))
    for row in z:
        assert step(row)[0].tolist() == row.imag.tolist()


def test_a_write_through_a_part_is_noticed_by_backward():
    z = minifw.ones(2, dtype=minifw.complex64, requires_grad=True).exp()
    z.imag.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        z.real.sum().backward()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda z: z.float(), "lose their imaginary part.* Use .real"),
        (lambda z: z.real.copy_(z), "copy_: .* lose their imaginary part"),
        (lambda z: z.real.fill_(1j), "fill_: .* lose their imaginary part"),
        (lambda z: z.real.mul_(1j), "can't be cast"),
        (lambda z: minifw.tensor([1j], dtype=minifw.float32), "lose their imaginary part"),
        (lambda z: z.sum(dtype=minifw.float32), "lose their imaginary part"),
        (lambda z: z.sqrt_(), "sqrt: it does not take complex tensors"),
        (lambda z: z.real < 1j, "lt: it does not take complex tensors"),
        (lambda z: z.requires_grad_().sum().backward(), "only for real outputs"),
        (lambda z: minifw.view_as_complex(z.real.view(2, 2)), "last stride must be 1"),
    ],
)
def test_refusals_change_nothing(use, message):
    z = minifw.tensor(complex_normal(4))
    with pytest.raises(RuntimeError, match=message):
        use(z)
    assert z.tolist() == complex_normal(4).tolist()


def test_adam_refuses_complex_parameters_and_sgd_descends():
    z = minifw.tensor([3 + 4j], requires_grad=True)
    z.abs().sum().backward()
    with pytest.raises(RuntimeError, match="does not take complex"):
        minifw.optim.Adam([z]).step()
    minifw.optim.SGD([z], lr=1).step()
    assert z.item() == pytest.approx(2.4 + 3.2j)


@pytest.mark.parametrize("conjugates", [True, False])
def test_gradcheck_wants_the_conjugate(conjugates):
    class Square(Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z * z

        @staticmethod
        def backward(ctx, grad):
            (z,) = ctx.saved_tensors
            return grad * 2 * (z.conj() if conjugates else z)

    z = minifw.tensor(complex_normal(3, dtype="complex128"), requires_grad=True)
    assert gradcheck(Square.apply, z, raise_exception=False) is conjugates
