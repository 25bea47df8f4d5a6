"""Reading and writing the rows that a gradient touches. A row is an index of the first axis."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from trainstep.precision import wide_dtype


class RowGradient(NamedTuple):
    """A table's gradient as lookups leave it: ids in any order and with repeats."""

    ids: Tensor | None  # None means every row, once
    values: Tensor  # one row for each id


class Rows(NamedTuple):
    """Some rows of a table that is zero elsewhere."""

    ids: Tensor | None  # sorted; None means every row. If an id repeats, its later rows are zero
    values: Tensor  # (ids, numbers in a row)


def rows_and_width(table: Tensor) -> tuple[int, int]:
    rows, *others = table.shape or (1,)
    return rows, math.prod(others)


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(rows_and_width(x))


def read_rows(table: Tensor, ids: Tensor | None) -> Tensor:
    """These rows as a matrix. It may share memory with the table, so do not change it."""
    return as_matrix(table if ids is None else table.index_select(0, ids))


def write_rows_(table: Tensor, ids: Tensor | None, values: Tensor) -> None:
    if ids is None:
        table.copy_(values.reshape(table.shape))
    else:
        table.index_copy_(0, ids, values.reshape(len(ids), *table.shape[1:]))


def check_row_ids(extremes: Iterable[float], rows: int) -> None:
    for extreme in extremes:
        if not 0 <= extreme < rows:
            raise IndexError(f"row {int(extreme)} is outside a table of {rows} rows")


def merge_rows(grad: RowGradient, table_rows: int) -> Rows:
    """One summed gradient for each distinct row, in at least float32. ``grad`` is not changed."""
    values = as_matrix(grad.values.to(wide_dtype(grad.values.dtype)))
    if grad.ids is None:
        return Rows(None, values)
    shape = table_rows, values.size(1)
    listed = torch.sparse_coo_tensor(
        grad.ids[None], values, shape, device=values.device, check_invariants=False
    )
    merged = listed.coalesce()  # sorts the ids and adds up the repeats
    return Rows(merged.indices()[0], merged.values())
