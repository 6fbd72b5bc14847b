"""Hooks on modules, against PyTorch."""

import copy

import pytest
import torch

import minifw
from minifw import nn


def both(scenario):
    assert scenario(minifw) == scenario(torch)


def doubler(fw):
    layer = fw.nn.Linear(2, 2, bias=False)
    layer.weight.data = 2 * fw.eye(2)
    return layer


def test_forward_hooks_run_in_order_and_replace_values():
    def scenario(fw):
        layer, x = doubler(fw), fw.ones(2)
        layer.register_forward_pre_hook(lambda m, args: args[0] + 1)
        layer.register_forward_pre_hook(lambda m, a, k: ((a[0] * 3,), k), with_kwargs=True)
        handle = layer.register_forward_hook(lambda m, args, out: out + args[0])
        layer.register_forward_hook(lambda m, a, k, out: -out, prepend=True, with_kwargs=True)
        results = [layer(x), copy.deepcopy(layer)(x), layer.forward(x)]
        handle.remove()
        with layer.register_forward_hook(lambda m, args, out: 0 * out):
            results.append(layer(x))
        return [each.tolist() for each in (*results, layer(x))]

    both(scenario)


def test_always_call_runs_after_an_error():
    def scenario(fw):
        layer, seen = doubler(fw), []
        layer.register_forward_hook(lambda *_: seen.append("plain"))
        layer.register_forward_hook(lambda m, args, out: seen.append(out), always_call=True)
        with pytest.raises(RuntimeError):
            layer(fw.ones(3))
        return seen

    both(scenario)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("input_learns", [True, False])
def test_backward_hooks_see_and_replace_gradients(input_learns):
    def scenario(fw):
        layer, x, seen = doubler(fw), fw.ones(2, requires_grad=input_learns), []

        def after(module, grad_input, grad_output):
            seen.extend(g if g is None else g.tolist() for g in (*grad_input, *grad_output))
            return (grad_input[0] + 1,) if input_learns else None

        layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 5,))
        layer.register_full_backward_hook(after)
        (layer(x) + x).sum().backward()
        return seen, input_learns and x.grad.tolist(), layer.weight.grad.tolist()

    both(scenario)


def test_a_load_hook_renames_weights():
    def scenario(fw):
        def rename(state, prefix, *rest):
            state[f"{prefix}weight"] = state.pop(f"{prefix}old")

        model = fw.nn.Sequential(doubler(fw))
        model[0]._register_load_state_dict_pre_hook(rename)
        model.load_state_dict({"0.old": fw.ones(2, 2)})
        return model.get_parameter("0.weight").tolist()

    both(scenario)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_module_follows_its_hooks(in_place, device):
    model, x = nn.Sequential(doubler(minifw)).to(device), minifw.ones(1, 2, device=device)
    compiled = model if in_place else minifw.compile(model)
    if in_place:
        model.compile()
    assert compiled(x).tolist() == [[2, 2]]
    with model[0].register_forward_hook(lambda m, args, out: out + 1):
        assert compiled(x).tolist() == compiled(x).tolist() == [[3, 3]]
    with compiled.register_forward_hook(lambda m, args, out: out * 5):
        assert compiled(x).tolist() == [[10, 10]]
    compiled(x).sum().backward()
    assert model[0].weight.grad.tolist() == [[1, 1], [1, 1]]
    assert list(compiled.state_dict()) == ["0.weight"]
    assert "0 eager calls" in (model._compiled_call if in_place else compiled).explain()
    twin = copy.deepcopy(compiled)
    twin.get_parameter("0.weight").data.zero_()
    assert (twin(x).tolist(), compiled(x).tolist()) == ([[0, 0]], [[2, 2]])


@pytest.mark.filterwarnings("ignore:minifw.compile")
def test_hooks_with_side_effects_run_at_every_compiled_call():
    model, forward, backward = nn.Sequential(doubler(minifw), nn.Tanh()), [], []
    model[0].register_forward_hook(lambda m, args, out: forward.append(out.detach()))
    model[1].register_full_backward_hook(lambda m, into, out: backward.append(out[0]))
    compiled = minifw.compile(model)
    for value in range(5):
        (compiled(minifw.full((1, 2), float(value))) * value).sum().backward()
    assert [x[0, 0].item() for x in forward] == [0, 2, 4, 6, 8]
    assert [x[0, 0].item() for x in backward] == [0, 1, 2, 3, 4]


def test_parameter_containers():
    from minifw.nn.modules.container import ParameterDict, ParameterList

    model = nn.Module()
    model.list = ParameterList([minifw.ones(1)]).append(nn.Parameter(minifw.zeros(2)))
    model.dict = ParameterDict({"b": minifw.ones(3), "a": minifw.ones(4)})
    sizes = {name: len(p) for name, p in model.named_parameters()}
    assert list(sizes.items()) == [("list.0", 1), ("list.1", 2), ("dict.a", 4), ("dict.b", 3)]
    assert model.list[-1].requires_grad and model.dict["a"] is model.dict.a and "b" in model.dict


def test_a_childs_own_state_methods_are_used():
    def scenario(fw):
        class Child(fw.nn.Linear):
            note, moves = "new", 0

            def get_extra_state(self):
                return self.note

            def set_extra_state(self, state):
                self.note = state

            def _save_to_state_dict(self, destination, prefix, keep_vars):
                super()._save_to_state_dict(destination, prefix, keep_vars)
                destination[f"{prefix}weight"] = self.weight.detach().T

            def _load_from_state_dict(self, state, prefix, *rest):
                state[f"{prefix}weight"] = state[f"{prefix}weight"].T
                super()._load_from_state_dict(state, prefix, *rest)
                self.total = self.weight.sum().item()

            def _apply(self, fn):
                self.moves += 1
                return super()._apply(fn)

        source, model = (fw.nn.Sequential(Child(3, 2, bias=False)) for _ in range(2))
        source[0].weight.data, source[0].note = fw.arange(6.0).view(2, 3), "saved"
        state = source.state_dict()
        model.double().load_state_dict(state)
        child = model[0]
        return list(state), child.weight.tolist(), child.note, child.total, child.moves

    both(scenario)


def test_assign_unties_weights_that_differ():
    model = nn.Sequential(doubler(minifw), doubler(minifw))
    model[1].weight = model[0].weight
    model.load_state_dict({"0.weight": minifw.eye(2), "1.weight": minifw.ones(2, 2)}, assign=True)
    assert [layer.weight.sum().item() for layer in minifw.compile(model)] == [2, 4]


def test_an_older_batch_norm_state_loads():
    def scenario(fw):
        norm = fw.nn.BatchNorm1d(2)
        state = {name: x + 1 for name, x in norm.state_dict().items() if "tracked" not in name}
        return tuple(norm.load_state_dict(state)), norm.running_mean.tolist()

    both(scenario)
