"""The networks and the training loop of the experiments on per-layer rates."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from trainstep.data.datasets.splits import Examples


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers of these widths, with ReLU between them and PyTorch's initial weights."""
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def convolutional_network(width: int) -> nn.Sequential:
    """Eight convolutions, each with batch norm and ReLU, then the mean over the picture."""
    parts: list[nn.Module] = []
    channels = pairwise([1, width // 2, *[width] * 7])
    for (a, b), stride in zip(channels, (2, 2, 1, 1, 2, 1, 1, 1), strict=True):
        parts += nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU(inplace=True)
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), *mlp(width, 10))


def he_initialised(model: nn.Sequential) -> nn.Sequential:
    """Redraw the matrices so that the signal keeps its size through ReLU (arXiv:1502.01852)."""
    for weight in model.parameters():
        if weight.dim() > 1:
            nn.init.kaiming_normal_(weight)
    return model


@torch.no_grad()
def unevenly_scaled(model: nn.Sequential, factors: Sequence[float]) -> nn.Sequential:
    """Multiply each layer of an ``mlp`` by its factor, and its bias by the product so far.

    ReLU passes a positive factor through, so if the product of all is 1 the outputs are unchanged.
    """
    layers, so_far = [part for part in model if isinstance(part, nn.Linear)], 1.0
    for layer, factor in zip(layers, factors, strict=True):
        so_far *= factor
        layer.weight.mul_(factor)
        layer.bias.mul_(so_far)
    return model


def rise_and_fall(steps: int, warmup: float) -> Callable[[int], float]:
    """A schedule of two straight lines: up for ``warmup`` steps, and then down to zero.

    >>> list(map(rise_and_fall(6, warmup=2), range(7)))
    [0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0]
    """
    return lambda step: min((step + 1) / warmup, (steps - step) / (steps - warmup), 1.0)


def training_steps(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    examples: Examples,
    batch_size: int,
    epochs: int,
    schedule: Callable[[int], float] = lambda step: 1.0,
    seed: int = 0,
) -> Iterator[torch.Tensor]:
    """Train, and yield the loss after each step, with its gradients still in place."""
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for inputs, labels in examples.batches(batch_size, generator):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            yield loss.detach()
            scheduler.step()


@torch.no_grad()
def accuracy(model: nn.Module, examples: Examples) -> float:
    return (model(examples.inputs).argmax(dim=1) == examples.targets).float().mean().item()
