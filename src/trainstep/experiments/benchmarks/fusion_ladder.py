"""From the plain row-wise Adam step to the Numba kernel, one change at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from trainstep.experiments.bandwidth import against_the_floor
from trainstep.experiments.benchmarks.adam_kernel import (
    CASES,
    MAX_NORM,
    ROUNDS,
    SEED,
    new_table,
    shrunk,
)
from trainstep.experiments.registry import Setting
from trainstep.experiments.sparse_workload import Case, Workload
from trainstep.kernels import Backend, Table, cpu
from trainstep.optim import RowwiseAdam
from trainstep.optim.fused import adam_rule, fused_merge, gradient_of
from trainstep.optim.sparse_adam import complete_state_

NUMBA = Backend("numba", required=True)


def rungs(table: nn.Parameter) -> dict[str, Callable[[], object]]:
    """Ways to take the same step, each with one more idea than the one before."""
    optimizer = RowwiseAdam([table], max_norm=MAX_NORM, backend="torch")
    group, state = optimizer.param_groups[0], optimizer.state[table]
    complete_state_(state, table, group, rowwise=True)

    @torch.no_grad()
    def radix_merge() -> None:
        optimizer.update_table(table, fused_merge(table, NUMBA), group["lr"], group, None)

    def kernel(merge_first: bool = False, **tuning: Any) -> None:
        grad = gradient_of(table)
        ids, values = (
            fused_merge(table, NUMBA) if merge_first else (grad._indices()[0], grad._values())
        )
        arrays = Table(table, state["exp_avg"], state["exp_avg_sq"], None)
        rule = adam_rule(state, group["lr"], group, rowwise=True)
        cpu.adam_step_(arrays, ids, values, rule, keep_direction=False, **tuning)
        state["step"] += 1

    return {
        "plain": optimizer.step,
        "compiled merge": radix_merge,
        "fused update": partial(kernel, merge_first=True, ahead=0, even=False),
        "merge inside": partial(kernel, ahead=0, even=False),
        "prefetching": partial(kernel, even=False),
        "even shares": kernel,
    }


def measure(case: Case, setting: Setting) -> dict[str, Any]:
    rounds = 1 if setting.tiny else ROUNDS
    table, workload = new_table(case, setting.device), Workload(case, rounds + 1, setting.device)
    rivals = {name: workload.stepper(table, step) for name, step in rungs(table).items()}
    return against_the_floor(rivals, workload.bytes_moved(), rounds, setting)


def run(setting: Setting) -> dict[str, Any]:
    torch.manual_seed(SEED)
    cases = {name: measure(shrunk(CASES[name], setting), setting) for name in ("uniform", "Zipf")}
    return {"seeds": [SEED], "rounds": ROUNDS, "cases": cases}
