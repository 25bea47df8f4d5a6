"""Tensors as arrays, and asking for memory before it is needed."""

import math
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from trainstep.kernels.cpu.compiling import inlined, kernel
from trainstep.kernels.layout import check_size

Array = np.ndarray
CACHE_LINE = 64
PREFETCH_BYTES = 1024  # of a longer row, the processor will fetch the rest by itself
# NumPy has no bfloat16, so its bits travel as uint16.
TYPE_CODES = {torch.float32: "f4", torch.float64: "f8", torch.bfloat16: "u2", torch.int64: "i8"}


def as_array(tensor: Tensor, *shape: int) -> Array:
    """A dense tensor's own memory. ``Tensor.numpy`` would stop it from ever being resized."""
    check_size(tensor, math.prod(shape))
    code = "=" + TYPE_CODES[tensor.dtype]
    if not tensor.numel():
        return np.empty(shape, code)
    layout = {"data": (tensor.data_ptr(), False), "shape": shape, "typestr": code, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=tensor))


@cache
def like(dtype: torch.dtype) -> Array:
    """An empty array, which tells a kernel what kind of number lies at an address."""
    return np.empty(0, TYPE_CODES[dtype])


@kernel
def spare_row(table: Array) -> Array:
    """Room for one row, starting on a cache line, so that no vector of it straddles two."""
    room = np.empty(table.shape[1] + CACHE_LINE, table.dtype)
    skipped = (-np.intp(room.ctypes.data) % CACHE_LINE) // room.itemsize
    return room[skipped : skipped + table.shape[1]]


@intrinsic
def pointer_to(typing: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to the kind of number that the array ``like`` holds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.intp, like), generate


@kernel
def array_at(address: int, like: Array, size: int) -> Array:
    return carray(pointer_to(address, like), size)


@kernel
def matrix_at(address: int, like: Array, rows: int, width: int) -> Array:
    return carray(pointer_to(address, like), (rows, width))


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start loading one cache line. It is only a hint, and cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int32, pointer = ir.IntType(32), builder.inttoptr(arguments[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, int32(0), int32(3), int32(1)])  # read, keep, data

    return types.void(types.intp), generate


@inlined
def prefetch_row(table: Array, row: int) -> None:
    start = np.intp(table.ctypes.data) + row * table.strides[0]
    for offset in range(0, min(table.strides[0], PREFETCH_BYTES), CACHE_LINE):
        prefetch(start + offset)
