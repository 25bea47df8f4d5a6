"""The cap on a tile of rows, guaranteed without float64, which most cards compute slowly.

A float32 sum of squares can be too small, and let a long row pass. So each entry is counted in
whole *units*, rounded up, and the squares are added as 64-bit integers. That sum can only be too
large, and by much less than float32's precision.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from trainstep.kernels.gpu.numbers import length, narrow_toward_zero
from trainstep.rules.max_norm import margin

SMALLEST_CAP, LARGEST_CAP = 2.0**-80, 2.0**80  # beyond these, a unit would leave float32's range


class Cap(NamedTuple):
    limit: float  # for float64, the cap; otherwise, the units in a length of 1
    squared_units: int  # the cap's square, in units
    radius: float  # where a row beyond the cap is put
    bits: int  # an entry has at most 2^bits units, so that a row's squares fit 63 bits


@lru_cache(maxsize=64)
def describe_cap(cap: float, dtype: torch.dtype, width: int) -> Cap:
    bits = 31 - math.ceil(math.log2(max(width, 2)) / 2)
    if dtype == torch.float64 or cap == math.inf:
        return Cap(cap, 0, cap * margin(dtype, width), bits)
    fraction, exponent = math.frexp(cap)
    numerator, denominator = (fraction * 2**bits).as_integer_ratio()
    # Four roundings lie between the sum and a shortened entry. One is halved by the square root.
    shaved = cap * (1 - 3.6 * 2.0**-24)
    radius = np.float32(shaved)
    if float(radius) > shaved:
        radius = np.nextafter(radius, np.float32(0))
    return Cap(2.0 ** (bits - exponent), numerator**2 // denominator**2, float(radius), bits)


@triton.jit
def squared_units(scaled: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    size = tl.abs(scaled)
    units = tl.ceil(tl.where(size < 2.0**BITS, size, 2.0**BITS)).to(tl.int32).to(tl.int64)
    return tl.sum(units * units, axis=1)


@triton.jit
def shorten(exact: tl.tensor, radius: tl.tensor, BITS: tl.constexpr) -> tuple:
    """The rows, with none longer than ``radius``, and the factor that each was multiplied by."""
    if exact.dtype == tl.float64:
        shrink = radius / length(exact)
        shortened = exact * shrink[:, None]
    else:
        # To measure a row of any length, take its units from its largest entry's exponent.
        exponent = tl.max(tl.abs(exact), axis=1).to(tl.int32, bitcast=True) >> 23
        units = (tl.minimum(BITS + 253 - exponent, 254) << 23).to(tl.float32, bitcast=True)
        scaled = exact * units[:, None]
        norm = tl.sqrt_rn(squared_units(scaled, BITS).to(tl.float32))
        factor = tl.div_rn(tl.broadcast_to(radius, norm.shape), norm)
        shortened, shrink = scaled * factor[:, None], factor * units
    return tl.where((shrink < 1)[:, None], shortened, exact), tl.where(shrink < 1, shrink, 1.0)


@triton.jit
def project(exact: tl.tensor, stored: tl.tensor, cap: tl.tuple, BITS: tl.constexpr) -> tuple:
    """The rows to store, and for each the factor c/‖exact‖, or 1 if it is inside."""
    limit, cap_squared, radius = cap
    if exact.dtype == tl.float64:
        outside = length(exact) > limit
    else:
        outside = squared_units(stored.to(tl.float32) * limit, BITS) > cap_squared
    shortened, shrink = shorten(exact, radius, BITS)
    inside = narrow_toward_zero(shortened, stored.dtype)
    return tl.where(outside[:, None], inside, stored), tl.where(outside, shrink, 1.0)


@triton.jit
def through_the_cap(direction: tl.tensor, exact: tl.tensor, shrink: tl.tensor) -> tl.tensor:
    """For rows that were shortened, the part of ``direction`` along the surface, shrunk alike."""
    x = exact / tl.max(tl.abs(exact), axis=1)[:, None]  # so that its square cannot overflow
    outward = tl.sum(x * direction, axis=1) / tl.sum(x * x, axis=1)
    sideways = shrink[:, None] * (direction - x * outward[:, None])
    return tl.where((shrink < 1)[:, None], sideways, direction)
