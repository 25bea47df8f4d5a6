"""What an option's value must be, and errors that name the option that is not."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Requirement(NamedTuple):
    wording: str
    holds: Callable[[Any], Any]

    def check(self, **options: Any) -> None:
        for name, value in options.items():
            try:
                valid = bool(self.holds(value))
            except (TypeError, ValueError, RuntimeError):  # not a number, or several
                valid = False
            if not valid:
                raise ValueError(f"{name} must be {self.wording}, got {value!r}")


def one_of(*choices: Any) -> Requirement:
    return Requirement(" or ".join(map(repr, choices)), lambda value: value in choices)


# Each comparison is False for NaN, which is therefore refused.
NOT_NEGATIVE = Requirement("finite and at least 0", lambda value: 0 <= value < math.inf)
POSITIVE = Requirement("finite and above 0", lambda value: 0 < value < math.inf)
ABOVE_ZERO = Requirement("above 0", lambda value: value > 0)
INTEGER = Requirement("an integer", lambda value: isinstance(value, int))
BETAS = Requirement(
    "two numbers in [0, 1)", lambda betas: len(betas) == 2 and all(0 <= b < 1 for b in betas)
)
FLAG = one_of(True, False)
