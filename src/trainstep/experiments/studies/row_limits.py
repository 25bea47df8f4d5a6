"""Overfitting on MovieLens with no limit on the rows, weight decay, and two kinds of max-norm."""

from functools import cache, partial
from typing import Any

from trainstep.data.movielens import load_movielens
from trainstep.data.splits import Splits
from trainstep.experiments.recommender import SEEDS, Curves, fit
from trainstep.experiments.registry import Setting
from trainstep.experiments.tuning import descend
from trainstep.optim import RowwiseAdam

LR = 0.01
# The option that sets the limit's strength, the first value to try, and the step between values.
LIMITS = {
    "no limit": (None, 0.0, 0.0),
    "weight decay": ("weight_decay", 0.5, 2.0),
    "max-norm": ("max_norm", 1.0, 1.25),
    "max-norm at lookup": ("lookup_norm", 1.0, 1.25),
}


def tune(data: Splits, name: str, epochs: int) -> dict[str, Any]:
    option, strength, factor = LIMITS[name]

    @cache
    def curves(value: float, seed: int) -> Curves:
        limit: dict[str, Any] = {option: value} if option else {}
        lookup_norm = limit.pop("lookup_norm", None)
        return fit(
            data, partial(RowwiseAdam, lr=LR, **limit), epochs, seed, lookup_norm=lookup_norm
        )

    if option:
        errors = descend(lambda value: curves(value, SEEDS[0]).validation[-1], strength, factor)
        strength = min(errors, key=errors.__getitem__)
    tests = [curves(strength, seed).test for seed in SEEDS]
    return {"limit": name, "strength": round(strength, 3) if option else None, "test": tests}


def run(setting: Setting) -> dict[str, Any]:
    data, epochs = load_movielens().to(setting.device), 1 if setting.tiny else 12
    return {"seeds": list(SEEDS), "lr": LR, "runs": [tune(data, name, epochs) for name in LIMITS]}
