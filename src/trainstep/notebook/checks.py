"""A chapter's checks on itself, which tell a reader what their edit changed and let them go on.

With ``TRAINSTEP_STRICT=1``, which the tests and ``make notebooks`` set, they raise instead.
"""

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from IPython.core.getipython import get_ipython

from trainstep.notebook.outputs import as_text, show_caption

STRICT = "TRAINSTEP_STRICT"

_differing: set[str] = set()  # the names whose latest comparison failed


def claim(holds: Any, statement: str) -> None:
    """Leave a one-line note if ``statement`` does not hold. With ``TRAINSTEP_STRICT=1``, raise."""
    if holds:
        return
    if os.environ.get(STRICT) == "1":
        raise AssertionError(f"the text claims, wrongly: {statement}")
    show_caption(f"*Note: this run differs from the book's, in which {as_text(statement)}.*")


@contextlib.contextmanager
def comparison(*names: str) -> Iterator[None]:
    """A block that holds the reader's functions or classes, by their ``names``, to a reference.

    If the block raises, the reader is told what differs, and the cells below still run. So define
    nothing in it that they need.
    """
    *others, last = (f"`{name}`" for name in names)
    suspects = f"{', '.join(others)} or {last}" if others else last
    _differing.discard(suspects)
    try:
        yield
    except Exception as error:
        if os.environ.get(STRICT) == "1":
            raise
        _differing.add(suspects)
        if shell := get_ipython():
            shell.events.register("post_run_cell", _explain_later_error)
        show_caption(
            f"> **Your {suspects} fails this comparison:** {as_text(describe_error(error))}\n>\n"
            "> If you changed it on purpose, go on: the cells below run your version, so their "
            "figures may differ from the text. If not, undo the edit, and run the algorithm's cell "
            "and this one again."
        )


def assert_close(yours: Any, reference: Any, what: str, **tolerances: Any) -> None:
    """``torch.testing.assert_close``, with a message that names ``what`` and shows both values.

    >>> assert_close({"w": torch.tensor([1.0, 2.5])}, {"w": torch.tensor([1.0, 2.0])}, "the step")
    Traceback (most recent call last):
    AssertionError: in the step, at ['w'][1], yours is 2.5 and the reference is 2 (1 of 2 differ).
    """
    if difference := _first_difference(yours, reference, "", tolerances):
        raise AssertionError(f"in {what}, {difference}.")


def describe_error(error: BaseException) -> str:
    """An assertion's message, or else the error and the last line of the notebook that it left."""
    if isinstance(error, AssertionError) and str(error):
        return str(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    in_cells = [pair for pair in frames if pair[0].f_globals.get("__name__") == "__main__"]
    line = traceback.StackSummary.extract(iter(in_cells or frames))[-1].line
    return f"it raised {type(error).__name__}: {error}\n  at: {line}"


def _explain_later_error(result: Any) -> None:
    if _differing and result and result.error_in_exec:
        names = " and your ".join(sorted(_differing))
        show_caption(f"> This error may come from your {names}, which failed a comparison above.")


def _first_difference(yours: Any, theirs: Any, path: str, tolerances: dict[str, Any]) -> str | None:
    try:
        torch.testing.assert_close(yours, theirs, **tolerances)
        return None
    except (AssertionError, TypeError) as error:
        problem = str(error)
    if isinstance(yours, list | tuple) and isinstance(theirs, list | tuple):
        yours, theirs = dict(enumerate(yours)), dict(enumerate(theirs))
    if isinstance(yours, Mapping) and isinstance(theirs, Mapping) and yours.keys() == theirs.keys():
        parts = (
            _first_difference(yours[k], theirs[k], f"{path}[{k!r}]", tolerances) for k in yours
        )
        return next(filter(None, parts), problem)
    place = f"at {path}, " if path else ""
    if yours is None:
        return f"{place}yours is None"
    if not problem.startswith(("Tensor-likes are not", "Scalars are not")):  # a shape, or a type
        return place + problem.rstrip(".")
    a, b = (torch.as_tensor(x, dtype=torch.float64).detach().to_dense() for x in (yours, theirs))
    gap = (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill(a == b, 0)
    wrong = gap >= gap.max() / 1000  # rounding errors beside a real one would only distract
    index = tuple(wrong.nonzero()[0].tolist())
    path += str(list(index)) if index else ""
    mine, right = a[index].item(), b[index].item()
    digits = next((n for n in range(4, 17) if f"{mine:.{n}g}" != f"{right:.{n}g}"), 17)
    values = f"yours is {mine:.{digits}g} and the reference is {right:.{digits}g}"
    count = f" ({int(wrong.sum())} of {a.numel()} differ)" if index else ""
    return (f"at {path}, " if path else "") + values + count
