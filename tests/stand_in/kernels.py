"""The Triton kernels on the stand-in: their real source in the interpreter, or fast substitutes."""

import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from tests.stand_in.placement import label, place_of, tensors_in, unseen

# Each function that launches kernels, and one with the same signature for the CPU.
SUBSTITUTES = {
    "kernels.gpu.adam:adam_step_": "kernels.cpu.adam:adam_step_",
    "kernels.gpu.lars:lars_step_": "kernels.cpu.lars:lars_step_",
    "kernels.gpu.softmax:score_chunk_": "loss.chunked:score_chunk_",
}


def find(path):
    module, name = path.split(":")
    return getattr(import_module(f"trainstep.{module}"), name)


def on_device_memory(function):
    """``function`` as a kernel: it takes the device's tensors only, and its results stay there."""

    def run(*arguments, **named):
        for tensor in tensors_in(*arguments, *named.values()):
            if place_of(tensor) == "cpu" and not tensor.is_pinned():
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        with unseen(), np.errstate(all="ignore"):
            return label(function(*arguments, **named), "cuda")

    return run


def replace_everywhere(original, replacement):
    """Modules import these functions by name, so each has its own reference."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("trainstep."):
            for name in [name for name, value in vars(module).items() if value is original]:
                setattr(module, name, replacement)


def install(interpret):
    if not find_spec("triton"):
        return  # the library then uses its plain code, as on a real GPU
    launch = "kernels.gpu.launching:launch"
    replacements = {launch: launch} if interpret else SUBSTITUTES
    for original, replacement in replacements.items():
        replace_everywhere(find(original), on_device_memory(find(replacement)))
    import_module("trainstep.kernels.gpu").DEVICES = ("cuda",)  # the interpreter takes any tensor
