"""Fixed, hypergradient and Caffe2 rates on MovieLens, from starts over four orders of magnitude."""

from functools import cache, partial
from statistics import mean
from typing import Any

from trainstep.data.movielens import load_movielens
from trainstep.data.splits import Splits
from trainstep.experiments.recommender import RATE_EVERY, SEEDS, Curves, fit
from trainstep.experiments.registry import Setting
from trainstep.experiments.tuning import descend
from trainstep.optim import RowwiseAdam

STARTS, MAX_NORM = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1), 1.0
FIRST_ALPHAS = {None: 0.0, "hypergradient": 0.1, "caffe2": 0.01}


def sweep(data: Splits, mode: str | None, epochs: int, tune: bool) -> list[dict[str, Any]]:
    """One α serves all the starts: the one with the lowest mean validation error over them."""

    @cache
    def curves(alpha: float, lr: float, seed: int) -> Curves:
        make = partial(RowwiseAdam, lr=lr, max_norm=MAX_NORM, lr_adaption=mode, lr_alpha=alpha)
        return fit(data, make, epochs, seed)

    def error(alpha: float) -> float:
        return mean(curves(alpha, lr, SEEDS[0]).validation[-1] for lr in STARTS)

    errors = descend(error, FIRST_ALPHAS[mode], 4) if mode and tune else {FIRST_ALPHAS[mode]: 0.0}
    tuned = min(errors, key=errors.__getitem__)
    # Tuning turns Caffe2's rule off, which shows nothing, so it is run at its usual α.
    alpha = FIRST_ALPHAS[mode] if mode == "caffe2" else tuned
    return [
        {
            "mode": mode or "fixed",
            "alpha": float(f"{alpha:.2g}"),
            "tuned_alpha": float(f"{tuned:.2g}") if tune else None,
            "start": lr,
            "test": [curves(alpha, lr, seed).test[-1] for seed in SEEDS],
            "rates": curves(alpha, lr, SEEDS[0]).rates,
        }
        for lr in STARTS
    ]


def run(setting: Setting) -> dict[str, Any]:
    data, epochs = load_movielens().to(setting.device), 1 if setting.tiny else 8
    return {
        "seeds": list(SEEDS),
        "epochs": epochs,
        "rate_every": RATE_EVERY,
        "runs": [
            row for mode in FIRST_ALPHAS for row in sweep(data, mode, epochs, not setting.brief)
        ],
    }
