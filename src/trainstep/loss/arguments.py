"""Checks and dtype rules for a loss that includes its output layer."""

from typing import Literal

import torch
from torch import Tensor

from trainstep.transfers import upload

Reduction = Literal["mean", "sum", "none"]


def check_loss_arguments(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    label_smoothing: float,
    reduction: str,
) -> None:
    if weight.dim() != 2 or hidden.dim() < 1 or hidden.size(-1) != weight.size(1):
        raise ValueError(
            "hidden must be (..., width) and weight (vocabulary, width), "
            f"got {tuple(hidden.shape)} and {tuple(weight.shape)}"
        )
    if target.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target must have hidden's leading shape {tuple(hidden.shape[:-1])}, "
            f"got {tuple(target.shape)}"
        )
    if target.is_floating_point() or target.dtype == torch.bool:
        raise TypeError(f"target must hold integer class indices, got {target.dtype}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape ({len(weight)},), got {tuple(bias.shape)}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")


def counted_classes(
    target: Tensor, vocab_size: int, ignore_index: int, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """The targets in a row, with class 0 in place of the ignored ones; and which ones count.

    Targets are checked where they are, which on a GPU costs a wait, and then go to ``device``.
    """
    classes = target.reshape(-1).long()
    counted = classes != ignore_index
    classes = torch.where(counted, classes, 0)
    outside = (classes < 0) | (classes >= vocab_size)
    if outside.any():
        raise IndexError(
            f"target {int(classes[outside][0])} is outside the vocabulary of {vocab_size} "
            f"and is not ignore_index ({ignore_index})"
        )
    device = device or target.device
    return upload(classes, device), upload(counted, device)


def compute_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype in which ``F.linear`` would multiply these here, autocast included."""
    dtypes = {tensor.dtype for tensor in (hidden, weight, bias) if tensor is not None}
    if torch.is_autocast_enabled(hidden.device.type) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(hidden.device.type)
    if len(dtypes) > 1 or not hidden.is_floating_point():
        found = ", ".join(sorted(map(str, dtypes)))
        raise TypeError(f"hidden, weight and bias must share one floating dtype, got {found}")
    return hidden.dtype
