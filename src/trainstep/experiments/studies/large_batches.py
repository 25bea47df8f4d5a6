"""What a ratio for each layer buys on Fashion-MNIST, against cheaper remedies tuned as hard.

Every method gets the same number of trials, each scored by the mean validation error of three
seeds. Its best options are then scored on the test split, with other seeds that all methods share.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.optim.swa_utils import update_bn

from trainstep.data.datasets.images import load_fashion_mnist
from trainstep.data.datasets.splits import Examples, Splits
from trainstep.experiments.classifier import (
    accuracy,
    convolutional_network,
    he_initialised,
    mlp,
    rise_and_fall,
    training_steps,
    unevenly_scaled,
)
from trainstep.experiments.registry import RunConfig
from trainstep.experiments.tuning import compass_search
from trainstep.optim import LAMB, LARS

log = logging.getLogger(__name__)

TRIALS, TUNING_SEEDS, TEST_SEEDS, TRUST = 15, range(3), range(3, 13), 0.01
Options = dict[str, float]
# Where each search starts. So that any multiple of an option is valid, a momentum μ is given as the
# mean age of its gradients, μ / (1 - μ), and the warm-up as rise, its length over the decay's.
# longest_step is lr times the clipping threshold, which alone matters once every step is clipped.
SHORT_RUN: dict[str, Options] = {
    "SGD": {"lr": 0.3, "age": 2.3, "rise": 0.15},
    "clipped SGD": {"lr": 0.8, "longest_step": 0.5, "age": 2.3, "rise": 0.15},
    "one ratio": {"lr": 3.0, "age": 2.3, "rise": 0.15},
    "LARS": {"lr": 6.0, "age": 1.5, "rise": 0.25},
    "clipped LARS": {"lr": 8.0, "max_ratio": 0.4, "min_ratio": 0.03, "age": 1.5, "rise": 0.25},
    "LARS on matrices": {"lr": 6.0, "vector_lr": 4.0, "age": 1.5, "rise": 0.08},
    "one ratio on matrices": {"lr": 6.0, "vector_lr": 4.0, "age": 1.5, "rise": 0.08},
    "Adam": {"lr": 0.02, "age": 2.3, "square_age": 9.0, "rise": 0.15},
    "LAMB": {"lr": 0.12, "age": 1.5, "square_age": 9.0, "rise": 0.15},
}
LONG_RUN: Options = {"lr": 0.3, "age": 4.0, "rise": 0.15}
PLAIN: dict[str, Options] = {
    "SGD": {"lr": 0.2, "age": 4.0, "rise": 0.3},
    "clipped SGD": {"lr": 0.4, "longest_step": 0.3, "age": 4.0, "rise": 0.3},
    "one ratio": {"lr": 1.6, "age": 4.0, "rise": 0.3},
    "LARS": {"lr": 2.0, "age": 4.0, "rise": 0.3},
    "Adam": {"lr": 0.015, "age": 4.0, "square_age": 20.0, "rise": 0.3},
    "LAMB": {"lr": 0.025, "age": 4.0, "square_age": 20.0, "rise": 0.3},
}
UNEVEN: dict[str, Options] = {
    "SGD": {"lr": 0.001},
    "clipped SGD": {"lr": 0.002, "longest_step": 0.03},
    "one ratio": {"lr": 0.015},
    "Adam": {"lr": 0.003},
}


@dataclass(frozen=True)
class Task:
    name: str
    data: Splits
    network: Callable[[], nn.Sequential]
    batch_size: int
    epochs: int = 1

    @property
    def steps(self) -> int:
        return self.epochs * self.data.train.batch_count(self.batch_size)


def run(config: RunConfig) -> dict[str, Any]:
    """A convolutional network with batch norm at a large batch, and SGD at a small one."""
    larger = config.size == "large" and not config.tiny
    width, batch_size, epochs = (64, 8192, 4) if larger else (16, 2048, 1)
    data = load_fashion_mnist().to(config.device) if larger else _halved_pictures(config.device)
    large = Task("large batch", data, partial(convolutional_network, width), batch_size, epochs)
    rows = [_tuned(large, method, start, config) for method, start in SHORT_RUN.items()]
    small = _tuned(replace(large, name="small batch", batch_size=256), "SGD", LONG_RUN, config)
    return _figures(rows, config) | {"size": config.size, "epochs": epochs, "small_batch": small}


def layer_scales(config: RunConfig) -> dict[str, Any]:
    """One fully connected network, as drawn and with its layers rescaled."""

    def network(k: float) -> nn.Sequential:
        model = he_initialised(mlp(14 * 14, 64, 64, 64, 64, 10))
        return unevenly_scaled(model, (1 / k, k, 1, k, 1 / k))

    plain = Task("plain", _halved_pictures(config.device), partial(network, 1), batch_size=512)
    uneven = replace(plain, name="uneven", network=partial(network, 16))
    rows: list[dict[str, Any]] = []
    for method, start in PLAIN.items():
        first = _tuned(plain, method, start, config)
        carried = _tested(replace(uneven, name="carried over"), method, first["best"], config)
        rows += first, carried, _tuned(uneven, method, start | UNEVEN.get(method, {}), config)
    return _figures(rows, config)


def _figures(rows: list[dict[str, Any]], config: RunConfig) -> dict[str, Any]:
    return {"seeds": list(_test_seeds(config)), "tuning_seeds": list(TUNING_SEEDS), "runs": rows}


def _test_seeds(config: RunConfig) -> range:
    return TEST_SEEDS[: 1 if config.tiny else 3 if config.brief else None]


def _tuned(task: Task, method: str, start: Options, config: RunConfig) -> dict[str, Any]:
    trials = []

    def validate(options: Options) -> float:
        models = (_trained(task, method, seed, **options)[0] for seed in TUNING_SEEDS)
        return round(1 - mean(accuracy(model, task.data.validation) for model in models), 5)

    def error(**options: float) -> float:
        found: float = config.once(f"{task.name}, {method}, {options}", partial(validate, options))
        trials.append(options | {"error": found})
        log.info("%s, %s: %s", task.name, method, trials[-1])
        return found

    factors = dict.fromkeys(start, 2.0) | {"lr": 1.5, "rise": 3.0, "square_age": 4.0}
    best = compass_search(
        error, start, factors, 1 if config.tiny else 3 if config.brief else TRIALS
    )
    return _tested(task, method, best, config) | {"trials": trials}


def _tested(task: Task, method: str, options: Options, config: RunConfig) -> dict[str, Any]:
    def score(seed: int) -> tuple[float, float]:
        model, clipped = _trained(task, method, seed, **options)
        return round(accuracy(model, task.data.test), 4), clipped

    name, seeds = f"{task.name}, {method}", _test_seeds(config)
    test, clipped = zip(*config.once(name, lambda: [score(seed) for seed in seeds]), strict=True)
    row = {"task": task.name, "batch_size": task.batch_size, "steps": task.steps, "method": method}
    return row | {"best": options, "test": list(test), "clipped": round(mean(clipped), 3)}


def _trained(
    task: Task, method: str, seed: int, rise: float, **options: float
) -> tuple[nn.Module, float]:
    """The model, and the share of LARS's ratios that were clipped."""
    torch.manual_seed(seed)
    steps, examples = task.steps, task.data.train
    model = task.network().to(examples.inputs.device)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    schedule, clipped = rise_and_fall(steps, warmup=steps * rise / (1 + rise)), []
    optimizer = _make_optimizer(list(model.parameters()), method, **options)
    for loss in training_steps(
        model, optimizer, examples, task.batch_size, task.epochs, schedule, seed
    ):
        if not loss.isfinite():
            break
        if isinstance(optimizer, LARS) and "max_ratio" in options:
            clipped += [ratio.clipped for ratio in optimizer.ratios().values()]
    # After so few steps, batch norm's running statistics lag far behind the weights.
    update_bn([examples.inputs[:2048]], model)
    return model.eval(), mean(clipped or [0])


def _make_optimizer(
    weights: list[nn.Parameter], method: str, lr: float, age: float, **options: Any
) -> torch.optim.Optimizer:
    momentum = age / (1 + age)
    if method in ("Adam", "LAMB"):
        betas = momentum, options["square_age"] / (1 + options["square_age"])
        if method == "LAMB":
            return LAMB(weights, lr, betas)
        return torch.optim.Adam(weights, lr, betas, fused=True)
    groups: list[dict[str, Any]] = [{"params": weights}]
    if method.endswith("on matrices"):
        vectors, weights = [w for w in weights if w.dim() == 1], [w for w in weights if w.dim() > 1]
        exempt = {"params": vectors, "lr": options.pop("vector_lr"), "adapt": False}
        groups = [{"params": weights}, exempt]
    if method == "clipped LARS":
        options["min_ratio"] = min(options["min_ratio"], options["max_ratio"])
    if "LARS" in method:
        return LARS(groups, lr, momentum, trust=TRUST, **options)

    def rescale_gradients(*_: Any) -> None:
        if method == "clipped SGD":
            clip_grad_norm_(weights, options["longest_step"] / lr)
        elif method.startswith("one ratio"):
            _scale_by_one_ratio_(weights)

    optimizer = torch.optim.SGD(groups, lr, momentum, fused=True)
    optimizer.register_step_pre_hook(rescale_gradients)
    return optimizer


@torch.no_grad()
def _scale_by_one_ratio_(weights: list[nn.Parameter]) -> None:
    """LARS's ratio, with all these weights taken as a single layer."""
    grads = [weight.grad for weight in weights if weight.grad is not None]
    ratio = TRUST * get_total_norm(weights) / get_total_norm(grads)
    for grad in grads:
        grad.mul_(ratio)


def _halved_pictures(device: torch.device) -> Splits:
    """At 14 by 14 pixels, a CPU can afford hundreds of runs."""
    data = load_fashion_mnist().to(device)
    return data.map(lambda split: Examples(F.avg_pool2d(split.inputs, 2), split.targets))
