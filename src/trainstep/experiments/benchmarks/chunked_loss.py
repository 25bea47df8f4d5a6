"""Time and peak memory of the loss, forward and backward: plain, PyTorch's chunked, and ours."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainstep.devices import has_native_bfloat16
from trainstep.experiments.benchmarks import language_model_loss
from trainstep.experiments.benchmarks.loss_workload import (
    SEED,
    Loss,
    forward_and_backward,
    memory,
    problem,
)
from trainstep.experiments.registry import Setting
from trainstep.experiments.timing import interleaved_seconds, spread
from trainstep.loss import chunked_cross_entropy

SMOOTHING = 0.1
CHUNK_SIZES = (64, 256, 1024)


def plain_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target, label_smoothing=SMOOTHING)


def rival_losses() -> dict[tuple[str, int | None], Loss]:
    """By name and chunk size, where ``None`` is the default. Both chunked losses get the sweep."""
    rivals: dict[tuple[str, int | None], Loss] = {("plain", None): plain_loss}
    for size in (None, *CHUNK_SIZES):
        rivals["ours", size] = partial(
            chunked_cross_entropy, label_smoothing=SMOOTHING, chunk_size=size
        )
        if hasattr(F, "linear_cross_entropy"):  # new in torch 2.13; smoothing turns its chunks off
            chunking: Any = {"batch_chunk_size": size, "chunking_method": None} if size else {}
            options = torch.nn.LinearCrossEntropyOptions(**chunking)
            rivals["linear_cross_entropy", size] = partial(F.linear_cross_entropy, options=options)
    return rivals


def run(setting: Setting) -> dict[str, Any]:
    tokens, width, words, rounds = (32, 8, 50, 1) if setting.tiny else (4096, 512, 32_000, 5)
    inputs, losses = problem(tokens, width, words, setting.device), rival_losses()
    work = {str(key): partial(forward_and_backward, loss, inputs) for key, loss in losses.items()}
    seconds = interleaved_seconds(work, rounds, setting.device)
    rows = [
        {"loss": name, "chunk_size": size, "seconds": spread(seconds[str((name, size))])}
        | memory(loss, inputs)
        for (name, size), loss in losses.items()
    ]
    figures = {
        "seeds": [SEED],
        "tokens": tokens,
        "width": width,
        "words": words,
        "rounds": rounds,
        "rivals": rows,
        "ten_times_the_tokens": memory(
            losses["ours", None], problem(10 * tokens, width, words, setting.device)
        ),
    }
    if setting.size == "large" and has_native_bfloat16(setting.device):
        figures["language_model"] = language_model_loss.compare(setting)
    return figures
