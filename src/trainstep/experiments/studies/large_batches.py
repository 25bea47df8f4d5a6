"""Fashion-MNIST accuracy against batch size, at equal epochs: SGD, LARS and clipped LARS.

Each method has two variants. For each, the rate is tuned on the validation split with the first
seed; the better is then repeated with the other seeds and scored on the test split.
"""

import logging
import math
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from trainstep.data.images import load_fashion_mnist
from trainstep.data.splits import Splits
from trainstep.experiments.classifier import accuracy, convolutional_network, mlp, training_steps
from trainstep.experiments.registry import Setting
from trainstep.experiments.tuning import descend
from trainstep.optim import LARS, layerwise_groups

log = logging.getLogger(__name__)

SEEDS, MOMENTUM, WEIGHT_DECAY, TRUST = (0, 1, 2), 0.9, 1e-4, 0.01
WIDTHS = (784, 64, 64, 64, 64, 10)
NETWORKS = {"standard": "fully connected", "large": "convolutional"}  # by the setting's size
# warmup is a share of the run. Clipped LARS spends its second variant on the bounds.
VARIANTS: dict[str, list[dict[str, Any]]] = {
    "SGD": [{"warmup": 0.1}, {"warmup": 0.4}],
    "LARS": [{"warmup": 0.1}, {"warmup": 0.4}],
    "clipped LARS": [
        {"warmup": 0.1, "min_ratio": 0.02, "max_ratio": 0.5},
        {"warmup": 0.1, "min_ratio": 0.0, "max_ratio": 0.1},
    ],
}
FIRST_RATES = {"SGD": 0.1, "LARS": 0.4, "clipped LARS": 0.4}


def make_optimizer(model: nn.Module, method: str, lr: float, **clips: Any) -> torch.optim.Optimizer:
    """Both decay the same weights. LARS adapts the biases too, so that one rate suits all."""
    groups = layerwise_groups(model, lr, exempt_biases_and_norms=True)
    shared: dict[str, Any] = {"lr": lr, "momentum": MOMENTUM, "weight_decay": WEIGHT_DECAY}
    if method == "SGD":
        return torch.optim.SGD(groups, **shared)
    return LARS([group | {"adapt": True} for group in groups], trust=TRUST, **shared | clips)


def trial(
    data: Splits,
    network: str,
    epochs: int,
    batch_size: int,
    method: str,
    variant: int,
    lr: float,
    seed: int,
) -> tuple[float, float]:
    """Validation and test accuracy. The rate rises, and then falls to zero, in straight lines."""
    torch.manual_seed(seed)
    device, options = data.train.inputs.device, dict(VARIANTS[method][variant])
    model = (convolutional_network() if network == "convolutional" else mlp(*WIDTHS)).to(device)
    for weight in (p for p in model.parameters() if p.dim() > 1):
        nn.init.kaiming_normal_(weight)  # PyTorch's smaller default would handicap SGD
    steps = epochs * data.train.batch_count(batch_size)
    warmup = options.pop("warmup") * steps

    def schedule(step: int) -> float:
        return min((step + 1) / warmup, (steps - step) / (steps - warmup), 1.0)

    optimizer = make_optimizer(model, method, lr, **options)
    losses = training_steps(model, optimizer, data.train, batch_size, epochs, schedule, seed)
    if not all(math.isfinite(loss) for loss in losses):
        return 0.0, 0.0
    return round(accuracy(model, data.validation), 4), round(accuracy(model, data.test), 4)


def tune(
    data: Splits, network: str, epochs: int, batch_size: int, method: str, start: float
) -> dict[str, Any]:
    scores = cache(partial(trial, data, network, epochs, batch_size, method))

    def error(variant: int, lr: float) -> float:
        return 1 - scores(variant, lr, SEEDS[0])[0]

    errors: dict[tuple[int, float], float] = {}
    for variant in range(len(VARIANTS[method])):
        errors |= {(variant, lr): e for lr, e in descend(partial(error, variant), start).items()}
        chosen, start = min(errors, key=errors.__getitem__)
    row = {"batch_size": batch_size, "method": method, "lr": start, **VARIANTS[method][chosen]}
    row |= {"trials": len(errors), "test": [scores(chosen, start, seed)[1] for seed in SEEDS]}
    log.info("%s", row)
    return row


def run(setting: Setting) -> dict[str, Any]:
    data, rows, starts = load_fashion_mnist().to(setting.device), [], dict(FIRST_RATES)
    epochs, batch_sizes = (1, [128]) if setting.tiny else (8, [128, 512, 2048, 8192])
    network = NETWORKS[setting.size]
    for batch_size in reversed(batch_sizes[-2:] if setting.brief else batch_sizes):
        for method in VARIANTS:
            rows.append(tune(data, network, epochs, batch_size, method, starts[method]))
            starts[method] = rows[-1]["lr"]
    return {
        "seeds": list(SEEDS),
        "size": setting.size,
        "network": network,
        "epochs": epochs,
        "trust": TRUST,
        "runs": rows,
    }
