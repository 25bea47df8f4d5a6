"""Tuning, for our methods and their rivals alike: until it is done, or on an equal budget."""

import math
from collections.abc import Callable, Mapping

MOST_TRIALS = 12  # for each option


def coordinate_search(
    error: Callable[..., float],
    start: Mapping[str, float],
    factors: Mapping[str, float],
    *,
    most_moves: int = MOST_TRIALS,
) -> tuple[dict[str, float], list[dict[str, float]]]:
    """Multiply or divide one option at a time by its factor, until no such change helps.

    It moves an option at most ``most_moves`` times before it turns to the next. Returns the best
    options, and every trial's options with its ``"error"``. The best has a tried neighbour on both
    sides of every option, unless the search ran out of trials.

    >>> def bowl(lr, clip):
    ...     return abs(lr - 4) + abs(clip - 1)
    >>> coordinate_search(bowl, {"lr": 1.0, "clip": 9.0}, {"lr": 2, "clip": 3})[0]
    {'lr': 4.0, 'clip': 1.0}
    """
    names = [name for name in factors if name in start]
    errors: dict[tuple[int, ...], float] = {}

    def options(powers: tuple[int, ...]) -> dict[str, float]:
        pairs = zip(names, powers, strict=True)
        return {**start} | {name: start[name] * factors[name] ** power for name, power in pairs}

    def error_at(powers: tuple[int, ...]) -> float:
        if powers not in errors:
            errors[powers] = _comparable(error(**options(powers)))
        return errors[powers]

    best, before = (0,) * len(names), None
    error_at(best)
    while best != before and len(errors) < MOST_TRIALS * len(names):
        before = best
        for axis in range(len(names)):
            for _ in range(most_moves):
                line = [(*best[:axis], best[axis] + move, *best[axis + 1 :]) for move in (0, -1, 1)]
                best = min(line, key=error_at)
    return options(best), [options(powers) | {"error": found} for powers, found in errors.items()]


def compass_search(
    error: Callable[..., float],
    start: Mapping[str, float],
    factors: Mapping[str, float],
    trials: int,
) -> dict[str, float]:
    """The best options after exactly ``trials`` calls of ``error``, so that rivals get equal work.

    Each trial multiplies or divides one option of the best so far by its factor. A move that helps
    is repeated, and one that fails goes to the back of the queue. When none helps, all are halved.

    >>> compass_search(lambda lr: abs(lr - 8), {"lr": 1.0}, {"lr": 4}, trials=5)
    {'lr': 8.0}
    """

    def options(powers: dict[str, float]) -> dict[str, float]:
        return {name: float(f"{start[name] * factors[name] ** powers[name]:.3g}") for name in start}

    best, stride = dict.fromkeys(start, 0.0), 1.0
    tried, lowest = [best], _comparable(error(**options(best)))
    moves = [(name, sign) for name in start for sign in (1, -1)]
    while len(tried) < trials:
        for name, sign in moves:
            if (point := best | {name: best[name] + sign * stride}) not in tried:
                break
        else:
            stride /= 2
            continue
        tried.append(point)
        moves.remove((name, sign))
        if (found := error(**options(point))) < lowest:
            best, lowest = point, found
        moves.insert(0 if best is point else len(moves), (name, sign))
    return options(best)


def _comparable(error: float) -> float:
    """A diverged trial must lose to every other, and nothing is less than NaN."""
    return error if math.isfinite(error) else math.inf
