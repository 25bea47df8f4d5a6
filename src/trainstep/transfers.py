"""Moving numbers to and from a GPU with as few waits as possible.

Python queues work for a GPU and runs ahead of it. An ordinary copy in either direction makes
Python wait until the queue is empty, and the GPU then idles until more work is queued.
"""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``, except that a copy from the CPU to a GPU joins the queue."""
    if not tensor.is_cpu or torch.device(device).type != "cuda":
        return tensor.to(device)
    # The GPU reads pinned memory in its own time, so give it a copy that nobody can change.
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def read_numbers(*scalars: Tensor) -> list[float]:
    """``float`` of each scalar, for one wait in all.

    >>> read_numbers(torch.tensor(0.5), torch.tensor(2**24 + 1))
    [0.5, 16777217.0]
    """
    device = next((scalar.device for scalar in scalars if not scalar.is_cpu), torch.device("cpu"))
    return torch.stack([upload(scalar, device).double() for scalar in scalars]).tolist()
