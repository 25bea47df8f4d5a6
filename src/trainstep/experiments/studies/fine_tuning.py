"""Which per-layer rates pay when DINOv2-small is fine-tuned on Fashion-MNIST.

Each method's options are tuned for the validation loss, with the first seed. A seed has its own
training pictures, test pictures and new head, which every method shares, so scores come in pairs.
It needs ``transformers``, and downloads the model from the Hugging Face Hub.
"""

import copy
import logging
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainstep.data.datasets.images import load_fashion_mnist
from trainstep.data.datasets.splits import Examples, Splits
from trainstep.experiments.benchmarks.fine_tuning import import_transformers
from trainstep.experiments.classifier import rise_and_fall, training_steps
from trainstep.experiments.records import load_records
from trainstep.experiments.registry import RunConfig
from trainstep.experiments.tuning import MOST_TRIALS, coordinate_search
from trainstep.optim import LAMB, layerwise_groups

log = logging.getLogger(__name__)
Options = dict[str, float]


class Size(NamedTuple):
    side: int  # of a picture, which the model cuts into patches of 14 pixels
    train: int
    validation: int
    test: int
    batch_size: int
    epochs: int


MODEL, SEEDS, CLASSES, WARMUP, CLIP = "facebook/dinov2-small", (0, 1, 2), 10, 0.15, 1.0
SIZES = {
    "tiny": Size(28, 8, 8, 2, 4, 1),
    "standard": Size(42, 800, 400, 1000, 16, 1),
    "large": Size(112, 4000, 2000, 3000, 32, 3),
}
FROZEN, HEAD_FIRST = "frozen body", "head first"
BOTH, ON_GRADIENTS = "head's rate and decay", "factors on gradients"
FIRST_OPTIONS: dict[str, Options] = {
    FROZEN: {"lr": 3e-3, "epochs": 16},
    "one rate": {"lr": 3e-5},
    "head's rate": {"lr": 3e-5, "head_lr": 3e-3},
    "decay by depth": {"lr": 3e-4, "decay": 0.7},
    BOTH: {"lr": 3e-4, "head_lr": 3e-3, "decay": 0.7},
    ON_GRADIENTS: {"lr": 3e-5},  # the best factors of BOTH
    HEAD_FIRST: {"lr": 1.5e-5},  # one rate, starting from the best head of FROZEN
    "LAMB": {"lr": 1e-3},
}
FACTORS = {"lr": 2.0, "head_lr": 3.0, "decay": 1.2, "epochs": 2.0}
LONGER_EPOCHS = 4


class Task(NamedTuple):
    body: nn.Module
    head: Callable[[int], nn.Module]  # makes a seed's
    data: list[Splits]  # for each seed
    size: Size


def run(config: RunConfig) -> dict[str, Any]:
    name = "tiny" if config.tiny else "standard" if config.brief else config.size
    task = _task(SIZES[name], config)
    # A frozen body's features never change, so they are computed once and replace the pictures.
    features = [splits.map(partial(_outputs, task.body)) for splits in task.data]
    frozen = task._replace(body=nn.Identity(), data=features)
    runs: dict[str, Any] = {}

    def trained_head(seed: int) -> nn.Module:
        return fine_tuned(frozen, seed, **runs[FROZEN]["best"]).get_submodule("head")

    def on_gradients(task: Task, seed: int, lr: float) -> nn.Module:
        return _with_factors_of(runs[BOTH]["best"], task, seed, lr, on_gradients=True)

    tasks = {FROZEN: frozen, HEAD_FIRST: task._replace(head=trained_head)}
    ways: dict[str, Any] = {ON_GRADIENTS: on_gradients, "LAMB": partial(fine_tuned, lamb=True)}
    for method, start in FIRST_OPTIONS.items():
        train = ways.get(method, fine_tuned)
        runs[method] = _tuned(method, tasks.get(method, task), train, start, config)
    return {"seeds": list(SEEDS), "model": MODEL, "size": name, **task.size._asdict(), "runs": runs}


def longer(config: RunConfig) -> dict[str, Any]:
    """The stored run's pictures and factors, for several passes. Only the rate is tuned again."""
    size = SIZES["tiny" if config.tiny else "standard"]._replace(epochs=LONGER_EPOCHS)
    task, stored, runs = _task(size, config), load_records("fine-tuning")[0]["figures"]["runs"], {}
    for method in ("one rate", "head's rate", "decay by depth"):
        best = stored[method]["best"]
        start = {"lr": best["lr"] / LONGER_EPOCHS}
        runs[method] = _tuned(method, task, partial(_with_factors_of, best), start, config)
    return {"seeds": list(SEEDS), "model": MODEL, **size._asdict(), "runs": runs}


def fine_tuned(
    task: Task,
    seed: int,
    lr: float,
    head_lr: float | None = None,
    decay: float = 1.0,
    epochs: float | None = None,
    *,
    lamb: bool = False,
    on_gradients: bool = False,
) -> nn.Module:
    """The gradient is clipped, and the rates rise and then fall to zero in straight lines."""
    model = nn.Sequential(OrderedDict(body=copy.deepcopy(task.body), head=task.head(seed)))
    groups = layerwise_groups(model, lr, {"head": (head_lr or lr) / lr}, depth_decay=decay)
    if on_gradients:
        for group in groups:
            for weight in group["params"]:
                weight.register_hook(partial(torch.mul, other=group["lr"] / lr))
            group["lr"] = lr
    examples, batch_size = task.data[seed].train, task.size.batch_size
    epochs = round(task.size.epochs if epochs is None else epochs)
    steps = max(epochs * examples.batch_count(batch_size), 1)
    schedule = rise_and_fall(steps, warmup=WARMUP * steps)

    def clip(*_: Any) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)

    optimizer = LAMB(groups) if lamb else torch.optim.Adam(groups, fused=True)
    optimizer.register_step_pre_hook(clip)
    list(training_steps(model, optimizer, examples, batch_size, epochs, schedule, seed))
    model.zero_grad()
    return model


def _with_factors_of(best: Options, task: Task, seed: int, lr: float, **more: bool) -> nn.Module:
    head_lr = lr * best.get("head_lr", best["lr"]) / best["lr"]
    return fine_tuned(task, seed, lr, head_lr, best.get("decay", 1.0), **more)


def _tuned(
    method: str, task: Task, train: Callable[..., nn.Module], start: Options, config: RunConfig
) -> dict[str, Any]:
    model = cache(partial(train, task))

    def score(seed: int, split: str, **options: float) -> dict[str, float]:
        name, examples = f"{method}, {seed}, {split}, {options}", getattr(task.data[seed], split)
        found = config.once(name, lambda: _score(model(seed, **options), examples))
        log.info("%s: %s", name, found)
        return found

    def error(**options: float) -> float:
        return score(SEEDS[0], "validation", **options)["loss"]

    moves = 0 if config.tiny else MOST_TRIALS
    best, trials = coordinate_search(error, start, FACTORS, most_moves=moves)
    return {"best": best, "trials": trials, "test": [score(s, "test", **best) for s in SEEDS]}


def _score(model: nn.Module, examples: Examples) -> dict[str, float]:
    logits, labels = _outputs(model, examples)
    accuracy = (logits.argmax(dim=1) == labels).float().mean().item()
    loss = F.cross_entropy(logits, labels).item()
    return {"accuracy": round(accuracy, 4), "loss": round(loss, 4)}


@torch.no_grad()
def _outputs(model: nn.Module, examples: Examples) -> Examples:
    return Examples(torch.cat([model(x) for x in examples.inputs.split(100)]), examples.targets)


class _Body(nn.Module):
    """From grey pictures to the features of DINOv2's class token."""

    def __init__(self, dino: nn.Module, side: int) -> None:
        super().__init__()
        self.dino, self.side = dino, side

    def forward(self, pictures: Tensor) -> Tensor:
        resized = F.interpolate(pictures, self.side, mode="bilinear")
        return self.dino(resized.expand(-1, 3, -1, -1)).pooler_output


def _task(size: Size, config: RunConfig) -> Task:
    library, pictures = import_transformers(), load_fashion_mnist()
    if config.tiny:  # nothing is downloaded
        shape = library.Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
        dino = library.Dinov2Model(shape)
    else:
        dino = library.Dinov2Model.from_pretrained(MODEL, dtype=torch.float32)

    def new_head(seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return nn.Linear(dino.config.hidden_size, CLASSES).to(config.device)

    def part(examples: Examples, count: int, number: int) -> Examples:
        return examples.select(torch.arange(number * count, (number + 1) * count))

    validation = part(pictures.validation, size.validation, 0)
    data = [
        Splits(part(pictures.train, size.train, s), validation, part(pictures.test, size.test, s))
        for s in SEEDS
    ]
    body = _Body(dino, size.side).to(config.device)
    return Task(body, new_head, [splits.to(config.device) for splits in data], size)
