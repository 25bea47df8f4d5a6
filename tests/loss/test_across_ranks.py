from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.toy import tiny_model
from trainstep.data import Batch
from trainstep.loss import two_stage_backward, vocab_parallel_cross_entropy
from trainstep.parallel import global_sum, launch, rank, rank_device, world_size
from trainstep.translation.learner import SummedLoss

NCCL = pytest.param("nccl", marks=[pytest.mark.cuda, pytest.mark.real_gpu("NCCL, in ranks")])
BACKENDS = ["gloo", NCCL]
OPTIONS = [
    {"reduction": reduction, "label_smoothing": smoothing}
    for reduction, smoothing in product(["mean", "sum", "none"], [0.0, 0.2])
]


def loss_and_gradients(function, hidden, weight, target, bias, **options):
    leaves = [t.clone().to(rank_device()).requires_grad_() for t in (hidden, weight, bias)]
    loss = function(leaves[0], leaves[1], target.to(rank_device()), leaves[2], **options)
    upstream = torch.arange(1.0, loss.numel() + 1).view(loss.shape).to(loss)
    return [t.detach().cpu() for t in (loss, *torch.autograd.grad(loss, leaves, upstream))]


def whole(hidden, weight, target, bias, **options):
    return F.cross_entropy(F.linear(hidden, weight, bias).mT, target, **options)


def problem(scale=1.0):
    hidden, weight, bias = (torch.randn(size).double() for size in ((2, 3, 4), (7, 4), (7,)))
    return scale * hidden, weight, torch.tensor([[0, 6, 3], [-100, 1, 5]]), bias


def on_slices(sizes, hidden, weight, target, bias, group=None):
    inputs = (
        hidden,
        weight.split(sizes)[dist.get_rank(group)],
        target,
        bias.split(sizes)[dist.get_rank(group)],
    )
    return [
        loss_and_gradients(vocab_parallel_cross_entropy, *inputs, group=group, **o) for o in OPTIONS
    ]


def assert_slices_match(results, sizes, inputs):
    for index, options in enumerate(OPTIONS):
        loss, hidden, weight, bias = loss_and_gradients(whole, *inputs, **options)
        for result, *own in zip(results, weight.split(sizes), bias.split(sizes), strict=True):
            assert_close(result[index], [loss, hidden, *own], rtol=1e-12, atol=1e-10)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("sizes", "scale"), [([7], 1), ([4, 3], 1e4), ([1, 4, 2], 1)])
def test_vocab_parallel_equals_one_process(sizes, scale, backend):
    if backend == "nccl" and torch.cuda.device_count() < len(sizes):
        pytest.skip(f"needs {len(sizes)} GPUs")
    inputs = problem(scale)
    results = launch(on_slices, len(sizes), sizes, *inputs, backend=backend)
    assert_slices_match(results, sizes, inputs)


def test_vocab_parallel_stays_within_its_group():
    problems = [problem(), problem()]

    def work():
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        return on_slices([3, 4], *problems[rank() % 2], group=group)

    results = launch(work, 4, backend="gloo")
    for index, inputs in enumerate(problems):
        assert_slices_match(results[index::2], [3, 4], inputs)


def test_vocab_parallel_edge_cases_reach_every_rank():
    def work():
        hidden, weight, target, bias = problem()
        with pytest.raises(IndexError, match="outside the vocabulary of 14"):
            vocab_parallel_cross_entropy(hidden, weight, target.clamp(min=14))
        with pytest.raises(ValueError, match=r"at least one row.*\[0, 1\]"):
            vocab_parallel_cross_entropy(hidden, weight[: rank()], target)
        ignored = torch.full_like(target, -100)
        return loss_and_gradients(vocab_parallel_cross_entropy, hidden, weight, ignored, bias)

    assert all((t == 0).all() for result in launch(work, 2, backend="gloo") for t in result)


def descend(model, backward, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        optimizer.zero_grad()
        backward(batch)
        optimizer.step()
    return model.state_dict()


def descend_on_rank(method, tied, batches):
    model = tiny_model(tie_weights=tied).double()
    wrapped = DistributedDataParallel(model if method == "two-stage" else SummedLoss(model))

    def backward(whole_batch):
        rows = slice(0, 2) if rank() == 0 else slice(2, 5)  # two chunks here, three there
        batch = Batch(whole_batch.source[rows], whole_batch.target[rows])
        tokens = global_sum(batch.tokens)
        if method == "chunked":
            (wrapped(batch) * world_size() / tokens).backward()
            return
        hidden = wrapped(batch.source, batch.decoder_input)
        summed = nn.CrossEntropyLoss(ignore_index=0, reduction="sum")
        options = {"chunk_size": 4, "normalizer": tokens, "grad_scale": world_size()}
        two_stage_backward(hidden, batch.target, model.output, summed, **options)

    return descend(model, backward, batches)


@pytest.mark.parametrize("method", ["two-stage", "chunked"])
@pytest.mark.parametrize("tied", [True, False])
def test_two_ranks_under_ddp_equal_one_process(method, tied):
    batches = [Batch(*torch.randint(1, 14, (2, 5, 4))) for _ in range(3)]
    batches[0].target[3, 1:] = 0
    batches[1].target[:2] = 0  # rank 0 has nothing but padding
    model = tiny_model(tie_weights=tied).double()

    def backward(batch):
        logits = model.output(model(batch.source, batch.decoder_input))
        F.cross_entropy(logits.mT, batch.target, ignore_index=0).backward()

    expected = descend(model, backward, batches)
    results = launch(descend_on_rank, 2, method, tied, batches, backend="gloo")
    assert_close(results, [expected, expected], rtol=0, atol=1e-10)
