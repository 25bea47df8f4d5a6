"""What a step needs from ``torch.distributed``. With no process group, there is one rank."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainstep.errors import TrainstepError
from trainstep.transfers import upload

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank_device() -> torch.device:
    """Where this rank's collectives run: its GPU under NCCL, otherwise the CPU."""
    if dist.is_available() and dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def global_sum(value: Tensor | int) -> Tensor:
    """The sum of ``value`` over all ranks, outside autograd. Every rank must call it."""
    total = torch.as_tensor(value).detach().clone()
    if world_size() > 1:
        total = upload(total, rank_device())
        dist.all_reduce(total)
    return total


def data_parallel(module: nn.Module) -> nn.Module:
    """``module``, wrapped to average its gradients over the ranks if there are several."""
    return DistributedDataParallel(module) if world_size() > 1 else module


def gradient_sync(module: nn.Module, enabled: bool) -> AbstractContextManager[Any]:
    """With ``enabled=False``, gradients made inside stay on their rank until the next sync."""
    if isinstance(module, DistributedDataParallel) and not enabled:
        return module.no_sync()
    return nullcontext()


def on_first_rank(function: Callable[[], T]) -> T:
    """Call ``function`` on rank 0, and give every rank its result or its ``TrainstepError``."""
    if world_size() == 1:
        return function()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [function()]
        except TrainstepError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], TrainstepError):
        raise outcome[0]
    return outcome[0]
