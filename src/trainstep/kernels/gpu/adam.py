"""Sparse Adam on a tile of whole rows at a time: moments, update and project."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from trainstep import rules
from trainstep.kernels.directory import NO_KEY
from trainstep.kernels.gpu import max_norm
from trainstep.kernels.gpu.launching import launch, power_of_two
from trainstep.kernels.gpu.max_norm import project, shorten, through_the_cap
from trainstep.kernels.gpu.merging import list_rows, load_sums, neighbours
from trainstep.kernels.gpu.numbers import rounded
from trainstep.kernels.layout import check_table, mark_changed
from trainstep.rules import AdamOptions, RowGradient, Rows, Table
from trainstep.rules.rows import rows_and_width

TILE, WARPS = 256, 1  # numbers that one program holds at a time, and its groups of 32 threads
WIDEST_ROW = 8192  # a wider one does not fit a program's registers


@triton.jit
def one_minus_power(log_beta: tl.tensor, t: tl.tensor) -> tl.tensor:
    """1 − βᵗ. Near βᵗ = 1 the subtraction would lose the digits that the series keeps."""
    z = t * log_beta
    series = tl.full(z.shape, 1.0, z.dtype)
    for k in tl.static_range(14 if z.dtype == tl.float64 else 7, 1, -1):
        series = 1 + z * series * (1 / k)
    return tl.where(z > -0.25, -z * series, 1 - tl.exp(z))


@triton.jit(do_not_specialize=["listings", "table_rows", "noise_key", "cap_squared"])
def step_rows(
    weight: tl.tensor, means: tl.tensor, squares: tl.tensor, visits: tl.tensor, kept: tl.tensor,
    ids: tl.tensor, order: tl.tensor, values: tl.tensor, sums: tl.tensor,
    listings: tl.int64, table_rows: tl.int64, noise_key: tl.int64,
    lr: tl.float64, weight_decay: tl.float64, eps: tl.float64,
    beta1: tl.float64, blend1: tl.float64, beta2: tl.float64, blend2: tl.float64,
    first: tl.float64, second: tl.float64,  # 1 − β₁ᵗ and 1 − β₂ᵗ; with T_BY_ROW, log β₁ and log β₂
    cap_limit: tl.float64, cap_squared: tl.int64, cap_radius: tl.float64, CAP_BITS: tl.constexpr,
    ROWWISE: tl.constexpr, EPS_CORRECTED: tl.constexpr, T_BY_ROW: tl.constexpr,
    CAPPED: tl.constexpr, RANDOM: tl.constexpr, ROOM: tl.constexpr, HYPERGRADIENT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = means.dtype.element_ty
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if ids is None:  # a dense gradient
        row, works = at, at < listings
    else:  # a lane works if its listing is the first of its id, and the id is inside the table
        row, is_first, is_last = neighbours(ids, at, listings)
        row, works = row.to(tl.int64), is_first & (row >= 0) & (row < table_rows)
    # Rows that start between two 128-bit boundaries move a number at a time. Moving their middles
    # wide and their ends singly is slower.
    column = tl.arange(0, BLOCK)[None, :]
    cell, inside = row[:, None] * WIDTH + column, works[:, None] & (column < WIDTH)

    # All the loads come first, so that their waits overlap.
    w = tl.load(weight + cell, inside, other=0.0).to(real)
    m = tl.load(means + cell, inside, other=0.0)
    v = tl.load(squares + row, works, 0.0) if ROWWISE else tl.load(squares + cell, inside, 0.0)
    if visits is not None:
        t = tl.load(visits + row, works, other=0) + 1
    if ids is None:
        g = tl.load(values + cell, inside, other=0.0).to(real)
    else:
        g = load_sums(order, values, sums, at, works, is_last, column, inside, WIDTH)
    tl.debug_barrier()  # several threads read each row's v and t, so none may write them yet

    m = tl.full((), beta1, real) * m + tl.full((), blend1, real) * g
    tl.store(means + cell, m, inside)
    square = tl.full((), blend2, real) * g * g
    if ROWWISE:
        v = tl.full((), beta2, real) * v + tl.sum(square * (1 / WIDTH), axis=1)
        tl.store(squares + row, v, works)
        v = v[:, None]
    else:
        v = tl.full((), beta2, real) * v + square
        tl.store(squares + cell, v, inside)
    c1, c2 = tl.full((), first, real), tl.full((), second, real)
    if visits is not None:
        tl.store(visits + row, t, works)
    if T_BY_ROW:
        c1, c2 = one_minus_power(c1, t.to(real))[:, None], one_minus_power(c2, t.to(real))[:, None]
    epsilon = tl.full((), eps, real) * (tl.sqrt(c2) if EPS_CORRECTED else 1.0)
    u = tl.where(inside, m * (tl.sqrt(c2) / c1 / (tl.sqrt(v) + epsilon)), 0.0)

    decayed, rate = u + tl.full((), weight_decay, real) * w, tl.full((), lr, real)
    exact = tl.where(rate == 0, w, w - rate * decayed)
    cap = tl.full((), cap_limit, real), cap_squared, tl.full((), cap_radius, real)
    aim = exact
    if CAPPED and RANDOM:
        aim, early_shrink = shorten(exact, cap[2] * ROOM, CAP_BITS)
    stored = rounded(aim, weight.dtype.element_ty, noise_key, cell, RANDOM)
    if CAPPED:
        stored, shrink = project(aim, stored, cap, CAP_BITS)
        if HYPERGRADIENT:
            decayed = through_the_cap(decayed, exact, early_shrink if RANDOM else shrink)
    tl.store(weight + cell, stored, inside)
    if kept is not None:
        listed = (at < listings)[:, None] & (column < WIDTH)
        tl.store((kept + at * WIDTH)[:, None] + column, decayed if HYPERGRADIENT else u, listed)


def tiling(width: int) -> dict[str, int]:
    block = power_of_two(width)
    return {
        "WIDTH": width,
        "BLOCK": block,
        "ROWS": min(max(TILE // block, 1), 64 * WARPS),
        "num_warps": min(max(WARPS, block // 256), 16),
    }


def bias_numbers(step: int, options: AdamOptions) -> list[float]:
    betas = map(float, options.betas)
    if options.bias_correction == "row":
        return [math.log(beta) if beta else -math.inf for beta in betas]
    return [1 - beta ** (step + 1) for beta in betas]


def step_table_(table: Table, grad: RowGradient, options: AdamOptions) -> list[Rows]:
    (rows, width), state = rows_and_width(table.weight), table.state
    cap, tile = float(options.cap), tiling(width)
    usual_cap = max_norm.SMALLEST_CAP < cap < max_norm.LARGEST_CAP or cap == math.inf
    if not (0 < width <= WIDEST_ROW and usual_cap):
        return rules.adam_step_([table], [grad], options)
    if grad.ids is None:
        count, ids, order, values, sums = rows, None, None, grad.values.contiguous(), None
    else:
        count = grad.ids.numel()
        ids, order, values, sums = list_rows(grad.ids, grad.values, rows, width)
    kept = state.exp_avg.new_empty(count, width) if options.lr_adaption else None
    (beta1, beta2), (first, second) = map(float, options.betas), bias_numbers(state.step, options)
    ball = max_norm.describe_cap(cap, table.weight.dtype, width)
    launch(
        step_rows, -(-count // tile["ROWS"]), values.device,
        table.weight, state.exp_avg, state.exp_avg_sq, state.row_steps, kept,
        ids, order, values, sums,
        listings=count, table_rows=rows,
        noise_key=NO_KEY if table.noise_key is None else table.noise_key,
        lr=float(options.lr), weight_decay=float(options.weight_decay), eps=float(options.eps),
        beta1=beta1, blend1=beta1 - 1 if options.maximize else 1 - beta1,
        beta2=beta2, blend2=1 - beta2, first=first, second=second,
        cap_limit=ball.limit, cap_squared=ball.squared_units, cap_radius=ball.radius,
        CAP_BITS=ball.bits,
        ROWWISE=options.rowwise,
        EPS_CORRECTED=options.eps_on == "corrected",
        T_BY_ROW=options.bias_correction == "row",
        CAPPED=cap < math.inf,
        RANDOM=table.rounds_at_random,
        ROOM=table.room,
        HYPERGRADIENT=options.lr_adaption == "hypergradient",
        **tile,
    )  # fmt: skip
    mark_changed(table)
    return [] if kept is None else [Rows(None if ids is None else ids.long(), kept)]


def adam_step_(
    tables: Sequence[Table], grads: Sequence[RowGradient], options: AdamOptions
) -> list[Rows]:
    """A row over ``WIDEST_ROW`` numbers wide, or an extreme cap, is left to the plain rule."""
    work = list(zip(tables, grads, strict=True))
    for table, grad in work:
        check_table(table, grad, options)
    return [rows for table, grad in work for rows in step_table_(table, grad, options)]
