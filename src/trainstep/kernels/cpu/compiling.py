"""How the kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

from trainstep.kernels.cpu.caching import cache_for

# Without error_model="numpy", each division checks for zero and the loop is not vectorised.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
# A call, and the counting of references to each row, would cost more than the row's arithmetic.
# Without Numba's runtime, a function counts nothing and can allocate nothing.
INLINED = OPTIONS | {"forceinline": True, "_nrt": False}


def compiler(**options: Any) -> Any:
    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = cache_for(function)
        return dispatcher

    return decorate


kernel = compiler(**OPTIONS)
threaded = compiler(**OPTIONS, parallel=True)
inlined = compiler(**INLINED)
# Only sums may be reordered. Full fastmath would assume that there is no NaN, and would fuse
# multiplications with additions differently in a loop's vector and scalar forms. Which form runs
# depends on addresses, so DDP's ranks would drift apart.
reduction = compiler(**INLINED, fastmath={"reassoc"})
