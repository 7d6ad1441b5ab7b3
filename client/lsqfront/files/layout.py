"""Finds the header and the data among a file's titles, notes, blank rows and totals."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from lsqfront.errors import ProblemError
from lsqfront.files.cells import is_gap, is_label, is_number
from lsqfront.files.rows import SAMPLE_ROWS, Row

SAMPLE_CELLS, FEWEST_SAMPLE_ROWS = 10_000, 20
"""A wide table is judged from fewer rows."""

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")


def header_and_data(rows: list[Row], header_line: int | None) -> tuple[list[Row], list[Row]]:
    """The rows that may name the columns (such as names, then units), and the rows of data."""
    if header_line is not None:
        header = [row for row in rows if row.line == header_line]
        body = [row for row in rows if row.line > header_line]
    else:
        header, body = _divide(rows)
    body = _without_footer([row for row in body if not _is_comment(row)])
    data = [row for row in body if not _is_blank(row)]
    if not data:
        raise ProblemError("it holds no rows of numbers.")
    if all(len(row.cells) == 1 for row in data):
        return header, _single_column(body, bool(header))
    if header:
        require_names_for_all(header, data)
    return header, data


def is_entry(row: Row) -> bool:
    """Whether the row holds data or a total, so that no footer begins above it."""
    return not (_is_blank(row) or _is_comment(row) or _is_title(row))


def _divide(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    totals = accumulate(len(row.cells) for row in rows[:SAMPLE_ROWS])
    sample = rows[: max(sum(total <= SAMPLE_CELLS for total in totals), FEWEST_SAMPLE_ROWS)]
    numeric = _numeric_columns(sample)
    if all(map(_is_blank, rows)):
        raise ProblemError("it is empty.")
    if not numeric:
        raise ProblemError(
            "no column holds plain numbers. Keep units and symbols out of the cells, "
            "or name the --separator."
        )
    start = next(i for i, row in enumerate(sample) if _holds_data(row, numeric))
    # A block of settings such as "Rate, 100" holds numbers too, but a blank row ends it.
    for i, row in enumerate(sample):
        if _is_blank(row):
            continue
        if i > start and _is_blank(sample[i - 1]) and _names(row, numeric):
            below = (j for j in range(i, len(sample)) if _holds_data(sample[j], numeric))
            start = next(below, start)
            break
        if not _starts_with_label(row):
            break
    end = next((i + 1 for i in reversed(range(start)) if _has_label(rows[i], numeric)), 0)
    first = end
    while first and not _is_blank(rows[first - 1]):
        first -= 1
    header = [_uncommented(row) for row in rows[first:end] if _names(row, numeric)]
    if not header and start and _is_title(rows[start - 1]) and _split_at_decimals(sample[start:]):
        header = [rows[start - 1]]
    if len(header) > 1:
        lines = f"{header[0].line} to {header[-1].line}"
        warnings.warn(f"Lines {lines} are read as headings; see --header-line.", stacklevel=1)
    # With no header, whatever precedes the first number is a title.
    titles = (i + 1 for i in reversed(range(start)) if _is_title(rows[i]))
    return header, rows[end if header else max(end, next(titles, 0)) :]


def _numeric_columns(sample: Sequence[Row]) -> list[int]:
    """The columns in which most cells are numbers, counting from the first number down."""
    votes: Counter[int] = Counter()
    for row in sample:
        for column, cell in enumerate([] if _is_comment(row) else row.cells):
            if is_number(cell):
                votes[column] += 1
            elif column in votes and not is_gap(cell):
                votes[column] -= 1
    return sorted(column for column, count in votes.items() if count > 0)


def _split_at_decimals(data: Sequence[Row]) -> bool:
    """Whether the rows may be one column with decimal commas, under a name that is no title."""
    return all(re.fullmatch(r"(-?\d+(,\d+)?)?", ",".join(row.cells)) for row in data)


def _picked(row: Row, columns: Sequence[int]) -> list[str]:
    return [row.cells[column] if column < len(row.cells) else "" for column in columns]


def _holds_data(row: Row, numeric: Sequence[int]) -> bool:
    return not _is_comment(row) and any(map(is_number, _picked(row, numeric)))


def _has_label(row: Row, numeric: Sequence[int]) -> bool:
    """Whether words stand where numbers belong, in a row that starts with no date or number."""
    return any(map(is_label, _picked(row, numeric))) and _starts_with_label(row)


def _starts_with_label(row: Row) -> bool:
    return is_label(next(cell for cell in row.cells if cell.strip()))


def _names(row: Row, numeric: Sequence[int]) -> bool:
    """Whether the row can name the columns: it names two, or all but a leading index."""
    cells = _picked(_uncommented(row), numeric)
    named = [bool(cell.strip()) for cell in cells]
    is_enough = sum(named) >= 2 or all(named[1:])
    return is_enough and _has_label(row, numeric) and not any(map(is_number, cells))


def _is_blank(row: Row) -> bool:
    return not "".join(row.cells).strip()


def _is_title(row: Row) -> bool:
    filled = [cell for cell in row.cells if cell.strip()]
    return len(filled) == 1 and is_label(filled[0])


def _is_comment(row: Row) -> bool:
    """A line that starts with #, unless the rest of it shows that "#7" is a row's label."""
    if not row.cells or row.cells[0][:1] != "#" or not _COMMENT.match(row.cells[0]):
        return False
    return row.cells[0][1:2] in ("", " ", "#") or not any(map(is_number, row.cells[1:]))


def _uncommented(row: Row) -> Row:
    """A header as numpy.savetxt writes it, without its #."""
    if not _is_comment(row):
        return row
    first, *rest = row.cells
    first = first.lstrip("# ")
    return Row(row.line, [first, *rest] if first else rest)


def _without_footer(body: list[Row]) -> list[Row]:
    """Without a closing total, or notes that a blank row or their lone cell sets apart."""
    end, is_wide = len(body), any(len(row.cells) > 1 for row in body)
    for i in reversed(range(len(body))):
        if _is_blank(body[i]) or (is_wide and len(body[i].cells) == 1 and _is_title(body[i])):
            end = i
        elif not _is_title(body[i]):
            break
    if end and any(_TOTAL.fullmatch(cell.strip()) for cell in body[end - 1].cells):
        warnings.warn(f"Line {body[end - 1].line} is a total, and is left out.", stacklevel=1)
        end -= 1
    return body[:end]


def _single_column(body: list[Row], has_header: bool) -> list[Row]:
    first = 0 if has_header else next(i for i, row in enumerate(body) if not _is_blank(row))
    for row in body[first:]:
        if not row.cells:
            raise ProblemError(
                f"line {row.line} is empty, which in a single column may be a missing value or "
                "nothing. Write NaN there, or delete the line."
            )
    return body[first:]


def require_names_for_all(header: Sequence[Row], data: Sequence[Row]) -> None:
    width = max(len(row.cells) for row in header)
    for row in data:
        if len(row.cells) > width and "".join(row.cells[width:]).strip():
            raise ProblemError(
                f"line {row.line} has {len(row.cells)} cells but the header has {width}. "
                "If a comma is part of a number, quote the number or name the --separator."
            )
