"""Python state: a change to what a step reads is noticed, and any other change costs nothing."""

import collections
import copy
import dataclasses
import functools
import queue
import random
import sys
import types

import numpy as np
import pytest

import minifw
from minifw import nn, optim
from minifw.compiler.patches import find_patches
from minifw.nn import functional as F
from tests.compiler.twins import check, counts, grads, mlp, randn


def script(source, **names):
    """The globals of a script or a notebook, after running `source`."""
    scope = {"__name__": "__main__", "minifw": minifw, "nn": nn, "optim": optim, "F": F, "np": np}
    scope.update(collections=collections, dataclasses=dataclasses, functools=functools)
    scope.update(queue=queue, random=random, types=types, mlp=mlp, **names)
    exec(source, scope)
    return scope


MATCHED = "@dataclasses.dataclass\nclass C: k: int\nc = C(2)\ndef g():\n match c:\n  case C"
ENUM = "import enum\nclass E(enum.Enum): A = [2]"
# Set-up, a number that the step reads, and a statement that changes it.
READS = {
    "global": ("k = 2", "k", "k = 3"),
    "shadowed builtin": ("", "abs(-2)", "abs = lambda x: 3"),
    "namespace": ("c = types.SimpleNamespace(k=2)", "c.k", "c.k = 3"),
    "nested": ("c = {'a': [1, {'k': 2}]}", "c['a'][1]['k']", "c['a'][1]['k'] = 3"),
    "new key": ("c = {}", "c.get('k', 2)", "c['k'] = 3"),
    "list length": ("c = [1]", "sum(c)", "c.append(2)"),
    "set": ("c = {1}", "(1 in c) + 1", "c.clear(); c.add(2)"),
    "UserDict": ("c = collections.UserDict(k=2)", "c['k']", "c['k'] = 3"),
    "ChainMap": ("d = {'k': 2}; c = collections.ChainMap(d)", "c['k']", "d['k'] = 3"),
    "proxy": ("d = {'k': 2}; c = types.MappingProxyType(d)", "c['k']", "d['k'] = 3"),
    "array": ("c = np.ones(3)", "float(c[1])", "c[1] = 3"),
    "class attribute": ("class C: k = 2\nc = C()", "c.k", "C.k = 3"),
    "shadowed class attribute": ("class C: k = 2\nc = C()", "c.k", "c.k = 3"),
    "slots": ("class C: __slots__ = 'k',\nc = C(); c.k = 2", "c.k", "c.k = 3"),
    "property": ("k = 2\nclass C: p = property(lambda s: k)\nc = C()", "c.p", "k = 3"),
    "constructor": ("k = 2\nclass C:\n def __init__(s): s.p = k", "C().p", "k = 3"),
    "special method": (
        "class C: __len__ = lambda s: 2\nc = C()",
        "len(c)",
        "C.__len__ = lambda s: 3",
    ),
    "new attribute": ("c = types.SimpleNamespace()", "getattr(c, 'k', 2)", "c.k = 3"),
    "new class attribute": ("class C: pass", "getattr(C, 'k', 2)", "C.k = 3"),
    "new module attribute": ("c = types.ModuleType('settings')", "getattr(c, 'k', 2)", "c.k = 3"),
    "new tensor attribute": ("t = minifw.ones(8)", "getattr(t, 'k', 2)", "t.k = 3"),
    "new function attribute": ("g = lambda: 2", "getattr(g, 'k', g())", "g.k = 3"),
    "new override": ("class C(nn.Tanh): pass\nm = C()", "m(x)", "C.forward = lambda s, x: x"),
    "class of an object": ("m = nn.Tanh()", "m(x)", "m.__class__ = nn.Sigmoid"),
    "order": ("c = {'a': 2, 'b': 3}", "next(iter(c.values()))", "c['a'] = c.pop('a')"),
    "order of an OrderedDict": (
        "c = collections.OrderedDict(a=2, b=3)",
        "next(iter(c.values()))",
        "c.move_to_end('a')",
    ),
    "reflection": ("c = types.SimpleNamespace(k1=[2])", "getattr(c, f'k{1}')[0]", "c.k1[0] = 3"),
    "reflected method": (
        "k = 2\nclass C: m1 = lambda s: k\nc = C()",
        "getattr(c, f'm{1}')()",
        "k = 3",
    ),
    "attrgetter": (
        "import operator; c = types.SimpleNamespace(k=2); g = operator.attrgetter('k')",
        "g(c)",
        "c.k = 3",
    ),
    "keyword pattern": (f"{MATCHED}(k=2): return 2\n return 3", "g()", "c.k = 3"),
    "positional pattern": (f"{MATCHED}(found): return found", "g()", "c.k = 3"),
    "method of an enum": (f"k = 2\n{ENUM}; get = lambda s: k\nc = E.A", "c.get()", "k = 3"),
    "attribute of an enum": (f"{ENUM}\nc = E.A; c.k = 2", "c.k", "c.k = 3"),
    "value of an enum": (f"{ENUM}\nc = E.A", "c.value[0]", "c.value[0] = 3"),
    "members of an enum": (ENUM, "sum(m.value[0] for m in E)", "E.A.value[0] = 3"),
    "methodcaller": (
        "import operator; k = 2; g = operator.methodcaller('m', n=1)\nclass C: m = lambda s, n: k",
        "g(C())",
        "k = 3",
    ),
    "__new__": ("k = 2\nclass C: __new__ = lambda c: k", "C()", "k = 3"),
    "array of objects": ("c = np.array([{'k': 2}])", "c[0]['k']", "c[0]['k'] = 3"),
    "metaclass": ("class M(type): k = 2\nclass C(metaclass=M): pass", "C.k", "M.k = 3"),
    "partial method": (
        "k = 2\nclass C: g = functools.partialmethod(lambda s, n: k, 1)\nc = C()",
        "c.g()",
        "k = 3",
    ),
    "partial": ("c = [2]; g = functools.partial(sum, c)", "g()", "c[0] = 3"),
    "redefined helper": ("g = lambda: 2", "g()", "g = lambda: 3"),
    "reloaded code": ("g = lambda: 2", "g()", "g.__code__ = (lambda: 3).__code__"),
    "default": ("g = lambda k=2: k", "g()", "g.__defaults__ = (3,)"),
    "comprehension": ("k = 2", "sum(k for _ in 'ab')", "k = 3"),
    "module": ("c = types.ModuleType('settings'); c.k = 2", "c.k", "c.k = 3"),
    "decorated": ("k = 2; g = minifw.no_grad()(lambda: k)", "g()", "k = 3"),
    "compiled helper": ("k = 2; g = minifw.compile(lambda: k)", "g()", "k = 3"),
    "rebound tensor": ("t = minifw.ones(8)", "t", "t = t * 3"),
    "swapped data": ("t = minifw.ones(8)", "t", "t.data = t * 3"),
    "tensor attribute": ("t = minifw.ones(8); t.k = 2", "t.k", "t.k = 3"),
    "layer setting": ("m = nn.LayerNorm(8)", "m(x)", "m.eps = 1"),
    "layer": ("m = mlp()", "m(x)", "m[1] = nn.ReLU()"),
    "weight": ("m = mlp()", "m(x)", "m[0].weight = m[3].weight"),
    "frozen": ("m = mlp()", "m(x)", "m.requires_grad_(False)"),
    "cast": ("m = mlp()", "m[0].weight[0]", "m.double()"),
    "rate": (
        "o = optim.SGD(mlp().parameters())",
        "o.param_groups[0]['lr']",
        "o.param_groups[0]['lr'] = 3",
    ),
    "rate by its group": (
        "o = optim.SGD(mlp().parameters()); g = o.param_groups[0]",
        "o.step() or g['lr']",
        "g['lr'] = 3",
    ),
}


@pytest.mark.parametrize(("setup", "read", "change"), READS.values(), ids=READS)
def test_a_change_to_what_the_step_reads_is_noticed(setup, read, change):
    def scenario(compile):
        scope = script(f"{setup}\ndef step(x): return x * ({read})")
        step, x = compile(scope["step"]), randn(4, 8)
        yield [step(x) for _ in range(3)]
        exec(change, scope)
        yield [step(x) for _ in range(3)]

    check(scenario, traces=2)


def test_a_users_module_may_have_the_name_of_a_standard_one(monkeypatch, tmp_path):
    def scenario(compile):
        module = types.ModuleType("trace")
        module.__file__ = str(tmp_path / "trace.py")
        monkeypatch.setitem(sys.modules, "trace", module)
        exec("def step(x): return x * scale", vars(module))
        step = compile(module.step)
        for module.scale in (2, 2, 3, 3):
            yield step(randn(3))

    check(scenario, traces=2)


def test_a_module_imported_inside_the_step_is_guarded(monkeypatch):
    def step(x):
        import run_settings

        return x * run_settings.scale

    def scenario(compile):
        monkeypatch.setitem(sys.modules, "run_settings", types.ModuleType("run_settings"))
        f = compile(step)
        for sys.modules["run_settings"].scale in (2, 2, 3, 3):
            yield f(randn(3))

    check(scenario, traces=2)


@pytest.mark.parametrize(
    "statement",
    [
        "from . import settings; k = settings.k",
        "from .settings import k",
        "import job.model; k = job.settings.k",
    ],
)
def test_imports_within_a_package_are_guarded(monkeypatch, statement):
    def scenario(compile):
        job, settings, model = map(types.ModuleType, ["job", "job.settings", "job.model"])
        job.settings, job.model, job.__path__, model.__package__ = settings, model, [], "job"
        for module in job, settings, model:
            monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(f"def step(x): {statement}; return x * k", vars(model))
        f = compile(model.step)
        for settings.k in (2, 2, 3, 3):
            yield f(randn(3))

    check(scenario, traces=2)


def test_an_enum_argument_is_read_through_its_methods_too():
    def scenario(compile):
        scope = script(f"{ENUM}; get = lambda s: s.value[0]")
        member, f = scope["E"].A, compile(lambda x, c: x * c.get())
        for member.value[0] in (2, 2, 3, 3):
            yield f(randn(3), member)

    check(scenario, traces=2)


class Scaler:
    def __call__(self, *arguments):
        return arguments[-1] * self.scale


# Where a user's function is put, and a step that then calls it.
PATCHES = {
    "layer": (nn.Identity, "forward", lambda x: nn.Identity()(x)),
    "function": (F, "relu", lambda x: F.relu(x)),
    "tensor method": (minifw.Tensor, "scaled", lambda x: (x + 1).scaled(x)),
}
FORMS = {
    "function": lambda scaler: lambda *arguments: scaler(*arguments),
    "disguised": lambda scaler: functools.wraps(F.gelu)(lambda *arguments: scaler(*arguments)),
    "decorated": lambda scaler: minifw.no_grad()(lambda *arguments: scaler(*arguments)),
    "method": lambda scaler: scaler.__call__,
    "partial": functools.partial,
    "object": lambda scaler: scaler,
}


@pytest.mark.parametrize(("holder", "name", "step"), PATCHES.values(), ids=PATCHES)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_code_that_is_patched_into_minifw_is_guarded(monkeypatch, holder, name, step, form):
    def scenario(compile):
        scaler, f = Scaler(), compile(step)
        monkeypatch.setattr(holder, name, form(scaler), raising=False)
        for scaler.scale in (2, 2, 3, 3):
            yield f(randn(3))

    check(scenario, traces=2)


def test_none_of_minifws_own_code_is_taken_for_a_patch():
    assert not find_patches()


def test_a_dataclass_argument_is_read_through_its_methods_too():
    def scenario(compile):
        scope = script("@dataclasses.dataclass\nclass C:\n a: int\n def get(s): return s.a * k")
        f = compile(lambda x, c: x * c.get())
        for scope["k"] in (2, 2, 3, 3):
            yield f(randn(3), scope["C"](5))

    check(scenario, traces=2)


def test_memory_shared_with_numpy_is_not_taken_for_constant():
    def scenario(compile):
        array = np.zeros(3, np.float32)
        shared = minifw.from_numpy(array)
        f = compile(lambda: shared * 2)
        for array[0] in range(4):
            yield f()

    check(scenario, traces=1)


def test_hooks_on_weights_may_come_and_go():
    def scenario(compile):
        model, x, scale = mlp(), randn(4, 8), [2]
        f = compile(lambda: (model.zero_grad(), model(x).sum().backward()))
        yield f(), f(), grads(model)
        handle = model[0].weight.register_hook(lambda grad: grad * scale[0])
        for scale[0] in (2, 2, 3, 3):
            yield f(), grads(model)
        handle.remove()
        yield f(), grads(model)

    check(scenario, traces=3)


# Set-up, the statements of a step, and the cause that the warning must name.
CANNOT_BE_REPLAYED = {
    "counter": ("k = 0", "global k; k += 1; return x * k", "changes k"),
    "log": ("log = []", "log.append(x * 2); return sum(log)", r"changes len\(log\)"),
    "queue": ("q = queue.Queue(); [*map(q.put, range(9))]", "return x * q.get()", "changes"),
    "iterator": ("it = iter(range(9))", "return x * next(it)", "iterator it"),
    "large array": ("a = np.ones(10**5)", "a[5] += 1; return x * float(a[5])", "large array a"),
    "large list": ("a = [1] * 10**5", "a[5] += 1; return x * a[5]", "large list a"),
    "globals": ("k = 0", "globals()['k'] += 1; return x * globals()['k']", r"globals\(\)"),
    "module by name": (
        "import importlib",
        "return x * importlib.import_module('math').pi",
        r"import_module\(\)",
    ),
    "random": ("random.seed(0)", "return x * random.random()", "draws .* from random"),
    "numpy.random": ("", "return x * np.random.rand()", "draws .* from numpy"),
    "own source": ("r = np.random.default_rng(0)", "return x * r.random()", "draws .* from r"),
    "entropy": ("r = random.SystemRandom()", "return x * r.randrange(1, 2)", "r, whose state"),
    "per thread": (
        "import threading; t = threading.local(); t.k = 2",
        "return x * t.k",
        "t, whose",
    ),
    "per context": (
        "import contextvars; c = contextvars.ContextVar('k', default=2)",
        "return x * c.get()",
        "c, whose",
    ),
    "new Generator": ("", "return minifw.rand(3, generator=minifw.Generator())", "a Generator"),
    "seeding": ("", "minifw.manual_seed(1); return minifw.rand(3)", "seeds a generator"),
    "state": ("h = minifw.ones(8)", "global h; h = h * x[0]; return h", "uses h and then"),
    "old result": ("h = minifw.ones(4, 8)", "global h; old, h = h, x * 2; return old", "uses h"),
    "data": ("h = minifw.ones(8)", "h.data = h * x[0]; return h", "changes h"),
    "object": ("class Box(list): pass", "return Box([x * 2])", "returns a Box"),
    "data-dependent shape": ("", "return x[x > 0]", "reads a tensor's value"),
    "item": ("", "return x.sum().item()", "return the tensor instead"),
    "NumPy data": ("", "return x * minifw.tensor(np.ones(8))", "from NumPy"),
    "rate after": (
        "m = mlp(); o = optim.SGD(m.parameters(), 0.01); g = o.param_groups[0]",
        "m(x).sum().backward(); o.step(); g['lr'] *= 2; return m(x)",
        "changes .*'lr'",
    ),
    "rate for a moment": (
        "m = mlp(); o = optim.SGD(m.parameters(), 0); g = o.param_groups[0]",
        "m(x).sum().backward(); g['lr'] = 0.01; o.step(); g['lr'] = 0; return m(x)",
        "changes an optimizer's settings",
    ),
    "state cleared": (
        "m = mlp(); o = optim.Adam(m.parameters(), eps=1)",
        "m(x).sum().backward(); o.state.clear(); o.step(); return m(x)",
        "changes .*state",
    ),
}


@pytest.mark.parametrize(
    ("setup", "body", "cause"), CANNOT_BE_REPLAYED.values(), ids=CANNOT_BE_REPLAYED
)
def test_a_step_that_cannot_be_replayed_runs_eagerly_and_says_why(setup, body, cause):
    def scenario(compile):
        step = compile(script(f"{setup}\ndef step(x): {body}")["step"])
        yield from (step(randn(4, 8, seed=i)) for i in range(6))

    assert counts(check(scenario, warns=cause)) == (3, 6)


def test_a_step_that_leaves_grad_mode_changed_does_so_every_time():
    def scenario(compile):
        f = compile(lambda: minifw.set_grad_enabled(False) and None)
        for _ in range(4):
            with minifw.enable_grad():
                f()
                enabled = minifw.is_grad_enabled()
            yield enabled

    check(scenario, warns="leaves grad mode")


@pytest.mark.parametrize("body", ["x * minifw.arange(8).to(x.device)", "x * minifw.tensor(2.0)"])
def test_cpu_tensors_in_a_gpu_step_are_named(cuda, body):
    def scenario(compile):
        step = compile(script(f"def step(x): return {body}")["step"])
        yield from (step(randn(4, 8, device=cuda, seed=i)) for i in range(5))

    check(scenario, warns="moves a tensor from cpu to cuda.*device=")


def test_a_users_optimizer_is_replayed_unless_it_counts_in_python():
    class Signum(optim.Optimizer):
        @minifw.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    if not self.state[p]:
                        self.state[p].update(mean=minifw.zeros_like(p), step=group["first"]())
                    state = self.state[p]
                    state["step"] += 1
                    p.sub_(state["mean"].lerp_(p.grad, 0.1) / state["step"], alpha=group["lr"])

    def scenario(compile, first):
        model = mlp()
        optimizer = Signum(model.parameters(), {"lr": 0.1, "first": first})
        step = compile(lambda x: (model(x).sum().backward(), optimizer.step(), model.zero_grad()))
        yield from ((step(randn(4, 8)), list(model.parameters())) for _ in range(6))

    check(functools.partial(scenario, first=lambda: minifw.zeros(())), traces=2, eager_calls=1)
    check(functools.partial(scenario, first=int), warns=r"stays eager.*\['step'\]")


class Trainer:
    """Its counter and its methods share their names with the optimizer's and the model's."""

    def __init__(self, compile):
        self.model, self.config = mlp(dropout=0.1), types.SimpleNamespace()
        self.optimizer = optim.AdamW(self.model.parameters(), eps=1e-3)
        self.batches = (randn(4, 8, seed=i) for i in range(99))
        self.step, self.losses, self.last = 0, [], minifw.zeros(())
        self.compiled = compile(self.update)

    def update(self, x):
        self.model.train()
        self.optimizer.zero_grad()
        loss = self.model(x).square().mean() * getattr(self.config, "scale", 1)
        loss.backward()
        self.optimizer.step()
        self.last = loss.detach()

    def train(self):
        self.step += 1
        self.model.iteration = self.step
        self.optimizer.param_groups[0]["lr"] = 0.01 / self.step
        self.compiled(next(self.batches))
        self.losses.append(self.last)


@dataclasses.dataclass
class DataTrainer(Trainer):
    compile: dataclasses.InitVar

    def __post_init__(self, compile):
        Trainer.__init__(self, lambda _: functools.partial(compile(Trainer.update), self))


@pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger hides which code has run")
@pytest.mark.parametrize("kind", [Trainer, DataTrainer])
def test_a_trainers_bookkeeping_causes_no_new_trace(kind):
    def scenario(compile):
        trainer = kind(compile)
        for _ in range(12):
            trainer.train()
        yield trainer.losses

    check(scenario, traces=1)


def test_a_script_with_globals_is_traced_once():
    source = """
model, context, clip, losses = mlp(), minifw.autocast("cpu", enabled=False), 1.0, []
optimizer = optim.AdamW(model.parameters(), eps=1e-3)

@compile
def step(x):
    with context:
        loss = F.mse_loss(model(x), x)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    return loss

for iteration in range(12):
    for group in optimizer.param_groups:
        group["lr"] = lr = 0.01 / (iteration + 1)
    x = minifw.randn(4, 8)
    losses.append(loss := step(x))
"""
    check(lambda compile: script(source, compile=compile)["losses"], traces=1)


def test_discards_that_are_far_apart_never_make_it_give_up():
    def scenario(compile):
        model = mlp(dropout=0.5)
        step = compile(lambda x: model.train()(x))
        for _ in range(5):
            yield step(randn(4, 8)), step(randn(4, 8))
            model.eval()

    check(scenario, traces=5, eager_calls=4)


@pytest.mark.parametrize("calls_per_value", [1, 3])
def test_endless_retracing_warns_and_backs_off(calls_per_value):
    def scenario(compile):
        config = types.SimpleNamespace()
        f, x = compile(lambda x: x * config.scale), randn(3)
        for config.scale in range(100):
            yield [f(x) for _ in range(calls_per_value)]

    traces, _ = counts(check(scenario, warns="traced again, because config.scale changed"))
    assert traces < 25


def test_a_copy_of_a_trainer_trains_its_own_model():
    def scenario(compile):
        trainer = Trainer(compile)
        trainer.train()
        trainer.batches = None
        twin = copy.deepcopy(trainer)
        for each in (twin, twin, trainer):
            yield each.compiled(randn(4, 8)), twin.model[0].weight, trainer.model[0].weight

    check(scenario)


def test_a_step_may_reach_a_masked_array():
    missing = np.ma.masked

    def scenario(compile):
        f = compile(lambda x: x + missing.ndim)
        yield from (f(randn(3)) for _ in range(2))

    check(scenario, traces=1)
