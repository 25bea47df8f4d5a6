"""A tensor's methods that tell its device, move it, or hand its memory to the host."""

import torch
from torch import Tensor

from tests.stand_in.placement import (
    CUDA,
    label,
    on_gpu,
    place_named,
    place_of,
    placing,
    state,
    storages_of,
    unseen,
)
from tests.stand_in.waiting import wait

Real = torch._C.TensorBase
real_parse_to = torch._C._nn._parse_to
real_deepcopy, real_repr = Tensor.__deepcopy__, Tensor.__repr__
real_grouping = torch._C._group_tensors_by_device_and_dtype


class Move(torch.autograd.Function):
    """A copy on the other device, whose gradient comes back."""

    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        with placing(place):
            return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        wait()
        return Move.apply(grad, ctx.origin), None


def parse_to(*args, **kwargs):
    """The device, dtype, ``non_blocking`` and memory format that ``to`` was asked for."""
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    elif args and isinstance(args[0], int):
        args = torch.device("cuda", args[0]), *args[1:]
    return real_parse_to(*args, **kwargs)


def to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = parse_to(*args, **kwargs)
    place = None if device is None else place_named(device)
    if place == "meta" or state.unseen:
        return Real.to(tensor, *args, copy=copy, **kwargs)
    memory_format = memory_format or torch.preserve_format
    tensor = Real.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=memory_format)
    if place in (None, place_of(tensor) or "cpu"):
        return tensor
    if not non_blocking:
        wait()
    return Move.apply(tensor, place)


def numpy(tensor, *, force=False):
    if on_gpu(tensor):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()")
        tensor = tensor.cpu()
    return Real.numpy(tensor, force=force)


def tolist(tensor):
    if on_gpu(tensor):
        wait()
    return Real.tolist(tensor)


def get_grad(tensor):
    """A gradient that backward made from nothing is on its tensor's device."""
    grad = Real.grad.__get__(tensor)
    return label(grad, place_of(tensor)) if grad is not None and place_of(grad) is None else grad


def set_grad(tensor, grad):
    if grad is not None and {place_of(tensor), place_of(grad)} == {"cuda", "cpu"}:
        raise RuntimeError(
            f"attempting to assign a gradient with device type '{place_of(grad)}' "
            f"to a tensor with device type '{place_of(tensor)}'"
        )
    Real.grad.__set__(tensor, grad)


def pin_(tensor):
    if on_gpu(tensor) or tensor.is_sparse:
        raise RuntimeError("only dense CPU tensors can be pinned")
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    return any(getattr(storage, "pinned", False) for storage in storages_of(tensor))


def deepcopy(tensor, memo):
    with unseen():
        copied = real_deepcopy(tensor, memo)
    return label(copied, place_of(tensor))


def describe(tensor, **options):
    with unseen():
        return real_repr(tensor, **options)


def group_by_device_and_dtype(lists, with_indices=False):
    """PyTorch's optimizers and clipping learn their tensors' device from these keys."""
    groups = real_grouping(lists, with_indices)
    return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups.items()}


def restore_storage(storage, location):
    """For ``torch.load``. ``None`` leaves other locations to PyTorch."""
    if not location.startswith("cuda"):
        return None
    storage.place = "cuda"
    return storage


def saved_location(storage):
    return "cuda:0" if getattr(storage, "place", None) == "cuda" else None


def install():
    Tensor.device = property(lambda t: CUDA if on_gpu(t) else Real.device.__get__(t))
    Tensor.is_cuda = property(on_gpu)
    Tensor.is_cpu = property(lambda t: t.device.type == "cpu")
    Tensor.get_device = lambda t: 0 if on_gpu(t) else -1
    Tensor.grad = property(get_grad, set_grad)
    Tensor.to, Tensor.numpy, Tensor.tolist = to, numpy, tolist
    Tensor.cpu = lambda t: to(t, "cpu")
    Tensor.cuda = lambda t, device=None, **options: to(t, device or CUDA, **options)
    Tensor.pin_memory = lambda t: t if is_pinned(t) else pin_(t.clone())
    Tensor.is_pinned = is_pinned
    Tensor.__deepcopy__, Tensor.__repr__ = deepcopy, describe
    torch._C._nn._parse_to = parse_to
    torch._C._group_tensors_by_device_and_dtype = group_by_device_and_dtype
    torch.serialization.register_package(1, saved_location, restore_storage)
