"""LAMB as a PyTorch optimizer. The rule is in ``trainstep.rules.lamb``."""

from trainstep.kernels.layout import Operands
from trainstep.optim.base import State, constructor
from trainstep.optim.trust import TrustRatioOptimizer
from trainstep.rules.lamb import LambLayer, LambOptions, lamb_step_


class LAMB(TrustRatioOptimizer):
    """AdamW in which each tensor's step is the fraction ``lr`` of its own norm.

    A tensor that FSDP2 has sharded uses the norms of the whole. A tensor of zeros takes AdamW's
    step. Unlike timm's, it does not clip the gradient, and it adapts without weight decay too.

    >>> import torch
    >>> weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    >>> optimizer = LAMB([weight], lr=0.1)
    >>> weight.grad = torch.tensor([7.0, 0.0])
    >>> optimizer.step()
    >>> weight.data, round(optimizer.ratios()[weight].used, 3)
    (tensor([2.5000, 4.0000]), 5.0)
    """

    algorithm, shaped_like_weight = "LAMB", "exp_avg"
    options_type, rule = LambOptions, lamb_step_
    __init__ = constructor(LambOptions)

    def moment_names(self, options: LambOptions) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def counts_steps(self, options: LambOptions) -> bool:
        return True

    def make_layers(
        self, operands: Operands, states: list[State], keys: list[int | None]
    ) -> list[LambLayer]:
        (means, squares), steps = operands.moments, [state["step"] for state in states]
        return list(map(LambLayer, operands.weights, means, squares, steps, keys))
