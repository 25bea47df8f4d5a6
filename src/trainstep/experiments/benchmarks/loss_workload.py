"""The inputs on which the losses are timed, and the work that each one does."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from trainstep.experiments.memory import peak_bytes

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
SEED = 0


def problem(
    tokens: int, width: int, words: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, ...]:
    """The hidden states, the output layer's weight, and the targets."""
    torch.manual_seed(SEED)
    hidden = torch.randn(tokens, width, device=device).to(dtype).requires_grad_()
    weight = (torch.randn(words, width, device=device) / width**0.5).to(dtype).requires_grad_()
    return hidden, weight, torch.randint(words, (tokens,), device=device)


def forward_and_backward(loss: Loss, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The loss, and then its gradients for the hidden states and the weight."""
    value = loss(*inputs)
    return value.detach(), *torch.autograd.grad(value, inputs[:2])


def memory(loss: Loss, inputs: tuple[Tensor, ...]) -> dict[str, int]:
    peak = peak_bytes(partial(forward_and_backward, loss, inputs), inputs[0].device)
    return {"peak_bytes": peak, "gradient_bytes": inputs[0].nbytes + inputs[1].nbytes}
