"""What a learned rate needs from one step to the next. The rule is in ``rules.adaption``."""

import traceback
from collections.abc import Mapping

from torch import Tensor

from trainstep.optim.base import Group, State
from trainstep.rules.adaption import compare
from trainstep.rules.rows import Rows

ZERO_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


def is_built_by_zero() -> bool:
    """``ZeroRedundancyOptimizer`` leaves no mark on the optimizer that it makes for a rank."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return ZERO_MODULE in callers


def beside(weight: Tensor, ids: Tensor | None, values: Tensor) -> Rows:
    """Code that moves the state's tensors to another device will have missed those in a tuple."""
    return Rows(None if ids is None else ids.to(weight.device), values.to(weight.device))


def compare_with_last_moves(
    group: Group, states: Mapping[Tensor, State], grads: Mapping[Tensor, Rows]
) -> list[Tensor]:
    """For each tensor that has a gradient now, or moved in the last step, how the two compare."""
    found = []
    for weight in group["params"]:
        move = states.get(weight, {}).get("last_move")
        if move or weight in grads:
            found.append(compare(grads.get(weight), beside(weight, *move) if move else None))
    return found


def keep_moves(group: Group, states: Mapping[Tensor, State], moves: Mapping[Tensor, Rows]) -> None:
    """A tensor that skips this step has no move for the next.

    A move's size varies. As a tuple, ``torch.distributed.checkpoint`` stores it whole, where it
    would demand that a tensor fit the one already there.
    """
    for weight in group["params"]:
        if weight in moves:
            states[weight]["last_move"] = tuple(moves[weight])
        elif "last_move" in states.get(weight, ()):
            states[weight]["last_move"] = None
