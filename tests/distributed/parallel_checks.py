"""DistributedDataParallel against one process on the joined batch."""

import contextlib
import copy
import warnings

import numpy as np

import minifw
from minifw import distributed as dist
from minifw import nn
from minifw.nn import functional as F
from minifw.nn.parallel import DistributedDataParallel as DDP
from minifw.utils.data import DistributedSampler
from tests.distributed.collective_checks import assert_equal, raises

STEPS, SHARE, TOKENS, WIDTH = 20, 4, 11, 8
SMALL_BUCKETS = 300 / 2**20


def assert_close(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        assert (x is None) == (y is None)
        if x is not None:
            np.testing.assert_allclose(x.tolist(), y.tolist(), rtol=1e-4, atol=2e-6)


def grads_of(model):
    return [x.grad for x in model.parameters()]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(TOKENS, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, targets):
        x = self.embed(ids)
        logits = self.head(x + self.down(F.gelu(self.up(self.norm(x)))))
        return logits, F.cross_entropy(logits, targets)


def trained(model, batches, compile_step):
    """Each step adds up two halves of its batch."""
    optimizer = minifw.optim.AdamW(model.parameters(), 0.01)

    def step(ids, targets):
        optimizer.zero_grad()
        with getattr(model, "no_sync", contextlib.nullcontext)():
            model(ids[::2], targets[::2])[1].backward()
        loss = model(ids[1::2], targets[1::2])[1]
        loss /= 2
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    run = minifw.compile(step, fullgraph=True) if compile_step else step
    for batch in batches:
        run(*batch)
    assert not compile_step or f"Replays: {STEPS}" in run.explain(), run.explain()
    return list(model.parameters())


def check_twenty_steps(device, rank, size):
    batches = minifw.randint(TOKENS, (STEPS, 2, size * SHARE)).to(device)
    shares = batches[..., rank * SHARE : (rank + 1) * SHARE].contiguous()
    minifw.manual_seed(0)
    expected = trained(Tied().to(device), batches, compile_step=False)

    def parallel(module):
        return DDP(module, bucket_cap_mb=SMALL_BUCKETS)

    for wrap, compile_step in (
        (parallel, False),
        (parallel, True),
        (lambda module: parallel(minifw.compile(module, fullgraph=True)), False),
        (lambda module: minifw.compile(parallel(module), fullgraph=True), False),
    ):
        minifw.manual_seed(rank)
        weights = trained(wrap(Tied().to(device)), shares, compile_step)
        assert_close(weights, expected)
        dist.all_gather_object(everyone := [None] * size, [x.tolist() for x in weights])
        assert everyone == [everyone[0]] * size


def check_buckets_leave_during_backward(device, rank, size):
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))).to(device)
    model = DDP(layers, bucket_cap_mb=0)
    with minifw.profiler.profile() as profile:
        model(minifw.ones(2, WIDTH, device=device)).sum().backward()
    names = [event.name for event in profile.events()]
    assert "matmul" in names[names.index("start_collective") :]


def check_no_sync(device, rank, size):
    model = DDP(nn.Linear(1, 1, bias=False).to(device))
    x = minifw.full((1, 1), rank + 1.0, device=device)

    @minifw.compile
    def backward():
        model.module(x).sum().backward()

    mean = (size + 1) / 2
    for run in backward, lambda: model(x).sum().backward(inputs=model.module.weight):
        for _ in range(2):
            model.zero_grad()
            for is_synced, expected in (False, rank + 1), (False, 2 * rank + 2), (True, 3 * mean):
                model.require_backward_grad_sync = is_synced
                run()
                assert_equal(model.module.weight.grad, [[expected]])


def check_copies_and_dropped_wrappers(device, rank, size):
    model = DDP(nn.Linear(1, 1, bias=False).to(device))
    twin, plain = copy.deepcopy(model), model.module
    assert list(model.state_dict()) == ["module.weight"]
    del model
    for each, expected in (twin, (size + 1) / 2), (plain, rank + 1):
        each(minifw.full((1, 1), rank + 1.0, device=device)).sum().backward()
        assert_equal(grads_of(each)[0], [[expected]])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.frozen = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.frozen.requires_grad_(False)

    def forward(self, x, branch):
        return self.branches[branch](self.frozen(self.shared(x))).square().mean()


def check_unused_parameters(device, rank, size):
    """Each rank takes a branch of its own, and none takes the last."""
    alone, x = Branches().to(device), minifw.randn(size, 2, WIDTH).to(device)
    model = DDP(copy.deepcopy(alone), find_unused_parameters=True, bucket_cap_mb=SMALL_BUCKETS)
    (sum(alone(x[other], other) for other in range(size)) / size).backward()
    model(x[rank], rank).backward()
    assert_close(grads_of(model), grads_of(alone))
    assert model.module.branches[-1].weight.grad is None


def check_static_graph(device, rank, size):
    alone, x = Branches().to(device), minifw.randn(size, 2, WIDTH).to(device)
    model = DDP(copy.deepcopy(alone), static_graph=True)
    alone(x.flatten(0, 1), 0).backward()

    @minifw.compile
    def step():
        model.zero_grad()
        model(x[rank], 0).backward()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            step()
            assert_close(grads_of(model), grads_of(alone))
    assert ["without a gradient" in str(x.message) for x in caught] == [True]
    assert "Replays: 2" in step.explain()
    with raises(RuntimeError, r"static_graph=True, but branches\.1"):
        model(x[rank], 1).backward()


def check_buffers(device, rank, size):
    def build():
        module = nn.BatchNorm1d(2)
        module.register_buffer("table", minifw.full((2,), rank))
        module.register_buffer("own", minifw.full((rank + 1,), rank))
        module._ddp_params_and_buffers_to_ignore = ["_orig_mod.own"]
        return module.to(device)

    x = minifw.randn(3, size, 4, 2).to(device)
    for compiles, broadcasts in (False, True), (True, True), (False, False):
        alone, module = build(), build()
        module.table = module.table if broadcasts else None
        model = DDP(module, broadcast_buffers=broadcasts)
        step = minifw.compile(
            lambda x, f=model: f(x).square().sum().backward(), disable=not compiles
        )
        for batch in x:
            model.zero_grad()
            step(batch[rank])
            alone(batch[0 if broadcasts else rank])
        assert_close([module.running_mean, module.running_var], list(alone.buffers())[:2])
        assert_equal(module.own, [rank] * (rank + 1))
        assert not broadcasts or module.table.tolist() == [0, 0]
        if rank == 0:  # it may evaluate alone
            with minifw.no_grad():
                model.eval()(x[0, 0])


def check_buffers_that_only_some_ranks_change(device, rank, size):
    """Each rank uses a norm of its own, and moves a buffer outside forward."""

    class Domains(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(minifw.ones(1))
            self.norms = nn.ModuleList(nn.BatchNorm1d(1, 1, 1.0, False) for _ in range(size))
            self.register_buffer("centre", minifw.zeros(1))

        def forward(self, x):
            return (self.norms[rank](x) * self.gain).sum() + self.centre

    model = DDP(Domains().to(device))
    for level in 10.0, 20.0:
        model.module.centre.fill_(level + rank)
        loss = model(minifw.full((2, 1), level + rank, device=device))
        loss.backward()
        assert_equal(loss, [level])
        means = minifw.cat([norm.running_mean for norm in model.module.norms])
        assert_equal(means, [level] + [0] * (size - 1))


def check_a_backward_on_one_rank_alone(device, rank, size):
    x = minifw.ones(1, 1, device=device)
    for wrap in DDP, lambda module: minifw.compile(DDP(module), fullgraph=True):
        model = wrap(nn.Linear(1, 1).to(device))
        for _ in range(3):
            model(x).sum().backward()
        if rank == 0:
            with model.no_sync():
                model.module(x).sum().backward()
        with raises(RuntimeError, "needs no_sync") if size > 1 else contextlib.nullcontext():
            (model if rank else model.module)(x).sum().backward()
        dist.barrier()


def check_ranks_that_trace_differently(device, rank, size):
    """The last rank changes its shape of batch, and once runs eagerly."""
    model = DDP(nn.Linear(1, 1, bias=False).to(device))

    def step(x):
        model.zero_grad()
        model(x).sum().backward()

    compiled = minifw.compile(step, fullgraph=True)
    for rows in 1, 1, 1, 2, 1, 2, 3, 1, 1:
        own = rows if rank == size - 1 else 1
        (step if own == 3 else compiled)(minifw.ones(own, 1, device=device))
        assert_close(grads_of(model), [minifw.tensor([[(size - 1 + rows) / size]])])


def check_a_write_through_data_goes_unseen(device, rank, size):
    weight = minifw.full((1,), rank + 1.0, device=device, requires_grad=True)
    loss = (weight * weight).sum()
    dist.broadcast(weight.data, 0)
    loss.backward()
    assert_equal(weight.grad, [2])


def check_a_backward_within_backward(device, rank, size):
    """A checkpoint as users write it, with a weight that is also used outside."""

    class Again(minifw.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with minifw.enable_grad():
                layer(x).backward(grad)
            return x.grad

    layer, x = nn.Linear(WIDTH, WIDTH).to(device), minifw.randn(size, WIDTH).to(device)
    expected = minifw.autograd.grad(layer(layer(x)).square().mean(), list(layer.parameters()))
    model = DDP(layer, bucket_cap_mb=0)
    model(Again.apply(x[rank : rank + 1].requires_grad_())).square().mean().backward()
    assert_close(grads_of(model), expected)


def check_models_that_differ(device, rank, size):
    is_odd = rank == size - 1
    for module, difference in (
        (nn.Linear(2, 3 + is_odd), r"weight of \(3, 2\).* weight of \(4, 2\)"),
        (nn.Linear(2, 3, bias=not is_odd), "bias .* has nothing more"),
        (nn.Linear(2, 3).requires_grad_(not is_odd), "no gradient"),
        (nn.Linear(2, 3, dtype=minifw.float64 if is_odd else None), "float32.*float64"),
    ):
        with raises(RuntimeError, difference) if size > 1 else contextlib.nullcontext():
            DDP(module.to(device))


def check_the_sampler(device, rank, size):
    dist.all_gather_object(shards := [None] * size, list(DistributedSampler(range(6 * size))))
    assert sorted(np.concatenate(shards)) == list(range(6 * size))
