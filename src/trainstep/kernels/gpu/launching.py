"""Starting a kernel on the GPU that holds its tensors."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

TYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}
VECTOR_BYTES = 16  # the widest load or store, whose address must be a multiple of it


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **named: Any) -> None:
    """Queue ``programs`` copies of the kernel on the device's current stream, without waiting."""
    if not programs:
        return
    # The interpreter computes with NumPy, which would warn of every overflow that we mean.
    on_gpu = device.type == "cuda"
    context: Any = torch.cuda.device(device.index) if on_gpu else np.errstate(all="ignore")
    with context:
        # Fused multiply-adds would round each variant of a kernel differently, and save no traffic.
        kernel[(programs,)](*arguments, **named, enable_fp_fusion=False)
