"""A chunk of logits scored by cross-entropy with label smoothing.

With p = softmax(logits) and q the smoothed target, a token's loss is −Σ q·log p and the gradient
of its logits is p − q.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Scorer = Callable[[Tensor, Tensor, Tensor, float, bool], tuple[Tensor, Tensor]]


def smoothed_loss(log_probs: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """−Σ q·log p for each row, where q = (1 − ε)·one_hot(target) + ε/V."""
    loss = -log_probs.gather(1, target[:, None]).squeeze(1)
    if smoothing:  # skipped at 0, where a logit of -inf would give 0 × inf
        loss = (1 - smoothing) * loss - smoothing * log_probs.mean(dim=1)
    return loss


def logit_gradient_(log_probs: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """p − q for each row, written over ``log_probs``."""
    grad = log_probs.exp_().sub_(smoothing / log_probs.size(1))
    grad[torch.arange(len(target), device=target.device), target] -= 1 - smoothing
    return grad


def score_chunk_(
    logits: Tensor, target: Tensor, upstream: Tensor, smoothing: float, differentiate: bool
) -> tuple[Tensor, Tensor]:
    """Each row's loss and, if asked, the gradient of upstream·loss in place of the logits."""
    logits = logits.to(upstream.dtype)  # at least float32
    log_probs = torch.log_softmax(logits, dim=1, out=logits)
    losses = smoothed_loss(log_probs, target, smoothing)
    if differentiate:
        logit_gradient_(log_probs, target, smoothing).mul_(upstream[:, None])
    return losses, logits
