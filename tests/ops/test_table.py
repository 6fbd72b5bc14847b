"""The tests that every op gets, derived from its entry in the table.

The CPU runs every combination. CUDA builds a kernel for each, so it runs a chosen few.
"""

import dataclasses
import functools
import inspect
import re
import zlib

import pytest
import torch

import minifw
from minifw import _functions, is_tensor
from minifw._tensor.methods import OpMethods
from minifw.autograd import gradcheck, gradgradcheck
from minifw.nn import functional as F
from tests.ops.running import (
    LAYOUTS,
    SEED,
    Case,
    as_list,
    assert_same_outcome,
    assert_same_results,
    coarsest_float,
    function_of,
    resolve,
    run,
    storage_of,
    tracked,
)
from tests.ops.table import TABLE
from tests.ops.table.entry import Input
from tests.oracle import dtype_name

pytestmark = pytest.mark.filterwarnings("ignore:.*Triggered internally")  # PyTorch's own

CLEAR_ERRORS = RuntimeError, IndexError, ValueError, TypeError
DOUBLES = "float64", "complex128"
# Modules whose public functions are all ops, apart from SWITCHES.
NAMESPACES = "fft", "linalg", "quant", "random", "special", "utils", "vision"
# Some error types changed between PyTorch's releases. minifw follows the pinned one.
IS_PINNED_TORCH = torch.__version__.startswith("2.13.")


def entries(condition=lambda entry: True):
    chosen = list(filter(condition, TABLE))
    return pytest.mark.parametrize("entry", chosen, ids=[entry.name for entry in chosen])


@pytest.fixture(autouse=True)
def spare_the_simulator(request):
    """Each further layout or derivative of a composite would only build more `map` kernels."""
    given = request.node.callspec.params if "entry" in request.fixturenames else {}
    is_spared = given.get("device") == "simulator" and given["entry"].composite
    if is_spared and request.function not in (test_values_and_gradients, test_refusals):
        pytest.skip("a composite gets this test on the CPU and on a real GPU")


def in_turn(entry, options, count=1):
    """A few of the options. Entries take different ones, so together they cover all."""
    start = zlib.crc32(entry.name.encode())
    return [options[(start + step) % len(options)] for step in range(min(count, len(options)))]


def cases(entry, device, few=False):
    """On CUDA, each sample in its first dtype, and the typical sample in two others.

    The functions in F have most of the hand-written kernels, so they get more.
    """
    few = few or device == "cuda"
    for position, sample in enumerate(entry.samples):
        first, *others = [dtype for dtype in entry.dtypes if dtype in sample.only]
        if few and not entry.name.startswith("F."):
            others = in_turn(entry, others, 2) if position == 0 else []
        elif few and position > 0:
            others = others[:1]
        yield from (Case(sample, dtype) for dtype in (first, *others))


def typical(entry, **changes):
    return Case(entry.samples[0], entry.dtypes[0], **changes)


def has_inputs(entry):
    return bool(entry.samples[0].inputs())


def check(entry, case, device):
    """minifw does what PyTorch does: the same results, or an error where that raises one."""
    function = function_of(entry, minifw)
    expected = run(function_of(entry, torch), case, torch, "cpu")
    actual = run(function, case, minifw, device)
    assert_same_outcome(actual, expected, not (entry.random or "empty" in entry.name))
    if entry.random:
        assert_same_outcome(actual, run(function, case, minifw, "cpu"))
    for result in actual.outputs + actual.gradients:
        assert not is_tensor(result) or result.device.type == device


def call_and_wait(function, case, library, device):
    call, _ = case.arguments(library, device, requires_grad=False)
    function(*call.args, **call.kwargs)
    if device == "cuda":
        minifw.cuda.synchronize()


def check_or_refuse(entry, case, device):
    """For derived cases, which may be invalid: what PyTorch refuses, minifw must refuse too."""
    with case.named_in_failures():
        try:
            call_and_wait(function_of(entry, torch), case, torch, "cpu")
        except CLEAR_ERRORS:
            with pytest.raises(CLEAR_ERRORS):
                call_and_wait(function_of(entry, minifw), case, minifw, device)
        else:
            check(entry, case, device)


@entries()
def test_values_and_gradients(entry, device):
    for case in cases(entry, device):
        with case.named_in_failures():
            check(entry, case, device)


@entries(has_inputs)
def test_layouts(entry, device):
    is_thorough = device == "cpu" or entry.name.startswith("F.")
    for layout in LAYOUTS if is_thorough else in_turn(entry, LAYOUTS):
        check_or_refuse(entry, typical(entry, layout=layout), device)


def resized(sample, new_shape):
    def resize(value):
        if not isinstance(value, Input) or value.literal is not None:
            return value
        return dataclasses.replace(value, shape=new_shape(value.shape))

    return sample.map(resize)


@entries(has_inputs)
def test_empty_and_zero_dimensional_inputs(entry, device):
    sample = entry.samples[0]
    variants = [resized(sample, lambda shape: ())] if entry.takes_0d else []
    for size in sorted({size for x in sample.inputs() for size in x.shape}):
        variants.append(resized(sample, lambda shape, n=size: tuple(x * (x != n) for x in shape)))
    for variant in variants:
        check_or_refuse(entry, Case(variant, entry.dtypes[0]), device)


@entries(lambda entry: entry.refusals)
def test_refusals(entry, device):
    for refusal in entry.refusals:
        case = Case(refusal.sample, "float32")
        with case.named_in_failures():
            with pytest.raises(refusal.error, match=refusal.match or None):
                call_and_wait(function_of(entry, minifw), case, minifw, device)
            if not refusal.own:
                with pytest.raises(refusal.error if IS_PINNED_TORCH else CLEAR_ERRORS):
                    call_and_wait(function_of(entry, torch), case, torch, "cpu")


def is_smooth(sample):
    """Whether finite differences make sense: double precision throughout, at no chosen edge."""
    floats = [x for x in sample.inputs() if (x.dtype or "float").startswith(("float", "complex"))]
    is_plain = sample.smooth and all(x.literal is None and x.dtype is None for x in floats)
    return is_plain and "float64" in sample.only and any(not x.constant for x in floats)


def with_tensors(entry, call):
    """The op as a function of its tensors alone."""
    op, template = function_of(entry, minifw), call.map(lambda x: Input if is_tensor(x) else x)

    def function(*tensors):
        remaining = iter(tensors)
        filled = template.map(lambda x: next(remaining) if x is Input else x)
        return as_list(op(*filled.args, **filled.kwargs))

    return function


def doubles_of(entry):
    return [dtype for dtype in DOUBLES if dtype in entry.dtypes]


def is_differentiable(entry):
    if not doubles_of(entry) or not is_smooth(entry.samples[0]):
        return False
    case = Case(entry.samples[0], doubles_of(entry)[0])
    outputs = run(function_of(entry, torch), case, torch, "cpu").outputs
    return any(dtype_name(x) in DOUBLES for x in tracked(outputs))


@entries(is_differentiable)
def test_first_and_second_derivatives(entry, device):
    samples = filter(is_smooth, entry.samples if device == "cpu" else entry.samples[:1])
    for case in [Case(x, dtype) for x in samples for dtype in doubles_of(entry) if dtype in x.only]:
        call, tensors = case.arguments(minifw, device)
        function = with_tensors(entry, call)

        def in_float64(*inputs, function=function):
            minifw.manual_seed(SEED)
            return [y for y in function(*inputs) if dtype_name(y) in DOUBLES]

        with case.named_in_failures():
            assert gradcheck(in_float64, tensors, fast_mode=True)
            assert gradgradcheck(in_float64, tensors, fast_mode=True)


def differentiate(forward, tensors, upstream):
    outputs = forward(*tensors)
    if not (tracked(tensors) and upstream):
        return outputs
    found = minifw.autograd.grad(tracked(outputs), tracked(tensors), upstream, allow_unused=True)
    return [*outputs, *found]


def replayable(entry, case, device):
    """compile cannot replay a result that is a new leaf, or a tracked view of an argument."""
    call, given = case.arguments(minifw, device)
    op = with_tensors(entry, call)
    results = tracked(op(*given))
    if results and not tracked(given):
        return lambda *tensors: [y.detach() for y in op(*tensors)]
    if {*map(storage_of, results)} & {*map(storage_of, given)}:
        return lambda *tensors: op(*(x.clone() for x in tensors))
    return op


def check_compiled(entry, case, device, whole_step):
    forward = replayable(entry, case, device)
    eager = functools.partial(differentiate, forward)
    compiled = minifw.compile(eager if whole_step else forward, fullgraph=not entry.waits)
    step = compiled if whole_step else functools.partial(differentiate, compiled)
    runs = []
    for seed in range(3):  # one trace and two replays, each with other values
        fresh = dataclasses.replace(case, seed=seed)
        tensors = fresh.arguments(minifw, device)[1]
        upstream = fresh.upstream(minifw, device, tracked(forward(*tensors)))
        for function in (step, eager):
            minifw.manual_seed(seed)
            runs.append(function(tensors, upstream))
    for actual, expected in zip(runs[::2], runs[1::2], strict=True):
        assert_same_results(actual, expected, coarsest_float(tensors + expected))


@entries(lambda entry: "empty" not in entry.name)
@pytest.mark.filterwarnings("ignore:minifw.compile")
def test_compiled_equals_eager(entry, device):
    """Backward runs inside the compiled function, and for the typical sample also after it."""
    for case in cases(entry, device, few=True) if device == "cpu" else [typical(entry)]:
        with case.named_in_failures():
            check_compiled(entry, case, device, whole_step=True)
    if device == "cpu" or entry.name.startswith("F."):
        check_compiled(entry, typical(entry), device, whole_step=False)


@entries(has_inputs)
def test_complex_inputs_are_right_or_refused(entry):
    """Whatever the entry's own dtypes are: no op may mistake a complex tensor for a real one."""
    for sample in entry.samples:
        if "float32" not in sample.only or any(x.literal is not None for x in sample.inputs()):
            continue
        case = Case(sample, "complex64")
        with case.named_in_failures():
            try:
                call_and_wait(function_of(entry, minifw), case, minifw, "cpu")
            except CLEAR_ERRORS as refusal:
                assert re.search("complex|floating", str(refusal))
            else:
                check(entry, case, "cpu")


def in_place_name(entry):
    """A namespace's functions have no methods: `random.normal` is not `Tensor.normal_`."""
    is_apart = entry.name.partition(".")[0] in NAMESPACES
    return f"Tensor.{entry.name if is_apart else entry.name.rpartition('.')[2]}_"


@entries(lambda entry: hasattr(minifw.Tensor, in_place_name(entry).removeprefix("Tensor.")))
def test_in_place_variant(entry, device):
    def on_a_copy(method):
        def call(x, *args, **kwargs):
            target = x.clone()
            assert getattr(target, method)(*args, **kwargs) is target
            return target

        return call

    variant = dataclasses.replace(entry, call=on_a_copy(in_place_name(entry).rpartition(".")[2]))
    refused = [Case(refusal.sample, "float32") for refusal in entry.refusals]
    for case in [*cases(entry, device), *refused] if device == "cpu" else [typical(entry)]:
        if isinstance(case.sample.args[0], Input):
            check_or_refuse(variant, case, device)


# Public names that are no ops. The tests that mirror their modules cover them.
SWITCHES = "from_numpy is_complex get_rng_state initial_seed manual_seed set_rng_state"
SWITCHES += " fork_rng seed set_printoptions"
DESCRIPTIONS = """backward cpu cuda data_ptr device dim dtype element_size grad grad_fn is_complex
    is_contiguous is_cuda is_floating_point is_leaf ndim nelement numel numpy register_hook
    requires_grad requires_grad_ retain_grad shape size storage_offset stride __array__ __bool__
    __complex__ __deepcopy__ __float__ __format__ __hash__ __index__ __init__ __int__ __len__
    __reduce__ __repr__ __cuda_array_interface__ __dlpack__ __dlpack_device__ __getattr__ detach_
    get_device is_cpu is_meta is_pinned is_sparse itemsize nbytes pin_memory record_stream
    register_post_accumulate_grad_hook"""
TENSOR_MEMBERS = {**vars(OpMethods), **vars(minifw.Tensor)}


def functions_of(module):
    names = set(module.__all__) - set(SWITCHES.split())
    return [name for name in names if inspect.isfunction(getattr(module, name))]


def public_ops():
    spaces = {name: getattr(minifw, name) for name in NAMESPACES if hasattr(minifw, name)}
    methods = {
        name
        for name, member in TENSOR_MEMBERS.items()
        if inspect.isfunction(member) or isinstance(member, property)
        if name.startswith("__") or not name.startswith("_")
    }
    return [
        *functions_of(_functions),
        *(f"{space}.{name}" for space, module in spaces.items() for name in functions_of(module)),
        *(f"F.{name}" for name in F.__all__),
        *(f"Tensor.{name}" for name in methods - set(DESCRIPTIONS.split())),
    ]


def test_every_public_op_has_an_entry():
    covered = {resolve(minifw, name) for entry in TABLE for name in (entry.name, *entry.also)}
    methods = {f"Tensor.{name}": member for name, member in TENSOR_MEMBERS.items()}
    covered |= {methods.get(in_place_name(entry)) for entry in TABLE}
    missing = [name for name in public_ops() if resolve(minifw, name) not in covered]
    assert not missing, f"add these to tests/ops/table: {sorted(missing)}"
