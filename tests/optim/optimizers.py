"""Every optimizer of ours with every option, and a small problem to run them on."""

import copy
import io
from functools import partial

import torch
from torch import nn
from torch.testing import assert_close

from tests.optim.equations import sparse_gradient
from trainstep.optim import LAMB, LARS, RowwiseAdam, SparseAdam

EVERYTHING = {"weight_decay": 0.1, "max_norm": 1.5, "bias_correction": "row", "lr_alpha": 0.2}
RELEASED = {
    "LARS": partial(LARS, lr=0.1, momentum=0.9, trust=0.5),
    "clipped LARS": partial(
        LARS,
        lr=0.1,
        momentum=0.9,
        nesterov=True,
        weight_decay=0.1,
        trust=0.5,
        min_ratio=0.3,
        max_ratio=0.5,
    ),
    "SparseAdam": partial(SparseAdam, lr=0.1),
    "RowwiseAdam": partial(RowwiseAdam, lr=0.1),
    "SparseAdam, all options": partial(SparseAdam, lr=0.1, lr_adaption="caffe2", **EVERYTHING),
    "RowwiseAdam, all options": partial(
        RowwiseAdam, lr=0.1, lr_adaption="hypergradient", **EVERYTHING
    ),
}
NEWER = {"maximize": True, "rounding": "stochastic", "rounding_seed": 3}
MAKERS = RELEASED | {
    "LAMB": partial(LAMB, lr=0.1),
    "clipped LAMB, newer options": partial(
        LAMB, lr=0.1, weight_decay=0.1, min_ratio=0.5, max_ratio=1.0, **NEWER
    ),
    "LARC, newer options": partial(
        LARS, lr=0.1, momentum=0.9, trust=0.1, offset=0.5, larc=True, **NEWER
    ),
    "unadapted LAMB": partial(LAMB, lr=0.1, adapt=False),
    "SparseAdam, newer options": partial(
        SparseAdam,
        lr=0.1,
        max_norm=1.5,
        lr_adaption="hypergradient",
        lr_alpha=1e-3,
        lr_normalized=False,
        **NEWER,
    ),
    "RowwiseAdam, newer options": partial(
        RowwiseAdam, lr=0.1, eps_on="corrected", **EVERYTHING, **NEWER
    ),
}
assert_same = partial(assert_close, rtol=0, atol=0)


def new_weights(dtype=torch.float32, device=None):
    generator = torch.Generator().manual_seed(0)
    shapes = (5, 3), (4,), (2, 2, 3), ()
    drawn = [torch.randn(shape, generator=generator, device="cpu") for shape in shapes]
    return [nn.Parameter(x.to(device or torch.get_default_device(), dtype)) for x in drawn]


def weights_in(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, seed):
    """Exact in every dtype. The Adams get a sparse gradient, with a repeat, for the first table."""
    generator = torch.Generator().manual_seed(seed)
    for p in weights_in(optimizer):
        eighths = torch.randint(1, 32, p.shape, generator=generator, device="cpu")
        p.grad = (eighths / 8 - 2.0625).to(p)
        if p.shape == (5, 3) and not isinstance(optimizer, LARS | LAMB):
            p.grad = sparse_gradient([3, seed % 5, 3], p.grad[:3], p)


def run(optimizer, seeds):
    for seed in seeds:
        give_gradients(optimizer, seed)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    saved = optimizer.state_dict()
    factors = [group.get("lr_factor", 1.0) for group in saved["param_groups"]]
    return copy.deepcopy([weights_in(optimizer), saved["state"], factors])


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
