"""Test error on MovieLens of four optimizers, each with its rate and last epoch tuned."""

from functools import cache
from typing import Any

import torch

from trainstep.data.movielens import load_movielens
from trainstep.data.splits import Splits
from trainstep.experiments.recommender import SEEDS, Curves, fit
from trainstep.experiments.registry import Setting
from trainstep.experiments.tuning import descend
from trainstep.optim import RowwiseAdam, SparseAdam

# The class, whether its gradients are sparse, and the first rate to try.
RIVALS: dict[str, tuple[Any, bool, float]] = {
    "dense Adam": (torch.optim.Adam, False, 0.002),
    "SparseAdam": (SparseAdam, True, 0.002),
    "RowwiseAdam": (RowwiseAdam, True, 0.002),
    "Adagrad": (torch.optim.Adagrad, True, 0.032),
}


def tune(data: Splits, name: str, epochs: int) -> dict[str, Any]:
    kind, sparse, start = RIVALS[name]

    @cache
    def curves(lr: float, seed: int) -> Curves:
        return fit(data, lambda params: kind(params, lr=lr), epochs, seed, sparse=sparse)

    errors = descend(lambda lr: min(curves(lr, SEEDS[0]).validation), start)
    lr = min(errors, key=errors.__getitem__)
    runs = [curves(lr, seed) for seed in SEEDS]
    return {
        "optimizer": name,
        "lr": lr,
        "trials": len(errors),
        "best_epochs": [run.best_epoch + 1 for run in runs],
        "test": [run.test[run.best_epoch] for run in runs],
    }


def run(setting: Setting) -> dict[str, Any]:
    data, epochs = load_movielens().to(setting.device), 1 if setting.tiny else 24
    return {"seeds": list(SEEDS), "epochs": epochs, "runs": [tune(data, n, epochs) for n in RIVALS]}
