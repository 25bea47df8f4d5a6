"""Optimizers on the next-film task: their rules, limits on the rows, rounding and rates.

Every choice is made on the validation data with the first seed, and then tested with all three.
"""

import logging
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LinearLR

from trainstep.data.datasets.movielens import load_histories
from trainstep.experiments.film_rivals import Prodigy, RowwiseAdagrad, counting
from trainstep.experiments.next_film import (
    BATCH_SIZE,
    HELD_OUT,
    SEEDS,
    HalfTables,
    NextFilm,
    Task,
    film_steps,
    hit_rate,
    next_film_task,
    popularity_hit_rate,
    user_hits,
)
from trainstep.experiments.records import load_records
from trainstep.experiments.registry import RunConfig
from trainstep.experiments.tuning import MOST_TRIALS, compass_search, coordinate_search
from trainstep.optim import RowwiseAdam, SparseAdam

log = logging.getLogger(__name__)

CHECK_EVERY, PATIENCE, MOST_EPOCHS = 4, 16, 400  # in epochs
FACTORS = {"max_norm": 1.25, "weight_decay": 2.0, "lr": 2.0}  # between the values that are tried
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "Adam": partial(torch.optim.AdamW, weight_decay=0.0, fused=True),
    "SparseAdam": SparseAdam,
    "RowwiseAdam": RowwiseAdam,
    "no momentum": partial(RowwiseAdam, betas=(0.0, 0.999)),
    "row-wise Adagrad": RowwiseAdagrad,
    "bfloat16": HalfTables,
}
COUNTING = {"recency": 0.8, "nearness": 0.85, "backward": 0.5, "watched": 0.45, "candidate": 0.3}
COUNTING_FACTORS = {
    "recency": 1.1,
    "nearness": 1.1,
    "backward": 2,
    "watched": 1.4,
    "candidate": 1.4,
}

RATE_EPOCHS, RATE_EVERY, STARTS = 8, 8, (1e-6, 1e-3, 0.03, 1.0)
# Each way of setting the rate has one number to tune. Its search begins here: uncapped, and capped.
KNOBS = {
    "fixed rate": ("start", 0.015, 0.03),
    "linear decay": ("start", 0.03, 0.12),
    "hypergradient": ("alpha", 2.0, 2.0),
    "Prodigy": ("boost", 0.25, 1.0),
}


class Trial(NamedTuple):
    optimizer: str
    options: dict[str, Any]


UNLIMITED = [
    Trial("RowwiseAdam", {"lr": 0.004}),
    Trial("Adam", {"lr": 0.004}),
    Trial("SparseAdam", {"lr": 0.004}),
    Trial("row-wise Adagrad", {"lr": 0.06}),
]
LIMITED = [
    Trial("RowwiseAdam", {"lr": 0.016, "max_norm": 3.0}),
    Trial("SparseAdam", {"lr": 0.016, "max_norm": 3.0}),
    Trial("row-wise Adagrad", {"lr": 0.24, "max_norm": 3.0}),
    Trial("Adam", {"lr": 0.008, "weight_decay": 0.25}),
]


def sparse_optimizers(config: RunConfig) -> dict[str, Any]:
    """Four optimizers with early stopping alone, against popularity and counting."""
    study = _Study(config)
    counted = config.once("counting", partial(tuned_counting, study.task, 2 if config.tiny else 30))
    return study.figures(study.tuned("sparse-optimizers", UNLIMITED)) | {"counting": counted}


def row_limits(config: RunConfig) -> dict[str, Any]:
    """The lazy optimizers with a cap, and dense Adam with weight decay."""
    study = _Study(config)
    return study.figures(study.tuned("row-limits", LIMITED))


def row_limits_longer(config: RunConfig) -> dict[str, Any]:
    """Row-wise Adam and Adagrad as ``row-limits`` tuned them, but with no run ended early."""
    study, tuned = _Study(config, patience=MOST_EPOCHS), _stored_choices("row-limits")
    trials = [tuned["RowwiseAdam"], tuned["row-wise Adagrad"]]
    return study.figures([study.repeated(trial, []) for trial in trials])


def table_rounding(config: RunConfig) -> dict[str, Any]:
    """Tables in float32, and in bfloat16 rounded to the nearest number or at random."""
    study, trials = _Study(config), []
    tuned = _stored_choices("row-limits")["RowwiseAdam"].options
    for options in tuned, {"lr": 0.001}:  # long steps, and short ones
        trials.append(Trial("RowwiseAdam", options))
        trials += [Trial("bfloat16", options | {"rounding": r}) for r in ("nearest", "stochastic")]
    return study.figures([study.repeated(trial, []) for trial in trials])


def rate_adaption(config: RunConfig) -> dict[str, Any]:
    """Fixed, decaying and learned rates: each at its best, and from starts far from that."""
    study, epochs = _Study(config), 1 if config.tiny else RATE_EPOCHS
    runs = [study.rates(cap, method, epochs) for cap, method in product((None, 3.0), KNOBS)]
    return study.figures(runs) | {"epochs": epochs, "rate_every": RATE_EVERY}


def train(
    task: Task, trial: Trial, seed: int, every: int, most: int, patience: int = PATIENCE
) -> dict[str, Any]:
    """Stop early, and test the weights that validated best.

    A slow run gains less between two checks than their noise, so the patience grows with the run.
    """
    model = NextFilm(task, seed, sparse=trial.optimizer != "Adam")
    optimizer = OPTIMIZERS[trial.optimizer](model.parameters(), **trial.options)
    curve: list[float] = []
    for epoch, _ in enumerate(filter(None, film_steps(model, optimizer, task, most, seed)), 1):
        if epoch % every == 0:
            curve.append(round(hit_rate(model, task.validation), 4))
            best = every * (1 + curve.index(max(curve)))
            if best == epoch:
                kept = {name: value.clone() for name, value in model.state_dict().items()}
            elif epoch >= best + max(patience, best / 2):
                break
    model.load_state_dict(kept)
    log.info("%s, seed %d: %.4f at epoch %d", trial, seed, max(curve), best)
    hits = user_hits(model, task.test)
    return {"curve": curve, "epoch": best, "validation": max(curve), "hits": hits}


def train_at_rate(
    task: Task, epochs: int, cap: float | None, method: str, seed: int, start: float, **knob: float
) -> dict[str, Any]:
    """A run of a fixed length, with the rate that it used along the way."""
    model, rates = NextFilm(task, seed), []
    optimizer: Prodigy | RowwiseAdam
    if method == "Prodigy":
        optimizer = Prodigy(model.parameters(), start, knob["boost"], cap)
    else:
        learning: dict[str, Any] = (
            {"lr_adaption": method, "lr_alpha": knob["alpha"]} if knob else {}
        )
        optimizer = RowwiseAdam(model.parameters(), start, max_norm=cap, **learning)
    end = 0.0 if method in ("linear decay", "Prodigy") else 1.0
    scheduler = LinearLR(optimizer, 1.0, end, epochs * task.train.batch_count(BATCH_SIZE))
    for _ in film_steps(model, optimizer, task, epochs, seed):
        rates.append(float(f"{optimizer.effective_lrs()[0]:.3g}"))
        scheduler.step()
    validation, hits = round(hit_rate(model, task.validation), 4), user_hits(model, task.test)
    log.info("%s, cap %s, from %g, %s, seed %d: %.4f", method, cap, start, knob, seed, validation)
    return {"validation": validation, "hits": hits, "rates": rates[::RATE_EVERY]}


def tuned_counting(task: Task, trials: int) -> dict[str, Any]:
    def error(**options: float) -> float:
        return -hit_rate(counting(task, **options), task.validation)

    best = compass_search(error, COUNTING, COUNTING_FACTORS, trials)
    hits = user_hits(counting(task, **best), task.test)
    tested = _tested([{"validation": round(-error(**best), 4), "hits": hits}] * len(SEEDS))
    return {"options": best, "trials": trials} | tested


class _Study:
    """A rehearsal does not search, and a brief run takes the CPU's stored choice."""

    def __init__(self, config: RunConfig, patience: int = PATIENCE) -> None:
        self.config, self.patience = config, patience
        self.task = next_film_task(load_histories(), config.device)

    def outcome(self, trial: Trial, seed: int = SEEDS[0]) -> dict[str, Any]:
        epochs = (1, 1) if self.config.tiny else (CHECK_EVERY, MOST_EPOCHS)
        work = partial(train, self.task, trial, seed, *epochs, self.patience)
        return self.config.once(f"{trial}, seed {seed}", work)

    def tuned(self, name: str, starts: list[Trial]) -> list[dict[str, Any]]:
        """A run for each start, and then the first one's choice again, without its momentum."""
        if self.config.tiny:
            runs = [self.repeated(start, [start]) for start in starts]
        elif self.config.brief:
            stored = _stored_choices(name)
            runs = [self.repeated(stored[start.optimizer], []) for start in starts]
        else:
            runs = [self.searched(start) for start in starts]
        return [*runs, self.repeated(Trial("no momentum", runs[0]["options"]), [])]

    def searched(self, start: Trial) -> dict[str, Any]:
        tried = []

        def error(**options: float) -> float:
            tried.append(start._replace(options=options))
            return -self.outcome(tried[-1])["validation"]

        best, _ = coordinate_search(error, start.options, FACTORS)
        return self.repeated(start._replace(options=best), tried)

    def repeated(self, best: Trial, tried: list[Trial]) -> dict[str, Any]:
        sweep = [
            trial.options | {key: self.outcome(trial)[key] for key in ("validation", "epoch")}
            for trial in tried
        ]
        outcomes = [self.outcome(best, seed) for seed in SEEDS]
        return best._asdict() | _tested(outcomes) | {"sweep": sweep}

    def rates(self, cap: float | None, method: str, epochs: int) -> dict[str, Any]:
        knob, uncapped, capped = KNOBS[method]
        first = capped if cap else uncapped

        def outcome(value: float, seed: int = SEEDS[0], **changes: float) -> dict[str, Any]:
            options = {"start": STARTS[0], knob: value} | changes
            work = partial(train_at_rate, self.task, epochs, cap, method, seed, **options)
            return self.config.once(f"{cap}, {method}, {options}, seed {seed}", work)

        def error(value: float) -> float:
            return -outcome(value)["validation"]

        def tested(value: float) -> dict[str, Any]:
            found = _tested([outcome(value, seed) for seed in SEEDS])
            return {key: found[key] for key in ("validation", "test", "by_user")}

        moves = 0 if self.config.tiny or self.config.brief else MOST_TRIALS
        _, trials = coordinate_search(error, {"value": first}, {"value": 2.0}, most_moves=moves)
        errors = {trial["value"]: trial["error"] for trial in trials}
        best = min(errors, key=errors.__getitem__)
        starts: list[dict[str, Any]] = []
        for start in sorted({*STARTS, *(errors if knob == "start" else ())}):
            found = outcome(best, start=start)
            starts.append({"start": start, "validation": found["validation"]})
            starts[-1]["rates"] = [] if knob == "start" else found["rates"]
        sweep = [{"value": value, "validation": -errors[value]} for value in sorted(errors)]
        run: dict[str, Any] = {
            "cap": cap,
            "method": method,
            "knob": knob,
            "best": best,
            **tested(best),
        }
        untuned = {"untuned": tested(1.0)} if method == "Prodigy" else {}
        return {**run, "sweep": sweep, "starts": starts, **untuned}

    def figures(self, runs: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "seeds": list(SEEDS),
            "examples": len(self.task.train.targets),
            "epoch_steps": self.task.train.batch_count(BATCH_SIZE),
            "check_every": CHECK_EVERY,
            "popularity": {
                "validation": round(popularity_hit_rate(self.task, self.task.validation), 4),
                "test": round(popularity_hit_rate(self.task, self.task.test), 4),
            },
            "runs": runs,
        }


def _stored_choices(name: str) -> dict[str, Trial]:
    """By optimizer, what the CPU's recorded run was tuned to."""
    runs = load_records(name)[0]["figures"]["runs"]
    return {run["optimizer"]: Trial(run["optimizer"], run["options"]) for run in runs}


def _tested(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    """Each field as a list over the seeds, and each user's test hits summed over them."""
    lists = {key: [outcome[key] for outcome in outcomes] for key in outcomes[0]}
    hits = torch.tensor(lists.pop("hits"))
    test = [round(rate / HELD_OUT, 4) for rate in hits.double().mean(dim=1).tolist()]
    return lists | {"test": test, "by_user": "".join(f"{n:x}" for n in hits.sum(dim=0).tolist())}
