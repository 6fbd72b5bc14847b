"""What it means for PyTorch, eager minifw and compiled minifw to agree on a program."""

import dataclasses
import re
import warnings

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import minifw
from tests.oracle import tolerance
from tests.programs.running import run

JITTERED_RUNS, SPREADS = 32, 4
CHANGED = "modified by an inplace operation"
# docs/pytorch.md lists these.
SAVED_ONLY_BY_MINIFW = f"backward of (attention|cross_entropy|norm): .*{CHANGED}"


class Jitter(TorchDispatchMode):
    """Moves each value that PyTorch computes by about one rounding."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in () if op.is_view else result if isinstance(result, tuple) else [result]:
            is_stored = isinstance(x, torch.Tensor) and not x._is_zerotensor()
            if is_stored and x.is_floating_point() and 0 not in x.stride():
                noise = torch.randn(x.shape, generator=self.generator, dtype=torch.float64)
                x.data.mul_(1 + noise * torch.finfo(x.dtype).eps)
        return result


class Judge:
    def __init__(self, program):
        self.program, self.copies_saved, self.spreads = program, False, None

    def in_torch(self):
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(SDPBackend.MATH):
            if not self.copies_saved:
                return run(self.program, torch, "cpu")
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
                return run(self.program, torch, "cpu")

    def spread(self, label):
        """How far rounding alone moves PyTorch's own result: at a kink, or where terms cancel."""
        if self.spreads is None:
            runs = [self.in_torch().seen]
            for seed in range(JITTERED_RUNS):
                with Jitter(seed):
                    runs.append(self.in_torch().seen)
            self.spreads = {x: np.ptp([seen[x][1] for seen in runs], axis=0) for x in runs[0]}
        return np.nan_to_num(self.spreads[label], nan=np.inf).max()

    def assert_same(self, actual, expected, who):
        if actual.refusal or expected.refusal:
            message = f"{who}: {actual.refusal!r} against {expected.refusal!r}"
            assert actual.refusal and expected.refusal, message
        for label, (facts, wanted) in expected.seen.items():
            found_facts, found = actual.seen[label]
            assert found_facts == facts, f"{who}: {label} is {found_facts}, not {facts}"
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
            allowed = tolerance(self.program.precision) * size
            if not np.allclose(found, wanted, rtol=0, atol=allowed, equal_nan=True):
                allowed += min(SPREADS * self.spread(label), 1e30)
                np.testing.assert_allclose(found, wanted, 0, allowed, err_msg=f"{who}: {label}")


def writes_unseen_to_a_saved_value(program, device):
    """Its gradient then depends on what each op happens to save."""
    lines = [re.sub(r"\.data\b", ".detach()", line) for line in program.lines]
    watched = dataclasses.replace(program, lines=lines)
    outcomes = Judge(watched).in_torch(), run(watched, minifw, device)
    return lines != program.lines and any(CHANGED in str(x.refusal) for x in outcomes)


def check(program, device):
    """Raise unless the three agree. Return facts about the program, for a census."""
    judge, steps = Judge(program), []

    def compile(step):
        steps.append(minifw.compile(step))
        return steps[0]

    expected, eager = judge.in_torch(), run(program, minifw, device)
    if CHANGED in str(expected.refusal) and not eager.refusal:
        # minifw did not need the value that changed. Its gradients must then be the true ones.
        judge.copies_saved = True
        expected = judge.in_torch()
    is_defined = ".data" not in program.source or not writes_unseen_to_a_saved_value(
        program, device
    )
    is_stricter = not expected.refusal and re.match(SAVED_ONLY_BY_MINIFW, str(eager.refusal))
    if is_defined and not is_stricter:
        judge.assert_same(eager, expected, "eager against PyTorch")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "minifw.compile")
        compiled = run(program, minifw, device, compile)
    judge.assert_same(compiled, eager, "compiled against eager")

    gradients = (x for label, (_, x) in eager.seen.items() if ".grad" in label)
    facts = {
        "ran to the end": not eager.refusal,
        "had a gradient that is not zero": any(x.any() for x in gradients),
        "were replayed": not eager.refusal and re.search("Replays: [2-9]", steps[0].explain()),
        "were refused by all three": eager.refusal and expected.refusal,
        "changed a value that only minifw saves": is_stricter,
        "changed a value that only PyTorch saves": judge.copies_saved,
        "changed a saved value through .data": not is_defined,
        "needed PyTorch's own spread": judge.spreads is not None,
    }
    return [fact for fact, holds in facts.items() if holds]
