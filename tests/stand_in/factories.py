"""The functions that make a tensor on a device of the caller's choice."""

from functools import wraps

import numpy as np
import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from tests.stand_in.placement import CUDA, label, place_named, place_of, placing, state, tensors_in
from tests.stand_in.tensors import pin_
from tests.stand_in.waiting import wait

FILLED = ["empty", "zeros", "ones", "full"]
RANDOM = ["rand", "randn", "randint"]
OTHERS = ["arange", "empty_strided", "eye", "linspace", "logspace", "randperm", "scalar_tensor"]

default_place = None


def set_default_device(device):
    global default_place
    default_place = None if device is None else place_named(device)


def chosen_place():
    """What a ``with torch.device(...)`` block or ``set_default_device`` asks for, if anything."""
    blocks = [m for m in _get_current_function_mode_stack() if isinstance(m, DeviceContext)]
    return place_named(blocks[-1].device) if blocks else default_place


def default(args):
    return chosen_place() or "cpu"


def like_first(args):
    return "meta" if args[0].is_meta else place_of(args[0]) or "cpu"


def like_data(args):
    places = {place_of(tensor) for tensor in args if isinstance(tensor, Tensor)}
    if not chosen_place() and places >= {"cuda", "cpu"}:
        raise RuntimeError("Expected indices and values to be on the same device")
    return chosen_place() or ("cuda" if "cuda" in places else "cpu")


def brought_to(place, data):
    """Data for a tensor on ``place``, after the wait that copying it there would cost."""
    if isinstance(data, Tensor):
        return data.to(place)
    if place == "cuda" or any(tensor.is_cuda for tensor in tensors_in(data)):
        wait()
    # Or the two devices would share the array's memory.
    return data.copy() if place == "cuda" and isinstance(data, np.ndarray) else data


def factory(real, usual_place, data=()):
    """``real`` with our ``device`` and ``pin_memory``. ``data``: which arguments it copies."""

    @wraps(real)
    def make(*args, device=None, pin_memory=False, **kwargs):
        if state.unseen:
            return real(*args, device="cpu", **kwargs)
        place = usual_place(args) if device is None else place_named(device)
        if place == "meta":
            return real(*args, device="meta", **kwargs)
        args = [brought_to(place, arg) if i in data else arg for i, arg in enumerate(args)]
        with placing(place):
            tensor = label(real(*args, device="cpu", **kwargs), place)
        return pin_(tensor) if pin_memory else tensor

    return make


def install():
    def replace(owner, name, usual_place, data=()):
        setattr(owner, name, factory(getattr(owner, name), usual_place, data))

    for name in FILLED + RANDOM + OTHERS:
        replace(torch, name, default)
    for name in FILLED + RANDOM:
        replace(torch, f"{name}_like", like_first)
    for name in FILLED:
        replace(Tensor, f"new_{name}", like_first)
    replace(Tensor, "new_tensor", like_first, data=[1])
    replace(torch, "tensor", like_data, data=[0])
    replace(torch, "as_tensor", like_data, data=[0])
    replace(torch, "sparse_coo_tensor", like_data, data=[0, 1])
    torch.set_default_device = set_default_device
    torch.get_default_device = lambda: CUDA if chosen_place() == "cuda" else torch.device("cpu")
