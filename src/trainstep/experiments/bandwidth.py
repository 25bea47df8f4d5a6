"""The floor under a step: the bytes that must move, over the speed of a plain copy."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median
from typing import Any

import torch

from trainstep.experiments.attempts import Attempts
from trainstep.experiments.registry import Setting
from trainstep.experiments.timing import busy_seconds, event_seconds, interleaved_seconds, spread

Rivals = Mapping[str, Callable[[], object]]
COPIED_BYTES = 2**28  # several times any cache
QUEUED_COPIES, EXTRA_CALLS = 11, 3
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Have glibc reuse large blocks, so that rivals with temporaries do not pay for page faults."""
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(M_MMAP_MAX, 2**16)
            libc.mallopt(M_TRIM_THRESHOLD, 2**26)
            libc.malloc_trim(0)


def queued_copy_seconds(copy: Callable[[], object], device: torch.device) -> float:
    """A copy's time on the device alone: it is launched while the one before it still runs."""
    times = []
    for _ in range(QUEUED_COPIES):
        copy()
        times.append(event_seconds(copy, device))
    return median(times)


def profiled(rivals: Rivals, copy: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Each rival's median time on the device. One that the profiler did not see is left out."""
    busy = {}
    for name, work in rivals.items():
        times = []
        for _ in range(EXTRA_CALLS):
            copy()
            times.append(busy_seconds(work, device))
        if median(times) > 0:
            busy[name] = spread(times)["median"]
    return busy


def against_the_floor(rivals: Rivals, moved: int, rounds: int, setting: Setting) -> dict[str, Any]:
    """Time the rivals in turn, each after a copy, which also leaves them all an empty cache.

    Each is called ``rounds + 1`` times, and on CUDA ``EXTRA_CALLS`` more for ``"busy_seconds"``.
    A peer that raises is listed under ``"not_run"``, with its reason.
    """
    device, attempts = setting.device, Attempts()
    size = 64 if setting.tiny else COPIED_BYTES * (4 if device.type == "cuda" else 1)
    source, target = (torch.ones(size // 4, device=device) for _ in range(2))
    copy = partial(target.copy_, source)
    guarded = {name: partial(attempts.call, name, work) for name, work in rivals.items()}
    turns: dict[str, Callable[[], object]] = {}
    for name, work in guarded.items():
        turns |= {f"copy before {name}": copy, name: work}
    with nullcontext() if setting.tiny else freed_memory_kept():
        seconds = interleaved_seconds(turns, rounds, device)
    copies = [time for name in rivals for time in seconds.pop(f"copy before {name}")]
    copy_seconds, on_device = median(copies), {}
    if device.type == "cuda":
        copy_seconds = queued_copy_seconds(copy, device)
        on_device["busy_seconds"] = profiled(attempts.surviving(guarded), copy, device)
    bandwidth = 2 * size / copy_seconds  # its reading and its writing both count
    return {
        "bytes": moved,
        "bandwidth": round(bandwidth),
        "floor": float(f"{moved / bandwidth:.4g}"),
        "seconds": {name: spread(times) for name, times in attempts.surviving(seconds).items()},
        **on_device,
        "not_run": attempts.not_run,
    }
