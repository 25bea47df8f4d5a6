"""The short runs behind the stored optimizer states. As a script, it writes those files."""

from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from trainstep.optim import LARS, RowwiseAdam, SparseAdam

lars = partial(LARS, lr=0.5, momentum=0.9, weight_decay=0.1, trust=0.5)
rowwise = partial(RowwiseAdam, lr=0.1, bias_correction="row")
HYPERGRADIENT = {"lr": 0.1, "lr_adaption": "hypergradient", "lr_alpha": 0.5}
# The optimizer, the weight's dtype, and whether the gradients are sparse.
RUNS = {
    "LARS": (lars, torch.float32, False),
    "LARS, bfloat16": (lars, torch.bfloat16, False),
    "LARS, float16": (lars, torch.float16, False),
    "RowwiseAdam": (rowwise, torch.float32, True),
    "RowwiseAdam, bfloat16": (rowwise, torch.bfloat16, True),
    "SparseAdam": (partial(SparseAdam, lr=0.1), torch.float32, True),
    "SparseAdam, float16": (partial(SparseAdam, lr=0.1), torch.float16, True),
    "hypergradient, dense": (partial(SparseAdam, **HYPERGRADIENT), torch.float32, False),
    "hypergradient, sparse": (partial(RowwiseAdam, **HYPERGRADIENT), torch.float32, True),
}
PICKLED = ["LARS", "RowwiseAdam", "SparseAdam", "hypergradient, sparse"]
DISTRIBUTED = ["LARS", "RowwiseAdam"]
BEFORE, AFTER = range(3), range(3, 5)  # the steps on each side of the save


def start(name):
    make, dtype, _ = RUNS[name]
    table = nn.Embedding.from_pretrained(torch.arange(-5.0, 10).view(5, 3).to(dtype) / 8, False)
    return table, make(table.parameters())


def take_steps(name, optimizer, steps):
    """The weight after them. Gradients are exact in every dtype, with a repeated row."""
    (weight,), (_, _, sparse) = optimizer.param_groups[0]["params"], RUNS[name]
    for step in steps:
        ids = torch.tensor([1, step, 1, (step + 2) % 5])
        upstream = ((torch.arange(12) * (step + 2)) % 7 - 2).view(4, 3) / 4
        optimizer.zero_grad()
        nn.functional.embedding(ids, weight, sparse=sparse).backward(upstream.to(weight.dtype))
        optimizer.step()
    return weight.detach().clone()


def write_fixtures():
    states, pickled = {}, {}
    for name in RUNS:
        table, optimizer = start(name)
        weight = take_steps(name, optimizer, BEFORE)
        if name in PICKLED:
            pickled[name] = optimizer
        if name in DISTRIBUTED:
            state = get_optimizer_state_dict(table, optimizer)
            dcp.save({"model": table.state_dict(), "optimizer": state}, checkpoint_id=f"dcp-{name}")
        unbroken = take_steps(name, start(name)[1], [*BEFORE, *AFTER])
        states[name] = {"weight": weight, "state": optimizer.state_dict(), "unbroken": unbroken}
        optimizer.zero_grad()
    torch.save(states, "optimizer_states.pt")
    torch.save(pickled, "whole_optimizers.pt")


if __name__ == "__main__":
    write_fixtures()
