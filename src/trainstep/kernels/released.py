"""The calling convention of version 0.1, kept for programs that use it. New code calls a rule's
own signature, through ``resolve``."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainstep import rules
from trainstep.kernels import choosing
from trainstep.rules.rows import rows_and_width


class Table(NamedTuple):
    """A parameter and its state, as contiguous tensors."""

    weight: Any
    m: Any
    v: Any
    visits: Any  # how many steps have touched each row, or None


class AdamStep(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_norm: float  # infinite for no limit
    t: float
    eps_corrected: bool
    rowwise: bool


class Layer(NamedTuple):
    weight: Tensor
    grad: Tensor
    buffer: Tensor | None


class LarsStep(NamedTuple):
    lr: float
    momentum: float
    weight_decay: float
    trust: float
    offset: float
    min_ratio: float
    max_ratio: float
    nesterov: bool
    larc: bool
    adapt: bool


class Backend(NamedTuple):
    name: str
    required: bool  # asked for by name, so there is no falling back

    def run(self, kernel: str, *arguments: Any) -> Any:
        """The kernel's result, or ``None`` if it does not compile and was not required."""
        package = import_module(choosing.PACKAGES[self.name])
        try:
            return getattr(package, kernel)(*arguments)
        except package.COMPILE_ERRORS as error:
            if self.required:
                raise
            choosing.warn_once(self.name, str(error))
            return None


def choose_backend(
    requested: str, tensors: Sequence[Tensor], obstacle: str | None = None
) -> Backend | None:
    """The back end for these tensors, or ``None`` for the plain code."""
    if choosing.resolve(rules.merge_rows, requested, tensors, lambda: obstacle) is rules.merge_rows:
        return None
    if requested == "auto":
        return Backend(choosing.AUTOMATIC[tensors[0].device.type], required=False)
    return Backend(requested, required=True)


@torch.no_grad()
def call_adam(
    kernel: Any, table: Table, grad: rules.RowGradient, step: AdamStep, keep_direction: bool
) -> Tensor:
    options = (rules.RowwiseAdamOptions if step.rowwise else rules.AdamOptions)(
        lr=step.lr,
        betas=(step.beta1, step.beta2),
        eps=step.eps,
        weight_decay=step.weight_decay,
        max_norm=step.max_norm if step.max_norm < math.inf else None,
        eps_on="corrected" if step.eps_corrected else "raw",
        bias_correction="global" if table.visits is None else "row",
        lr_adaption="caffe2" if keep_direction else None,  # the mode whose direction is u
    )
    state = rules.AdamState(int(step.t) - 1, table.m, table.v, table.visits)
    kept = kernel([rules.Table(table.weight, state)], [grad], options)
    return kept[0].values if kept else table.m.new_empty(0, rows_and_width(table.weight)[1])


def call_lars(kernel: Any, layers: Sequence[Layer], step: LarsStep) -> Tensor:
    momentum = {"momentum": 0.0, "nesterov": False} if layers[0].buffer is None else {}
    options = rules.LarsOptions.from_group(step._asdict() | momentum)
    typed = [rules.LarsLayer(layer.weight, layer.buffer) for layer in layers]
    raw, used, clipped = kernel(typed, [layer.grad for layer in layers], options)
    return torch.stack([raw, used, clipped.double()], dim=1)
