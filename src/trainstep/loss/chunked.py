"""An output layer and its cross-entropy, computed a few tokens at a time.

With p = softmax(logits) and q the smoothed target, a token's loss is −Σ q·log p and the gradient
of its logits is p − q. Neither needs another token's logits, so each chunk of them is made, used
and freed before the next.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainstep.devices import has_native_bfloat16
from trainstep.kernels import resolve
from trainstep.loss.arguments import (
    Reduction,
    check_chunk_size,
    check_loss_arguments,
    compute_dtype,
    counted_classes,
)
from trainstep.loss.padding import padded, rows_to_add, scoring_only
from trainstep.precision import wide_dtype
from trainstep.rules.scoring import Scorer, logit_gradient_, score_chunk_, smoothed_loss

__all__ = ["chunked_cross_entropy", "logit_gradient_", "score_chunk_", "smoothed_loss"]


class Gradients(NamedTuple):
    """Buffers for the gradients of the inputs; ``None`` where one is not wanted."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where ``total`` may have more precision than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and has_native_bfloat16(total.device):  # it adds in float32 as it goes
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)


def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    upstream: Tensor,
    grads: Gradients,
    smoothing: float,
    chunk_size: int,
    score: Scorer = score_chunk_,
) -> Tensor:
    """Return each token's loss, and add the gradient of Σ upstream·loss to ``grads``."""
    losses, wanted = torch.empty_like(upstream), any(buffer is not None for buffer in grads)
    for start in range(0, len(hidden), chunk_size):
        rows = slice(start, start + chunk_size)
        h = hidden[rows].to(weight.dtype)
        losses[rows], grad = score(  # grad: (chunk, vocabulary)
            F.linear(h, weight, bias), target[rows], upstream[rows], smoothing, wanted
        )
        if grads.bias is not None:
            grads.bias.add_(grad.sum(dim=0, dtype=grads.bias.dtype))
        grad = grad.to(weight.dtype) if wanted else grad
        if grads.hidden is not None:
            grads.hidden[rows] = grad @ weight
        if grads.weight is not None:
            add_product_(grads.weight, grad.T, h)
        del grad  # or two chunks would be alive during the next product
    return losses


class Options(NamedTuple):
    smoothing: float
    chunk_size: int
    score: Scorer
    dtype: torch.dtype  # of the matrix products
    summed: bool
    early_gradients: bool


class Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    counted: Tensor  # False where the target is ignored


class Wanted(NamedTuple):
    """Which gradients to make."""

    hidden: bool = False
    weight: bool = False
    bias: bool = False


def run_sweep(
    inputs: Inputs, upstream: Tensor, wanted: Wanted, options: Options
) -> tuple[Tensor, Gradients]:
    """Allocate the wanted gradients and fill them, whatever autocast state the caller is in."""
    hidden, weight, bias, target, counted = inputs
    wide, score, words = wide_dtype(options.dtype), options.score, len(weight)
    weight, bias = weight.to(options.dtype), None if bias is None else bias.to(options.dtype)
    if extra := rows_to_add(weight, score):
        weight, bias = padded(weight, extra), None if bias is None else padded(bias, extra)
        score = scoring_only(words, score)
    grads = Gradients(
        torch.empty_like(hidden) if wanted.hidden else None,
        torch.zeros_like(weight, dtype=wide) if wanted.weight else None,
        torch.zeros_like(bias, dtype=wide) if bias is not None and wanted.bias else None,
    )
    upstream = torch.where(counted, upstream.to(wide), 0)
    smoothing, chunk_size = options.smoothing, options.chunk_size
    with torch.autocast(hidden.device.type, enabled=False):
        losses = sweep(hidden, weight, bias, target, upstream, grads, smoothing, chunk_size, score)
    if extra:
        by_word = (None if grad is None else grad[:words] for grad in (grads.weight, grads.bias))
        grads = Gradients(grads.hidden, *by_word)
    return torch.where(counted, losses, 0), grads


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        counted: Tensor,
        options: Options,
    ) -> Tensor:
        inputs = Inputs(hidden, weight, bias, target, counted)
        ctx.save_for_backward(*inputs)
        ctx.options, ctx.wanted = options, Wanted(*ctx.needs_input_grad[:3])
        # A sum's upstream gradient is one number, so make the gradients now and scale them later.
        wanted_now = ctx.wanted if options.early_gradients else Wanted()
        losses, grads = run_sweep(inputs, hidden.new_ones(()), wanted_now, options)
        ctx.grads = grads if options.early_gradients else None
        return losses.sum() if options.summed else losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = Inputs(*ctx.saved_tensors)
        grads, ctx.grads = ctx.grads, None  # given away, not copied; a second backward recomputes
        if grads is None:
            _, grads = run_sweep(inputs, upstream, ctx.wanted, ctx.options)
        else:
            grads = [None if grad is None else grad.mul_(upstream) for grad in grads]
        return *grads, None, None, None


def default_chunk_size(vocab_size: int, device: torch.device) -> int:
    """Enough rows to pay for reading the weight, and enough logits to pay for each call."""
    if device.type == "cpu":
        return max(256, 2**20 // vocab_size)
    return 256 * max(4, 2**18 // vocab_size)  # whole tiles for the GPU's matrix products


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    chunk_size: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """``F.cross_entropy(F.linear(hidden, weight, bias), target)`` without holding all the logits.

    It differs from PyTorch in three ways. The mean over no tokens is 0, not NaN. Half-precision
    inputs give a float32 loss. There is no second derivative.

    Args:
        hidden: (..., width), with any leading shape.
        weight: (vocabulary, width), as in ``nn.Linear``.
        target: Class indices, with the leading shape of ``hidden``. They may stay on the CPU,
            where checking them does not wait for the GPU.
        bias: (vocabulary,), or ``None``.
        label_smoothing: The share of the target spread evenly over all classes.
        ignore_index: A target with this value adds nothing to the loss or its gradients.
        reduction: ``"mean"`` over the targets not ignored, ``"sum"``, or ``"none"``.
        chunk_size: Tokens whose logits exist at one time. ``None`` chooses by size and device.
        backend: ``"triton"`` fuses the softmax and its gradient, and ``"torch"`` does not.
            ``"auto"`` fuses them on CUDA.

    >>> hidden, weight = torch.ones(7, 2), torch.zeros(4, 2)
    >>> chunked_cross_entropy(hidden, weight, torch.zeros(7, dtype=torch.long), chunk_size=3)
    tensor(1.3863)
    """
    check_loss_arguments(hidden, weight, target, bias, label_smoothing, reduction)
    check_chunk_size(chunk_size)
    if backend not in ("auto", "torch", "triton"):
        raise ValueError(
            f"this loss's backend must be 'auto', 'torch' or 'triton', got {backend!r}"
        )
    classes, counted = counted_classes(target, len(weight), ignore_index, hidden.device)
    # On a CPU the matrix products take nearly all the time, so there is no kernel for it.
    backend = "torch" if backend == "auto" and not hidden.is_cuda else backend
    score = resolve(score_chunk_, backend, [hidden, weight, classes])

    dtype, summed = compute_dtype(hidden, weight, bias), reduction != "none"
    # float16 must wait for the loss scale, which arrives with the upstream gradient.
    early = summed and torch.is_grad_enabled() and dtype != torch.float16
    chunk_size = chunk_size or default_chunk_size(len(weight), hidden.device)
    options = Options(label_smoothing, chunk_size, score, dtype, summed, early)
    rows = hidden.reshape(len(classes), hidden.size(-1))
    loss = ChunkedLoss.apply(rows, weight, bias, classes, counted, options)
    if reduction == "mean":
        return loss / counted.sum().clamp(min=1)
    return loss if summed else loss.view(target.shape)
