"""A disk cache for compiled kernels that is never stale, and never in the way."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, NullCache

PACKAGE = Path(__file__).parents[2]
# Numba watches only a function's own file, but its helpers and constants are compiled in too.
SOURCES = sorted([*PACKAGE.glob("kernels/cpu/*.py"), *PACKAGE.glob("kernels/*.py")])
SOURCES += sorted(PACKAGE.glob("rules/*.py"))
DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()


class KernelCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = DIGEST

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise nearly anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that cannot be replaced
            super().save_overload(signature, compiled)


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return KernelCache(function)
    except RuntimeError:  # there is no folder that Numba may write to
        return NullCache()
