"""The rules, fused: Numba on the CPU, Triton on CUDA. Neither is imported until it is used.

Each kernel has its rule's name and signature, and ``resolve`` chooses among the three.
"""

from trainstep.kernels.choosing import resolve
from trainstep.kernels.released import AdamStep, Backend, LarsStep, Layer, Table, choose_backend
from trainstep.rules.options import BACKENDS

__all__ = [
    "BACKENDS",
    "AdamStep",
    "Backend",
    "LarsStep",
    "Layer",
    "Table",
    "choose_backend",
    "resolve",
]
