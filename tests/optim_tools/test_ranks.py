"""Every optimizer and option on two ranks: DDP, ZeroRedundancyOptimizer and FSDP2."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.optim.optimizers import MAKERS, assert_same, give_gradients, new_weights, run, weights_in
from trainstep.optim import LAMB, LARS
from trainstep.parallel import launch, rank

every = pytest.mark.parametrize("name", MAKERS)


def for_every_maker(function):
    """One launch serves them all, since starting ranks takes longer than the work."""
    return launch(
        lambda: {name: function(make) for name, make in MAKERS.items()}, 2, backend="gloo"
    )


def train_with_zero(make):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def sharded(weights):
        return ZeroRedundancyOptimizer(weights, make.func, **make.keywords)

    def steps(zero, seeds):
        for seed in seeds:
            give_gradients(make(weights_in(zero)), seed)
            zero.step()
        return [weight.detach().clone() for weight in weights_in(zero)]

    results = []
    for dtype in (torch.float32, torch.bfloat16):
        try:
            unbroken = sharded(new_weights(dtype)[:3])
        except ValueError as error:
            return str(error)
        resumed = sharded([nn.Parameter(weight) for weight in steps(unbroken, range(2))])
        saved = [None, None]
        for owner in range(2):
            unbroken.consolidate_state_dict(to=owner)
            saved[owner] = copy.deepcopy(unbroken.state_dict()) if rank() == owner else None
        resumed.load_state_dict(saved[rank()])
        results.append((steps(unbroken, range(2, 4)), steps(resumed, range(2, 4))))
    return results


@pytest.fixture(scope="module")
def zero_results():
    return for_every_maker(train_with_zero)


@every
def test_zero_equals_one_process_and_resumes_exactly_or_is_refused(name, zero_results):
    first, second = (results[name] for results in zero_results)
    if MAKERS[name].keywords.get("lr_adaption"):
        assert first == second
        assert "lr_adaption needs all of a group's tensors" in first
        return
    assert_same(first, second)
    for unbroken, resumed in first:
        assert_same(unbroken, resumed)
    assert_same(first[0][0], weights_in(run(MAKERS[name](new_weights()[:3]), range(4))))


def train_with_ddp(make):
    torch.manual_seed(0)
    model = nn.Linear(16, 16).bfloat16()
    wrapped, start = DistributedDataParallel(model), model.weight.detach().clone()
    optimizer = make(model.parameters(), lr=1e-4, rounding="stochastic")
    torch.manual_seed(rank())  # as a run does, for its data and its dropout
    for _ in range(3):
        optimizer.zero_grad()
        wrapped(torch.randn(4, 16).bfloat16()).square().sum().backward()
        optimizer.step()
    assert not torch.equal(model.weight, start)
    return model.state_dict()


def test_ddps_ranks_round_alike():
    assert_same(*for_every_maker(train_with_ddp))


SHARDED = {
    "LARS": partial(LARS, lr=1.0, momentum=0.9, weight_decay=0.01, trust=0.05, max_ratio=0.3),
    "LAMB": partial(LAMB, lr=0.05, weight_decay=0.01, max_ratio=0.5),
}


def sharded_(model):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def train_layers(make, dtype, folder=None):
    """With a folder it shards the model, and resumes from a checkpoint before every step."""
    from torch.distributed.checkpoint import state_dict

    torch.manual_seed(0)
    # Five rows shard unevenly, and one row leaves a rank with nothing.
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)
    inputs = torch.randn(4, 8, 3, dtype=dtype)
    if folder:
        sharded_(model)
        inputs = inputs.chunk(2, dim=1)[rank()]
    optimizer = make(model.parameters())
    for step, x in enumerate(inputs):
        optimizer.zero_grad()
        if folder and step:
            path = folder / f"{dtype}-{step}"
            dcp.save(state_dict.get_optimizer_state_dict(model, optimizer), checkpoint_id=path)
            optimizer = make(model.parameters())
            state = state_dict.get_optimizer_state_dict(model, optimizer)
            dcp.load(state, checkpoint_id=path)
            state_dict.set_optimizer_state_dict(model, optimizer, state)
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
    weights = [p.full_tensor() if folder else p for p in model.parameters()]
    return [w.detach() for w in weights], [optimizer.ratios()[p].raw for p in model.parameters()]


@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_two_fsdp_ranks_equal_one_process(name, dtype, tmp_path):
    tolerance = 1000 * torch.finfo(dtype).eps
    results = launch(train_layers, 2, SHARDED[name], dtype, tmp_path, backend="gloo")
    assert_close(results, [train_layers(SHARDED[name], dtype)] * 2, rtol=tolerance, atol=tolerance)


def round_a_layer(make, shard):
    torch.manual_seed(0)
    layer = nn.Linear(40, 41).bfloat16()
    if shard:
        sharded_(layer)
    layer.weight.grad = torch.ones_like(layer.weight)
    make([layer.weight], lr=1e-3, rounding="stochastic", backend="torch").step()
    return (layer.weight.full_tensor() if shard else layer.weight).detach()


@pytest.mark.parametrize("name", SHARDED)
def test_shards_round_as_the_whole_tensor_would(name):
    results = launch(round_a_layer, 2, SHARDED[name], True, backend="gloo")
    assert_same(results, [round_a_layer(SHARDED[name], False)] * 2)
