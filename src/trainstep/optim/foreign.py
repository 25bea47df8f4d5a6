"""Options of ``torch.optim`` that a group may carry, and that would otherwise be ignored."""

from collections.abc import Mapping
from typing import Any

from trainstep.rules.options import StepOptions

# Each with the value at which it asks for nothing. "foreach" and "fused" change no result.
# torch.compile sets "capturable" in any optimizer, so it is the capture itself that is refused.
NEUTRAL: dict[str, Any] = {
    "adjust_lr_fn": None,
    "alpha": None,
    "amsgrad": False,
    "beta2_decay": None,
    "betas": None,
    "centered": False,
    "dampening": 0,
    "differentiable": False,
    "eps": None,
    "etas": None,
    "initial_accumulator_value": 0,
    "lambd": 0,
    "lr_decay": 0,
    "momentum": 0,
    "momentum_decay": 0,
    "nesterov": False,
    "ns_coefficients": None,
    "ns_steps": None,
    "rho": None,
    "step_sizes": None,
    "t0": None,
}


def refuse_foreign_options(group: Mapping[str, Any], options: StepOptions, algorithm: str) -> None:
    # Our Adams always decouple their decay, and LARS never does.
    decoupled = hasattr(options, "betas")
    if options.weight_decay and group.get("decoupled_weight_decay", decoupled) != decoupled:
        raise ValueError(f"{algorithm} has only decoupled_weight_decay={decoupled}")
    for name, value in group.items():
        if name in NEUTRAL and not hasattr(options, name) and value != NEUTRAL[name]:
            raise ValueError(f"{algorithm} has no option {name}, but a group sets it to {value!r}")
