"""The options that every rule has."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trainstep.rules.requirements import FLAG, INTEGER, NOT_NEGATIVE, one_of

BACKENDS = ("auto", "torch", "numba", "triton")
BACKEND, ROUNDING = one_of(*BACKENDS), one_of("nearest", "stochastic")


@dataclass(frozen=True)
class StepOptions:
    """Every optimizer takes these. Like all options, they may differ between groups.

    Args:
        maximize: Go up the gradient. Weight decay still pulls toward zero.
        rounding: How a ``bfloat16`` or ``float16`` weight takes its step. ``"nearest"`` loses any
            step below half the gap to the next number; ``"stochastic"`` is right on average.
        rounding_seed: With the step and a weight's place, it fixes the random rounding.
        backend: ``"numba"`` or ``"triton"`` for a fused kernel, ``"torch"`` for the plain rule, or
            ``"auto"`` for the device's kernel wherever it can serve.
    """

    lr: float | Tensor
    _: KW_ONLY
    weight_decay: float = 0.0
    maximize: bool = False
    rounding: str = "nearest"
    rounding_seed: int = 0
    backend: str = "auto"

    def __post_init__(self) -> None:
        if not (isinstance(self.lr, Tensor) and torch.compiler.is_compiling()):
            NOT_NEGATIVE.check(lr=self.lr)
        NOT_NEGATIVE.check(weight_decay=self.weight_decay)
        FLAG.check(maximize=self.maximize)
        ROUNDING.check(rounding=self.rounding)
        INTEGER.check(rounding_seed=self.rounding_seed)
        BACKEND.check(backend=self.backend)

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> Self:
        """The options in a parameter group. One that an older group lacks takes its default."""
        given = {name: group[name] for name in cls.__dataclass_fields__ if name in group}
        lr = given.get("lr")
        if isinstance(lr, Tensor) and lr.numel() == 1:
            # A compiled step keeps the tensor, so that a new rate needs no new graph.
            given["lr"] = lr.reshape(()) if torch.compiler.is_compiling() else lr.item()
        return cls(**given)


def descend(weight: Tensor, direction: Tensor, lr: float | Tensor) -> Tensor:
    """weight − lr·direction. A rate of 0 leaves the weight alone, even if the direction is NaN."""
    if isinstance(lr, Tensor):
        return torch.where(lr == 0, weight, weight - lr * direction)
    return weight.sub(direction, alpha=float(lr)) if lr else weight
