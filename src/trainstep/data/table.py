"""Sentence pairs from two columns of a TSV or CSV file."""

import logging
import re
from pathlib import Path

from trainstep.data.corpus import ParallelText
from trainstep.data.delimited import Row, split_rows, usual_width
from trainstep.data.lines import clean, read_lines
from trainstep.errors import TrainstepError

log = logging.getLogger(__name__)

Column = int | str
HEADER_WITHIN = 20  # rows
USUAL_HEADING = re.compile(
    r"((source|target|src|tgt|trg|input|output|original|translation|text|sentence|lang|language"
    r"|english|german|deutsch|french|spanish|italian|portuguese|dutch|russian|chinese|japanese"
    r"|en|de|fr|es|it|pt|nl|ru|zh|ja|cs|pl|ar|ko|tr|sv|eng|deu|fra|spa|us|gb)[ _-]?){1,2}\d?"
)


def headings(row: Row) -> list[str]:
    return [cell.casefold() for cell in row.cells]


def cell(row: Row, index: int) -> str:
    return row.cells[index] if index < len(row.cells) else ""


def find_named_header(rows: list[Row], names: list[str], path: str) -> int:
    for position, row in enumerate(rows[:HEADER_WITHIN]):
        if all(name in headings(row) for name in names):
            return position
    widest = max(rows[:HEADER_WITHIN], key=lambda row: sum(map(bool, row.cells)))
    raise TrainstepError(
        f"{path} has no header with {' and '.join(map(repr, names))}; "
        f"line {widest.line} holds {', '.join(repr(text[:30]) for text in widest.cells[:8])}"
    )


def column_index(column: Column, header: Row | None, width: int, path: str) -> int:
    if isinstance(column, int):
        if not 1 <= column <= width:
            raise TrainstepError(f"{path} has columns 1 to {width}, so no column {column}")
        return column - 1
    assert header is not None
    if headings(header).count(column) > 1:
        raise TrainstepError(f"{path} has several columns named {column!r}: choose by number")
    return headings(header).index(column)


def find_unnamed_header(rows: list[Row], indices: list[int], header: bool | None) -> int | None:
    """With ``header=None``, only a row of usual headings, such as "en" and "de", counts."""
    if header is False:
        return None
    full = [
        position
        for position, row in enumerate(rows[:HEADER_WITHIN])
        if all(cell(row, index) for index in indices)
    ]
    for position in full[:3]:
        if all(USUAL_HEADING.fullmatch(headings(rows[position])[index]) for index in indices):
            return position
    return full[0] if header and full else None


def as_column(column: Column) -> Column:
    return int(column) if str(column).strip().isdecimal() else clean(str(column)).casefold()


def read_table(
    path: str | Path,
    source_column: Column = 1,
    target_column: Column = 2,
    *,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> ParallelText:
    """Read two columns, each given by its heading or by its number counted from 1.

    Rows above the header are skipped. ``header`` matters only when both columns are numbers.
    """
    path, columns = str(path), [as_column(source_column), as_column(target_column)]
    rows = split_rows(read_lines(path, encoding), path, delimiter)
    width, _ = usual_width(row.cells for row in rows)
    body_rows = rows[min(HEADER_WITHIN, len(rows) // 3) :]  # leaves out any title
    if width < 2 or 2 * sum(len(row.cells) > 1 for row in body_rows) < len(body_rows):
        raise TrainstepError(f"{path} has no two columns: is it TSV or CSV? See --delimiter")

    names = [column for column in columns if isinstance(column, str)]
    top = find_named_header(rows, names, path) if names else None
    if top is not None:
        width = len(rows[top].cells)
    indices = [column_index(c, None if top is None else rows[top], width, path) for c in columns]
    if indices[0] == indices[1]:
        raise TrainstepError(f"the source and the target are both column {indices[0] + 1}")
    if top is None:
        top = find_unnamed_header(rows, indices, header)

    if top is None:
        start = next((i for i, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), 0)
        body = rows[start:]
        if header is None:
            log.warning("%s: reading line %d as a pair; if not, pass --header", path, body[0].line)
    else:
        source, target = (cell(rows[top], index) for index in indices)
        log.info("%s: from column %r to column %r", path, source, target)
        body = [row for row in rows[top + 1 :] if row.cells != rows[top].cells]
    for row in body:
        if any(row.cells[width:]):
            raise TrainstepError(
                f"{path}, line {row.line} has {len(row.cells)} cells where the table has {width}: "
                "put double quotes around a sentence that holds the delimiter"
            )
    sources, targets = ([cell(row, index) for row in body] for index in indices)
    return ParallelText(sources, targets)
