"""The chunked loss with its fused softmax, against PyTorch's loss."""

import pytest
import torch
from torch.testing import assert_close

from tests.backends import TRITON
from tests.loss.test_chunked import plain, problem, with_gradients
from trainstep.loss import chunked_cross_entropy


@pytest.fixture(params=TRITON)
def device(request):
    return torch.device(request.param[1])


def fused(*inputs, **options):
    return chunked_cross_entropy(*inputs, chunk_size=4, backend="triton", **options)


@pytest.mark.parametrize("words", [1, 11, 4096, 33_001])
@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.1), ("none", 0.0), ("sum", 1.0)])
def test_equals_pytorch(words, reduction, smoothing, device):
    inputs = problem((7,), words, device=device)
    upstream = torch.randn((7,) if reduction == "none" else ()).double().to(device)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    results = [with_gradients(loss, inputs, upstream, **options) for loss in (fused, plain)]
    assert_close(*results, rtol=0, atol=1e-11)


def test_huge_logits_and_a_whole_block_of_banned_classes(device):
    hidden, weight, target, bias = problem((7,), 17_000, torch.float32, device)
    banned = torch.where(torch.arange(17_000, device=device) < 16_500, -torch.inf, bias)
    inputs = hidden * 1e4, weight, torch.where(target < 0, target, 16_999), banned
    assert_close(with_gradients(fused, inputs), with_gradients(plain, inputs), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("words", [11, 16])  # the first is padded
def test_half_precision(dtype, words, device):
    inputs = problem((20,), words, dtype=dtype, device=device)
    exact = [t.detach().double().requires_grad_() if t.is_floating_point() else t for t in inputs]
    results = (
        with_gradients(fused, inputs, label_smoothing=0.1),
        with_gradients(plain, exact, label_smoothing=0.1),
    )
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()
