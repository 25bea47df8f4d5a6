"""From the norms of each layer's blocks to its ratio, for LARS and for LAMB."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainstep.kernels.gpu.blocks import END_BLOCK, ENTRY, FIRST_BLOCK, Blocks
from trainstep.kernels.gpu.launching import launch
from trainstep.kernels.gpu.numbers import joined_length, length, load_norms
from trainstep.rules import LarsOptions, Ratios
from trainstep.rules.trust import TrustOptions


@triton.jit
def trust_ratios(
    directory: tl.tensor, squares: tl.tensor,
    raws: tl.tensor, used: tl.tensor, clips: tl.tensor, scales: tl.tensor,
    lr: tl.float64, trust: tl.float64, added: tl.float64,
    min_ratio: tl.float64, max_ratio: tl.float64, largest: tl.float64,
    LARS: tl.constexpr, LARC: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each layer. Its float64 work is for each block, not for each number."""
    layer = tl.program_id(0).to(tl.int64)
    entry = directory + layer * ENTRY
    block, end = tl.load(entry + FIRST_BLOCK), tl.load(entry + END_BLOCK)
    weight_norm, other_norm = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    while block < end:
        at = block + tl.arange(0, 512)
        weight_norm = joined_length(weight_norm, length(load_norms(squares + 4 * at, at < end)))
        other_norm = joined_length(other_norm, length(load_norms(squares + 4 * at + 2, at < end)))
        block += 512
    if LARS:
        raw = tl.full((), trust, tl.float64) / (other_norm / weight_norm + added)
        raw = tl.where((weight_norm == 0) & (other_norm == other_norm), 1.0, raw)
    else:
        either_is_zero = ((weight_norm == 0) | (other_norm == 0)) & (weight_norm + other_norm >= 0)
        raw = tl.where(either_is_zero, 1.0, weight_norm / other_norm)
    low, high = tl.full((), min_ratio, tl.float64), tl.full((), max_ratio, tl.float64)
    ratio = tl.where(raw < low, low, tl.where(raw > high, high, raw))  # NaN stays NaN
    clipped = (raw < low) | (raw > high)
    if LARC:
        rate = tl.full((), lr, tl.float64)
        clipped |= ratio > rate
        ratio = tl.where(ratio > rate, 1.0, ratio / rate)
    limit = tl.full((), largest, tl.float64)  # finite, so that zero stays zero
    tl.store(raws + layer, raw)
    tl.store(used + layer, ratio)
    tl.store(clips + layer, clipped)
    tl.store(scales + layer, tl.where(ratio > limit, limit, ratio).to(scales.dtype.element_ty))


def find_ratios(blocks: Blocks, squares: Tensor, options: TrustOptions) -> tuple[Ratios, Tensor]:
    """The layers' ratios, and the used ones again in the type of the update's arithmetic."""
    ratios = Ratios(
        raw=squares.new_empty(blocks.layers, dtype=torch.float64),
        used=squares.new_empty(blocks.layers, dtype=torch.float64),
        clipped=squares.new_empty(blocks.layers, dtype=torch.bool),
    )
    scales = squares.new_empty(blocks.layers)
    lars = options if isinstance(options, LarsOptions) else None
    launch(
        trust_ratios, blocks.layers, squares.device, blocks.directory, squares,
        raws=ratios.raw, used=ratios.used, clips=ratios.clipped, scales=scales,
        lr=float(options.lr),
        trust=float(lars.trust) if lars else 1.0,
        added=float(lars.weight_decay + lars.offset) if lars else 0.0,
        min_ratio=float(options.min_ratio),
        max_ratio=float(options.max_ratio),
        largest=torch.finfo(squares.dtype).max,
        LARS=lars is not None,
        LARC=bool(lars and lars.larc),
    )  # fmt: skip
    return ratios, scales
