"""Sparse Adam in one visit to each touched row: merge, moments, update and project."""

import math
from typing import NamedTuple

from trainstep.kernels.cpu.compiling import inlined
from trainstep.kernels.cpu.max_norm import project, through_the_cap
from trainstep.kernels.cpu.memory import Array, prefetch_row
from trainstep.kernels.cpu.merging import (
    Listings,
    sum_listings,
)
from trainstep.kernels.cpu.numbers import add_square, length, narrow, root_of, rounded, widen
from trainstep.kernels.directory import NO_KEY


class Arrays(NamedTuple):
    """A table's memory. What is not wanted is empty."""

    weight: Array
    m: Array
    v: Array
    visits: Array
    kept: Array  # the direction of each distinct row, for rate adaption


class Step(NamedTuple):
    """The options, as the numbers and flags that Numba can take."""

    lr: float
    beta1: float
    beta2: float
    blend: float  # 1 − β₁, or its negative to maximize
    eps: float
    weight_decay: float
    cap: float
    radius: float  # where a row beyond the cap is put
    reach: float  # the cap, less the room that random rounding needs
    t: float
    noise_key: int
    eps_corrected: bool
    rowwise: bool
    t_by_row: bool
    keep: bool
    hypergradient: bool


@inlined
def corrections(step: Step, t: float) -> tuple[float, float]:
    """The gain and the ε for which u = gain · m / (√v + ε)."""
    root = math.sqrt(1 - step.beta2**t)
    return root / (1 - step.beta1**t), step.eps * root if step.eps_corrected else step.eps


@inlined
def rowwise_moments(g: Array, m: Array, v: Array, eps: float, step: Step) -> float:
    """Update one row's moments, and return the number that m is to be divided by."""
    real, squares = g.dtype.type, 0.0  # a float64 constant would widen the whole loop
    for j in range(len(g)):
        m[j] = real(step.beta1) * m[j] + real(step.blend) * g[j]
        squares = add_square(squares, g[j])
    v[0] = step.beta2 * v[0] + (1 - step.beta2) / len(g) * squares
    return math.sqrt(v[0]) + eps


@inlined
def elementwise_moments(g: Array, m: Array, v: Array, eps: float, step: Step) -> None:
    """Update one row's moments, and write m / (√v + ε) over g."""
    real = g.dtype.type
    for j in range(len(g)):
        m[j] = real(step.beta1) * m[j] + real(step.blend) * g[j]
        v[j] = real(step.beta2) * v[j] + real(1 - step.beta2) * g[j] * g[j]
        g[j] = m[j] / (math.sqrt(v[j]) + real(eps))


@inlined
def round_at_random(w: Array, row: int, exact: Array, step: Step) -> float:
    """Store the row again, from within reach of the cap, and return its sum of squares."""
    norm, squares = length(exact), 0.0
    scale = exact.dtype.type(step.reach / norm if norm > step.reach else 1.0)
    for j in range(len(w)):
        w[j] = rounded(scale * exact[j], w, step.noise_key, row * len(w) + j)
        squares = add_square(squares, w[j])
    return squares


@inlined
def move_row(w: Array, row: int, factor: float, along: Array, exact: Array, step: Step) -> None:
    """Step by u = factor · along, and cap the row while it is still in the cache."""
    real, squares = exact.dtype.type, 0.0
    for j in range(len(w)):
        u = real(factor) * along[j]
        exact[j] = widen(w[j]) - real(step.lr) * (u + real(step.weight_decay) * widen(w[j]))
        w[j] = narrow(exact[j], w)
        squares = add_square(squares, w[j])
    if step.noise_key != NO_KEY:
        squares = round_at_random(w, row, exact, step)
    norm = root_of(squares, w)
    if norm > step.cap:
        project(w, exact, norm, step.radius)


@inlined
def move_and_keep(
    w: Array, row: int, factor: float, along: Array, exact: Array, step: Step, kept: Array
) -> None:
    """``move_row``, which also keeps the direction that rate adaption needs."""
    real = exact.dtype.type
    for j in range(len(kept)):
        kept[j] = real(factor) * along[j]
        if step.hypergradient:
            kept[j] += real(step.weight_decay) * widen(w[j])
    if step.lr:
        move_row(w, row, factor, along, exact, step)
        if step.hypergradient:
            through_the_cap(kept, exact, step.reach)


@inlined
def step_rows(
    table: Arrays, listed: Listings, step: Step, share: range, ahead: int, g: Array, exact: Array
) -> None:
    gain, eps = corrections(step, step.t)
    for k in share:
        row, coming = listed.rows[k], listed.rows[min(k + ahead, len(listed.rows) - 1)]
        if ahead:
            prefetch_row(table.weight, coming)
            prefetch_row(table.m, coming)
            prefetch_row(table.v, coming)
        if len(table.visits):
            table.visits[row] += 1
            if step.t_by_row:
                gain, eps = corrections(step, float(table.visits[row]))
        sum_listings(g, listed, k, ahead)
        m, v = table.m[row], table.v[row]
        if step.rowwise:
            factor, along = gain / rowwise_moments(g, m, v, eps, step), m
        else:
            elementwise_moments(g, m, v, eps, step)
            factor, along = gain, g
        move_and_keep(table.weight[row], row, factor, along, exact, step, table.kept[k])
