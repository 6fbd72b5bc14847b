"""Traps that any op could fall into, tried on the typical sample of every entry in the table."""

import functools
import gc
import weakref

import pytest

import minifw
from tests.ops.running import (
    SEED,
    Case,
    as_list,
    assert_same_results,
    coarsest_float,
    function_of,
    laid_out,
    storage_of,
    tracked,
)
from tests.ops.table import TABLE
from tests.oracle import values


class Call:
    """One forward pass, with its upstream gradients. `change` may replace the op's tensors."""

    def __init__(self, entry, case, device, change=lambda tensors: tensors):
        call, tensors = case.arguments(minifw, device)
        self.inputs = change(tensors)
        remaining = iter(self.inputs)
        call = call.map(lambda x: next(remaining) if minifw.is_tensor(x) else x)
        minifw.manual_seed(SEED)
        self.outputs = as_list(function_of(entry, minifw)(*call.args, **call.kwargs))
        self.roots = tracked(self.outputs) if tracked(self.inputs) else []
        self.upstream = case.upstream(minifw, device, self.roots)

    def gradients(self, **options):
        leaves = tracked(self.inputs)
        if not self.roots:
            return [minifw.zeros_like(x) for x in leaves]
        found = minifw.autograd.grad(
            self.roots, leaves, self.upstream, allow_unused=True, **options
        )
        pairs = zip(leaves, found, strict=True)
        return [minifw.zeros_like(x) if grad is None else grad for x, grad in pairs]

    def assert_same(self, actual, expected):
        assert_same_results(actual, expected, coarsest_float(self.inputs + self.outputs))


def replacing(position, change):
    return lambda tensors: [change(x) if i == position else x for i, x in enumerate(tensors)]


def a_write_before_backward_raises_or_is_harmless(call):
    plain = call()
    expected = plain.gradients()
    for position, tensor in enumerate(plain.inputs + plain.outputs):
        if plain.roots and minifw.is_tensor(tensor) and not tensor._layout.overlaps_itself:
            again = call()
            (again.inputs + again.outputs)[position].detach().zero_()
            try:
                plain.assert_same(again.gradients(), expected)
            except RuntimeError as refusal:
                assert "modified by an inplace operation" in str(refusal)


def backward_repeats_after_other_draws(call):
    plain = call()
    outputs = [x.detach().clone() if minifw.is_tensor(x) else x for x in plain.outputs]
    first = [x.clone() for x in plain.gradients(retain_graph=True)]
    minifw.manual_seed(SEED + 1)
    minifw.rand(3)
    plain.assert_same(plain.gradients() + plain.outputs, first + outputs)


def gradients_share_no_memory(call):
    plain = call()
    if plain.roots:
        minifw.autograd.backward(plain.roots, plain.upstream)
    grads = [x.grad for x in tracked(plain.inputs) if x.grad is not None]
    others = {storage_of(x) for x in plain.inputs + plain.roots + plain.upstream}
    assert len({*map(storage_of, grads)} - others) == len(grads)


def a_gradient_is_the_same_when_it_is_the_only_one(call):
    plain = call()
    expected, leaves = plain.gradients(), [i for i, x in enumerate(plain.inputs) if x.requires_grad]
    for position, wanted in zip(leaves, expected, strict=True) if len(leaves) > 1 else ():
        alone = call(lambda xs, n=position: [x.requires_grad_(i == n) for i, x in enumerate(xs)])
        if len(alone.roots) == len(plain.roots):
            plain.assert_same(alone.gradients(), [wanted])


def an_unused_output_counts_as_zero(call):
    count = len(call().roots)
    for used in range(count) if count > 1 else ():
        zeroed, alone = call(), call()
        zeroed.upstream = [x * (i == used) for i, x in enumerate(zeroed.upstream)]
        alone.roots, alone.upstream = [alone.roots[used]], [alone.upstream[used]]
        alone.assert_same(alone.gradients(), zeroed.gradients())


def one_operand_alone_may_be_strided(call):
    """The table gives all operands the same layout, so would miss a kernel that mixes them up."""
    plain = call()
    expected = plain.outputs + plain.gradients()
    for layout in ("transposed", "misaligned"):

        def relaid(x, layout=layout):
            moved = laid_out(minifw, values(x), layout, x.device)
            return moved.detach().requires_grad_(x.requires_grad)

        for position in range(len(plain.inputs)) if len(plain.inputs) > 1 else ():
            other = call(replacing(position, relaid))
            plain.assert_same(other.outputs + other.gradients(), expected)
        other = call()
        other.upstream = list(map(relaid, other.upstream))
        plain.assert_same(other.outputs + other.gradients(), expected)


def nothing_waits_for_the_cycle_collector(call):
    for runs_backward in (False, True):
        plain = call()
        if runs_backward:
            plain.gradients(retain_graph=True)
        tensors = filter(minifw.is_tensor, plain.inputs + plain.outputs)
        storages = [weakref.ref(x._storage) for x in tensors]
        del plain, tensors
        assert not any(storage() for storage in storages)


TRAPS = [
    a_write_before_backward_raises_or_is_harmless,
    backward_repeats_after_other_draws,
    gradients_share_no_memory,
    a_gradient_is_the_same_when_it_is_the_only_one,
    an_unused_output_counts_as_zero,
    one_operand_alone_may_be_strided,
    nothing_waits_for_the_cycle_collector,
]


@pytest.mark.parametrize("trap", TRAPS)
def test_every_op(trap, device, request):
    if request.node.callspec.params["device"] == "simulator" and not request.config.option.device:
        pytest.skip("it builds many kernels, so the simulator runs it with --device simulator")
    gc.disable()
    request.addfinalizer(gc.enable)
    # The functions in F have the kernels that take several tensors of fixed layouts.
    prefix = "F." if trap is one_operand_alone_may_be_strided else ""
    for entry in (x for x in TABLE if x.name.startswith(prefix)):
        case = Case(entry.samples[0], entry.dtypes[0])
        if any(not x.constant for x in case.sample.inputs()) and "empty" not in entry.name:
            try:
                trap(functools.partial(Call, entry, case, device))
            except Exception as failure:
                failure.add_note(f"in {entry.name}")
                raise


def test_a_result_is_a_view_just_if_it_shares_an_inputs_memory():
    """A needless view loses its hooks to a write. A missing one loses the write's history."""
    for entry in TABLE:
        for sample in entry.samples:
            call = Call(entry, Case(sample, entry.dtypes[0]), "cpu")
            given = {*map(storage_of, call.inputs)}
            for x in call.roots:
                if not any(x is y for y in call.inputs):
                    assert (x._base is not None) == (storage_of(x) in given), entry.name


def test_a_hook_on_a_reduction_outlasts_a_write_to_part_of_it():
    x = minifw.ones(2, 3, requires_grad=True)
    y = x.sum(0)
    y.register_hook(lambda grad: grad / 2)
    y[0] = 0
    y.sum().backward()
    assert x.grad.tolist() == [[0, 0.5, 0.5]] * 2
