"""``LARS.step`` with momentum on ``nn.Transformer()``, against timm's, fused SGD and the floor."""

from functools import partial
from typing import Any

import torch
from torch import nn

from trainstep.experiments.bandwidth import against_the_floor
from trainstep.experiments.peers import timm_lars
from trainstep.experiments.registry import Setting
from trainstep.kernels.backends import AUTOMATIC
from trainstep.optim import LARS

SEED, ROUNDS = 0, 33
BYTES_A_WEIGHT = 4 * 5  # read w, g and the buffer; write w and the buffer


def parameters(setting: Setting) -> list[nn.Parameter]:
    sizes: dict[str, Any] = {"d_model": 16, "dim_feedforward": 8} if setting.tiny else {}
    weights = list(nn.Transformer(**sizes, batch_first=True).to(setting.device).parameters())
    for weight in weights:
        weight.grad = 0.01 * torch.randn_like(weight)
    return weights


def run(setting: Setting) -> dict[str, Any]:
    torch.manual_seed(SEED)
    kinds: dict[str, Any] = {
        "fused": partial(LARS, backend=AUTOMATIC[setting.device.type]),
        "plain": partial(LARS, backend="torch"),
        "timm Lars": timm_lars(),
        "fused SGD": partial(torch.optim.SGD, fused=True),
    }
    rivals = {
        name: kind(parameters(setting), lr=0.01, momentum=0.9, weight_decay=1e-4).step
        for name, kind in kinds.items()
        if kind
    }
    count = sum(weight.numel() for weight in parameters(setting))
    timed = against_the_floor(
        rivals, BYTES_A_WEIGHT * count, 1 if setting.tiny else ROUNDS, setting
    )
    return {"seeds": [SEED], "rounds": ROUNDS, "parameters": count} | timed
