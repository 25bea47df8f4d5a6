"""Options of ``torch.optim`` that a group may carry, and that would otherwise be ignored."""

from collections.abc import Mapping
from typing import Any

import torch

from trainstep.rules.options import StepOptions

# Each with the value at which it asks for nothing. "foreach" and "fused" change no result.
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


def is_capturing() -> bool:
    in_use = not torch.compiler.is_compiling() and torch.cuda.is_initialized()
    return in_use and torch.cuda.is_current_stream_capturing()


def refuse_foreign_options(group: Mapping[str, Any], options: StepOptions, algorithm: str) -> None:
    # torch.compile sets this flag in any optimizer's groups, so it is refused only when it is used.
    if group.get("capturable") and is_capturing():
        raise ValueError(f"{algorithm} is not capturable: take its step outside the CUDA graph")
    # Our Adams always decouple their decay, and LARS never does.
    decoupled = hasattr(options, "betas")
    if options.weight_decay and group.get("decoupled_weight_decay", decoupled) != decoupled:
        raise ValueError(f"{algorithm} has only decoupled_weight_decay={decoupled}")
    for name, value in group.items():
        if name in NEUTRAL and not hasattr(options, name) and value != NEUTRAL[name]:
            raise ValueError(f"{algorithm} has no option {name}, but a group sets it to {value!r}")
