"""Running one sample of the table under minifw or PyTorch, and comparing two runs."""

import contextlib
import dataclasses
import functools
import warnings

import numpy as np
import torch

import minifw
from tests.ops.table.entry import DEVICE, DTYPE, FLOATS, Attribute, Input, Sample
from tests.oracle import assert_close, dtype_name, make, numpy_type, values

TENSORS = minifw.Tensor | torch.Tensor
SEED = 7
LAYOUTS = ("transposed", "stepped", "misaligned", "expanded")


def resolve(library, name):
    """The function at a path such as "F.linear". Words after the path only label an entry."""
    path = name.split()[0].replace("F.", "nn.functional.")
    return functools.reduce(getattr, path.split("."), library)


def function_of(entry, library):
    if library is torch and entry.oracle:
        return entry.oracle
    return entry.call or resolve(library, entry.name)


def laid_out(library, array, layout, device):
    """The array as a view into a larger storage. An expanded one repeats its first row."""
    if layout is None or array.ndim == 0:
        return make(library, array, device)
    if layout == "transposed":
        return make(library, array.T.copy(), device).permute([*range(array.ndim)][::-1])
    if layout == "stepped":
        return make(library, np.stack([array, np.ones_like(array)], -1), device)[..., 0]
    if layout == "misaligned":
        return make(library, np.append(array.flat[:1], array), device)[1:].view(array.shape)
    return make(library, array[:1], device).expand(array.shape)


@dataclasses.dataclass
class Case:
    """A sample in one dtype and layout. Both libraries get the same values."""

    sample: Sample
    dtype: str
    layout: str | None = None
    seed: int = 0

    def arguments(self, library, device, requires_grad=True):
        """The sample with real arguments, and the tensors among them."""
        random, tensors = np.random.default_rng(self.seed), []

        def real(value):
            if value is DEVICE:
                return device
            if isinstance(value, Attribute):
                return getattr(library, self.dtype if value is DTYPE else value.name)
            if not isinstance(value, Input):
                return value.copy() if isinstance(value, np.ndarray) else value
            tensor = laid_out(library, value.array(self.dtype, random), self.layout, device)
            wanted = (
                requires_grad
                and (tensor.is_floating_point() or tensor.is_complex())
                and not value.constant
            )
            tensors.append(tensor.detach().requires_grad_(wanted))
            return tensors[-1]

        return self.sample.map(real), tensors

    def upstream(self, library, device, outputs):
        """An uneven gradient for each output: all ones would hide faults."""
        random = np.random.default_rng(self.seed + 1)

        def uneven(y):
            real = random.uniform(-1, 1, tuple(y.shape))
            return real + 1j * random.uniform(-1, 1, tuple(y.shape)) if y.is_complex() else real

        arrays = [np.asarray(uneven(y)).astype(numpy_type(dtype_name(y))) for y in outputs]
        return [laid_out(library, array, self.layout, device) for array in arrays]

    @contextlib.contextmanager
    def named_in_failures(self):
        try:
            yield
        except BaseException as failure:
            failure.add_note(f"in {self}")
            raise


def as_list(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def tracked(results):
    return [x for x in results if isinstance(x, TENSORS) and x.requires_grad]


@dataclasses.dataclass
class Outcome:
    inputs: list
    outputs: list
    gradients: list


def run(function, case, library, device, requires_grad=True):
    """Call, and differentiate every output. Neither may change what it is given."""
    device = device if library is minifw else "cpu"
    call, inputs = case.arguments(library, device, requires_grad)
    given = [(x, values(x)) for x in inputs]
    minifw.manual_seed(SEED)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if library is minifw else "ignore")
        outputs = as_list(function(*call.args, **call.kwargs))
        gradients = []
        if tracked(inputs) and tracked(outputs):
            upstream = case.upstream(library, device, tracked(outputs))
            given += [(x, values(x)) for x in upstream]
            found = library.autograd.grad(
                tracked(outputs), tracked(inputs), upstream, allow_unused=True
            )
            pairs = zip(tracked(inputs), found, strict=True)
            gradients = [library.zeros_like(x) if grad is None else grad for x, grad in pairs]
    for tensor, before in given:
        assert values(tensor).tobytes() == before.tobytes(), "an argument was changed"
    return Outcome(inputs, outputs, gradients)


def storage_of(tensor):
    if isinstance(tensor, minifw.Tensor):
        return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    return tensor.untyped_storage().data_ptr()


def aliasing(output, inputs):
    """For each input whose memory the output shares, how the output lies in it."""
    strides = [step for step, size in zip(output.stride(), output.shape, strict=True) if size > 1]
    return [
        (position, strides, output.storage_offset())
        for position, x in enumerate(inputs)
        if output.numel() and storage_of(x) == storage_of(output)
    ]


def coarsest_float(tensors):
    names = {dtype_name(x.real) for x in tensors if isinstance(x, TENSORS)} & set(FLOATS)
    return min(names, key=["bfloat16", "float16", "float32", "float64"].index, default=None)


def assert_same_results(actual, expected, precision, with_values=True):
    assert len(actual) == len(expected), f"{len(actual)} results, not {len(expected)}"
    for position, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        try:
            if not isinstance(wanted, TENSORS):
                assert (type(found), found) == (type(wanted), wanted), f"{found} is not {wanted}"
            elif with_values:
                assert_close(found, wanted, precision=precision)
            else:
                facts = [(tuple(x.shape), dtype_name(x)) for x in (found, wanted)]
                assert facts[0] == facts[1], facts
        except AssertionError as failure:
            failure.add_note(f"in result {position} of the outputs and then the gradients")
            raise


def assert_same_outcome(actual, expected, with_values=True):
    precision = coarsest_float(expected.inputs + expected.outputs)
    results = (x.outputs + x.gradients for x in (actual, expected))
    assert_same_results(*results, precision, with_values)
    for found, wanted in zip(actual.outputs, expected.outputs, strict=True):
        if isinstance(wanted, TENSORS):
            assert found.requires_grad == wanted.requires_grad, "requires_grad differs"
            shared = aliasing(found, actual.inputs), aliasing(wanted, expected.inputs)
            assert shared[0] == shared[1], f"memory is shared as {shared[0]}, not {shared[1]}"
