"""Bringing numbers to Python, with one wait for each GPU however many tensors hold them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def read_together(vectors: Sequence[Tensor]) -> list[list[float]]:
    """Each vector as a list. Integers are exact up to 2⁵³."""
    on_device: dict[torch.device, list[Tensor]] = {}
    for vector in vectors:
        on_device.setdefault(vector.device, []).append(vector)
    numbers = {device: iter(torch.cat(some).tolist()) for device, some in on_device.items()}
    return [[next(numbers[vector.device]) for _ in range(len(vector))] for vector in vectors]
