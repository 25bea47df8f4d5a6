"""A program that calls the kernels as commit 1d2717c offered them, against pencil values."""

import math
from importlib import import_module

import pytest
import torch
from torch.testing import assert_close

from tests.backends import NUMBA, TRITON
from trainstep.kernels import BACKENDS, AdamStep, Backend, LarsStep, Layer, Table, choose_backend

PACKAGES = {"numba": "trainstep.kernels.cpu", "triton": "trainstep.kernels.gpu"}


@pytest.fixture(params=NUMBA + TRITON)
def backend(request):
    """The back end's name. Tensors are made on its device."""
    name, device = request.param
    torch.set_default_device(device if device == "cuda" else None)
    yield name
    torch.set_default_device(None)


@pytest.fixture(params=["from the package", "by Backend.run"])
def call(request, backend):
    if request.param == "by Backend.run":
        return choose_backend(backend, [torch.zeros(1)]).run
    package = import_module(PACKAGES[backend])
    return lambda kernel, *arguments: getattr(package, kernel)(*arguments)


def assert_is(actual, expected):
    assert_close(actual, torch.tensor(expected).to(actual))


def test_choosing_a_backend(backend):
    tensors, package = [torch.zeros(1)], import_module(PACKAGES[backend])
    assert {"auto", "torch", backend} <= set(BACKENDS)
    assert tensors[0].device.type in package.DEVICES
    assert torch.float32 in package.DTYPES
    assert choose_backend(backend, tensors) == Backend(backend, required=True)
    assert choose_backend("torch", tensors) is None
    assert choose_backend("auto", tensors, "a reason of the caller's") is None
    with pytest.raises(ValueError, match="a reason of the caller's"):
        choose_backend(backend, tensors, "a reason of the caller's")


def test_auto_means_numba_on_the_cpu():
    assert choose_backend("auto", [torch.zeros(1)]) == Backend("numba", required=False)


def test_rowwise_adam_sums_a_repeated_row_and_caps_it(call):
    # g = (1, 7) has mean(g²) = 25, so u = g/5; (3.2, 5.4) − u = (3, 4), and the cap halves that.
    weight = torch.tensor([[9.0, 9.0], [3.2, 5.4]])
    table = Table(weight, torch.zeros(2, 2), torch.zeros(2), torch.zeros(2, dtype=torch.long))
    step = AdamStep(1.0, 0.5, 0.75, 0.0, 0.0, 2.5, 1.0, False, True)
    call("adam_step_", table, torch.tensor([1, 1]), torch.tensor([[1.0, 3.0], [0.0, 4.0]]), step)
    assert_is(table.weight, [[9, 9], [1.5, 2]])
    assert_is(table.m, [[0, 0], [0.5, 3.5]])
    assert_is(table.v, [0, 6.25])
    assert table.visits.tolist() == [0, 1]


def test_adam_on_a_dense_gradient_returns_its_direction(call):
    # At the first step u = g/(|g| + ε), and w = 1 − 0.5·(u + 0.5).
    table = Table(weight=torch.ones(1, 2), m=torch.zeros(1, 2), v=torch.zeros(1, 2), visits=None)
    step = AdamStep(
        lr=0.5, beta1=0.5, beta2=0.75, eps=1.0, weight_decay=0.5, max_norm=math.inf, t=1.0,
        eps_corrected=True, rowwise=False,
    )  # fmt: skip
    direction = call("adam_step_", table, None, torch.tensor([[3.0, -1.0]]), step, True)
    assert_is(direction, [[0.75, -0.5]])
    assert_is(table.weight, [[0.375, 1.0]])


def test_lars_returns_the_raw_ratio_the_used_one_and_the_clip(call):
    # ‖w‖/‖g‖ is 5 and 1, so the ratios are 0.5, which is clipped to 0.25, and 0.1.
    layers = [
        Layer(torch.tensor([3.0, 4.0]), torch.tensor([0.6, 0.8]), torch.zeros(2)),
        Layer(weight=torch.tensor([2.0]), grad=torch.tensor([2.0]), buffer=torch.ones(1)),
    ]
    step = LarsStep(2.0, 0.5, 0.0, 0.1, 0.0, 0.0, 0.25, False, False, True)
    assert_is(call("lars_step_", layers, step).float(), [[0.5, 0.25, 1], [0.1, 0.1, 0]])
    assert_is(torch.cat([layer.buffer for layer in layers]), [0.15, 0.2, 0.7])
    assert_is(torch.cat([layer.weight for layer in layers]), [2.7, 3.6, 0.6])


def test_merge_rows_sorts_and_sums():
    from trainstep.kernels.cpu import merge_rows

    values = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    ids, sums = merge_rows(torch.sparse_coo_tensor([[2, 0, 2]], values, check_invariants=True))
    assert (ids.tolist(), sums.tolist()) == ([0, 2], [[3, 4], [6, 8]])


@pytest.mark.parametrize("backend", TRITON, indirect=True)
def test_score_chunk_leaves_the_gradient_in_the_logits(call):
    # p = (1/4, 3/4) and, smoothed by a half, q = (3/4, 1/4). The upstream gradient is 2.
    logits = torch.tensor([[0.0, math.log(3)]])
    losses, grad = call("score_chunk_", logits, torch.tensor([0]), torch.tensor([2.0]), 0.5, True)
    assert_is(losses, [0.75 * math.log(4) + 0.25 * math.log(4 / 3)])
    assert_is(grad, [[-1.0, 1.0]])
    assert_is(logits, [[-1.0, 1.0]])
