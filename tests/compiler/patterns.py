"""For the tests of pattern passes: a small training step, and ways to get in a pass's way."""

import types

import minifw
from minifw import nn
from minifw.autograd import grad
from minifw.compiler.passes.pipeline import PATTERN_PASSES
from tests.compiler.twins import check, grads, randn


def fused(stats):
    return {x.name: stats[x.name] for x in PATTERN_PASSES if stats[x.name]}


def near_misses(compiled):
    return compiled.explain().partition("Near misses")[2].partition("Launches")[0]


def trained(body, device="cpu", *, whole_step=True, shape=(4, 8), build=dict, **closeness):
    """Check `body(x, m)` and its gradients. It returns a tensor like x, and then anything.

    `m` has a `linear`, its `bias` and a `norm`, and the layers and tensors that `build()` names.
    """

    def scenario(compile):
        parts = {"linear": nn.Linear(8, 8), "norm": nn.LayerNorm(8), **build()}
        m = types.SimpleNamespace(**{name: part.to(device) for name, part in parts.items()})
        layers = nn.ModuleList(x for x in parts.values() if isinstance(x, nn.Module))
        m.bias, m.upstream = m.linear.bias, randn(*shape, device=device, seed=9)
        forward = (lambda x: body(x, m)) if whole_step else compile(lambda x: body(x, m))

        def step(x):
            layers.zero_grad()
            result = forward(x)
            y, *rest = result if isinstance(result, tuple) else [result]
            y.backward(m.upstream)
            return y.detach(), [each.detach() for each in rest]

        step = compile(step) if whole_step else step
        for i in range(3):
            x = randn(*shape, device=device, seed=i, requires_grad=True)
            yield step(x), x.grad, grads(layers)

    return check(scenario, **{"traces": 1, **closeness})


def another_user(z, tail):
    return tail(z) * z


def written_through_an_alias(z, tail):
    z[0].mul_(2)
    return tail(z)


def written_through_data(z, tail):
    z.data.mul_(2)
    return tail(z)


def detached(z, tail):
    return tail(z.detach().requires_grad_())


def hooked(z, tail):
    z.register_hook(lambda g: g * 2)
    return tail(z)


def retained(z, tail):
    z.retain_grad()
    (y := tail(z)).square().sum().backward()
    return y.detach().requires_grad_(), z.grad


def differentiated(z, tail):
    (found,) = grad((y := tail(z)).square().sum(), z)
    return y.detach().requires_grad_(), found


def graph_retained(z, tail):
    (y := tail(z)).square().sum().backward(retain_graph=True)
    return y, *grad(y.sum(), z, retain_graph=True)


def twice_differentiated(z, tail):
    (found,) = grad(tail(z).square().sum(), z, create_graph=True)
    return found


def finished_under_no_grad(z, tail):
    with minifw.no_grad():
        y = tail(z)
    return y.requires_grad_()


def moved_to(other_device):
    return lambda z, tail: tail(z.to(other_device).to(z.device))


def viewed(z, tail):
    return tail(z.view(8, 4).t())


HOLDS_BACK = {
    another_user: "another user",
    written_through_an_alias: "written in place",
    written_through_data: "written in place",
    detached: "detached",
    hooked: "a hook",
    retained: "a hook",
    differentiated: "autograd.grad",
    graph_retained: "retain_graph",
    twice_differentiated: "retain_graph",
    finished_under_no_grad: None,
    viewed: None,
}
