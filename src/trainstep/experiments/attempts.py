"""Calling rivals so that another library's failure costs its own figure, and not the benchmark."""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")

# A rival is a peer if its name holds one of these. Any other is ours, and its failure is an error.
PEERS = ("torch", "F.cross_entropy", "fused SGD", "timm", "FBGEMM", "Liger", "Cut Cross-Entropy")


class Attempts:
    """Remembers which peers have failed, and why."""

    def __init__(self) -> None:
        self.not_run: dict[str, str] = {}

    def call(self, name: str, work: Callable[[], T]) -> T | None:
        """What ``work`` returns, or ``None`` if this peer fails or has failed before."""
        if name in self.not_run:
            return None
        try:
            return work()
        except Exception as error:
            if not any(peer in name for peer in PEERS):
                raise
            first_line = str(error).strip().partition("\n")[0]
            self.not_run[name] = f"{type(error).__name__}: {first_line[:200]}"
            log.warning("not run: %s: %s", name, self.not_run[name], exc_info=True)
            return None

    def surviving(self, by_rival: Mapping[str, T]) -> dict[str, T]:
        return {name: value for name, value in by_rival.items() if name not in self.not_run}
