"""Counting the times that Python waits for the GPU, on a real one or on the stand-in."""

import warnings
from contextlib import contextmanager

import torch

MESSAGE = "called a synchronizing CUDA operation"


@contextmanager
def counting_waits():
    """Give a list that gains ``"file:line"`` for each wait inside the block.

    It sees what PyTorch reports: reading a tensor, a blocking copy in either direction, and an
    operation whose result's size depends on the data. Explicit ``synchronize`` calls on the
    device or on an event are not reported. Other warnings are shown as usual.
    """
    waits = []
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message, category, filename, lineno, file=None, line=None):
            if MESSAGE in str(message):
                waits.append(f"{filename}:{lineno}")
            else:
                show_other(message, category, filename, lineno, file, line)

        warnings.showwarning = show
        warnings.filterwarnings("always", f".*{MESSAGE}")  # or a line would count only once
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
