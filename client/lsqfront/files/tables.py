"""Tables as people save them, with columns picked by name."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, filterfalse, islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files import cells, dates
from lsqfront.files.layout import header_and_data, require_names_for_all
from lsqfront.files.long_text import Body, LongText
from lsqfront.files.reading import reading, suffix
from lsqfront.files.rows import (
    SAMPLE_ROWS,
    SPACES,
    Row,
    TableFormat,
    delimited_lines,
    sheet_rows,
    split,
)

READABLE = (".csv", ".tsv", ".tab", ".txt", ".dat", ".xlsx")


@dataclass(frozen=True, eq=False)
class Column:
    position: int
    """Counted from 1, with empty columns left out."""
    headings: tuple[str, ...]
    read_cells: Callable[[], Sequence[str]]
    values: Array | None = None
    """Where a long column was read as numbers straight away: those, with NaN for a gap."""

    @cached_property
    def cells(self) -> Sequence[str]:
        return self.read_cells()

    @property
    def name(self) -> str:
        return self.headings[0] if self.headings else f"column {self.position}"

    @cached_property
    def is_numeric(self) -> bool:
        """True even if some cells are spoilt, so that they are reported and not passed over."""
        if self.values is not None:
            return True
        sample = islice(filterfalse(cells.is_gap, self.cells), SAMPLE_ROWS)
        return any(cells.is_number(text) or cells.has_unit(text) for text in sample)


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    columns: Sequence[Column]
    lines: Sequence[int]
    decimal: str | None
    """The decimal mark that the caller named."""
    points_may_group: bool
    """Whether 1.234 may be a thousand and more, as in a file with semicolons."""

    def column(self, wanted: str) -> Column:
        """The column with this name or, failing that, at this position."""
        for key in (str, cells.name_key, _without_unit):
            found = [c for c in self.columns if key(wanted) in map(key, c.headings or [c.name])]
            if len(found) == 1:
                return found[0]
            if found:
                positions = " and ".join(str(column.position) for column in found)
                self.refuse(f"{wanted!r} names columns {positions}; pick one by its position.")
        if not (wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns)):
            hint = "" if self.columns[-1].headings else " If it has names, give its --header-line."
            self.refuse(f"there is no column {wanted!r}; it has {listed(self.columns)}.{hint}")
        return self.columns[int(wanted) - 1]

    def picked(self, names: str) -> list[Column]:
        """The columns named with commas between them, unless the whole text is one name."""
        whole = self.named(names)
        return [whole] if whole else [self.column(name.strip()) for name in names.split(",")]

    def named(self, *names: str) -> Column | None:
        """The column with the first of these names that the table has."""
        known = {_without_unit(heading) for column in self.columns for heading in column.headings}
        return next((self.column(name) for name in names if _without_unit(name) in known), None)

    def numeric_columns(self, besides: Iterable[Column | None] = ()) -> list[Column]:
        """The columns to use where the caller picks none."""
        taken = set(besides)
        columns = [column for column in self.columns if column not in taken and column.is_numeric]
        if not any(column.is_numeric for column in self.columns):
            self.refuse("no column holds numbers.")
        if self.columns[0] in columns and not columns[0].headings and self.columns[-1].headings:
            self.refuse(
                "the first column has no name, so it may only number the rows. "
                f"Pick the columns to use; it has {listed(self.columns)}."
            )
        return columns

    def numbers(self, column: Column, gaps: bool = False) -> Array:
        """The column's values. With `gaps`, an empty cell or NaN is NaN; without, an error."""
        if column.values is not None and (gaps or not np.isnan(column.values).any()):
            return column.values
        decimal = self.decimal or self._decimal(column)
        if decimal == "." and (plain := _plain_numbers(column.cells)) is not None:
            return plain
        values = np.empty(len(self.lines))
        for row, text in enumerate(column.cells):
            value = cells.number(text, decimal)
            if value is None or math.isinf(value):
                self._refuse_cell(column, row, "is not a finite number. Mend the cell.")
            if math.isnan(value) and not gaps:
                self._refuse_cell(column, row, "is a gap. Fill the cell, or delete the row.")
            values[row] = value
        return values

    def matrix(self, columns: Sequence[Column], gaps: bool = False) -> Array:
        return np.column_stack([self.numbers(column, gaps) for column in columns])

    def times(self, column: Column) -> Array:
        """Numbers as they are, or dates as days since the first row."""
        if column.is_numeric:
            return self.numbers(column)
        readings: list[Array] = []
        unread = 0
        for style in dates.STYLES:
            days = dates.days(column.cells[:SAMPLE_ROWS], style)
            if not np.isnan(days).any():
                days = dates.days(column.cells, style)
            if np.isnan(days).any():
                unread = max(unread, int(np.isnan(days).argmax()))
            else:
                readings.append(days)
        if not readings:
            self._refuse_cell(column, unread, "is neither a number nor a date like 2024-01-31.")
        if any((days != readings[0]).any() for days in readings):
            self._refuse_cell(column, 0, "may have the day or the month first. Write 2024-01-31.")
        return readings[0]

    def refuse(self, reason: str) -> NoReturn:
        raise ProblemError(f"{self.path}: {reason}")

    def _refuse_cell(self, column: Column, row: int, reason: str) -> NoReturn:
        self.refuse(f"line {self.lines[row]}, {column.name!r}: {column.cells[row]!r} {reason}")

    @cached_property
    def _decimals(self) -> set[str]:
        return _proven_decimals(self.columns)

    def _decimal(self, column: Column) -> str:
        if proven := cells.proven_decimal(column.cells):
            return proven
        if len(self._decimals) == 1:
            return next(iter(self._decimals))
        for row, text in enumerate(column.cells):
            if ("," in text or (self.points_may_group and "." in text)) and cells.is_number(text):
                self._refuse_cell(
                    column,
                    row,
                    "may have three decimals or a thousands mark. Name the decimal mark: "
                    "--decimal point or --decimal comma.",
                )
        return "."


def read_table(path: Path, form: TableFormat | None = None) -> Table:
    """A workbook, or delimited text under any other name."""
    form = form or TableFormat()
    with reading(path):
        if suffix(path) == ".xlsx":
            rows, separator, long = sheet_rows(path, form), None, None
        else:
            lines, separator = delimited_lines(path, form)
            long = LongText.of(lines, separator, form.header_line or 0)
            rows = long.telling_rows() if long else split(lines, separator, strict=True)
        header, data = header_and_data(rows, form.header_line)
        width = max(len(row.cells) for row in data)
        if separator == SPACES:
            # A title, or names with spaces in them, would put the wrong name on a column.
            header = [row for row in header if len(row.cells) == width]
        if separator == SPACES or not header:
            _require_full_rows(data)
        columns = [
            Column(index + 1, _headings(header, index), partial(_texts, data, index))
            for index in range(width)
        ]
        numbers: Sequence[int] = [row.line for row in data]
        if long:
            numbers, columns = _whole(long.body(numbers, width), columns, form)
            if header:
                unnamed = columns[max(len(row.cells) for row in header) :]
                require_names_for_all(header, long.rows(_first_filled(unnamed, numbers)))
        filled = [c for c in columns if c.headings or c.is_numeric or any(map(str.strip, c.cells))]
    columns = [replace(column, position=place) for place, column in enumerate(filled, start=1)]
    return Table(path, columns, numbers, form.decimal, separator == ";")


def listed(columns: Sequence[Column]) -> str:
    return ", ".join(repr(c.name) if c.headings else str(c.position) for c in columns[:30])


def _plain_numbers(texts: Sequence[str]) -> Array | None:
    """The quick way through a column that holds nothing but finite numbers."""
    try:
        values = np.array(texts, dtype=np.float64)
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def _without_unit(name: str) -> str:
    return re.sub(r"(?<=.)[(\[][^()\[\]]*[)\]]$", "", cells.name_key(name))


def _headings(header: Sequence[Row], index: int) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, _texts(header, index))))


def _texts(rows: Sequence[Row], index: int) -> list[str]:
    return [row.cells[index] if index < len(row.cells) else "" for row in rows]


def _require_full_rows(data: Sequence[Row]) -> None:
    """Nothing else would show which of a short row's cells is the missing one."""
    filled = max(len(row.cells) - (row.cells[-1] == "") for row in data)
    if short := next((row for row in data if len(row.cells) < filled), None):
        raise ProblemError(
            f"line {short.line} has {len(short.cells)} cells but others have {filled}."
        )


def _whole(
    body: Body, samples: Sequence[Column], form: TableFormat
) -> tuple[Sequence[int], list[Column]]:
    """The lines and columns of a long table, given the columns of its telling rows."""
    marks = {form.decimal} if form.decimal else _proven_decimals(samples)
    if not marks and body.separator != ";":
        marks = {"."}
    numeric = [index for index, column in enumerate(samples) if column.is_numeric]
    values = body.numbers(numeric, marks.pop()) if len(marks) == 1 else {}
    return body.lines, [
        replace(column, read_cells=partial(body.cells, index), values=values.get(index))
        for index, column in enumerate(samples)
    ]


def _first_filled(columns: Iterable[Column], lines: Sequence[int]) -> list[int]:
    """The first line on which each of these columns holds anything."""
    filled = (compress(lines, map(str.strip, column.cells)) for column in columns)
    return sorted(line for found in filled for line in islice(found, 1))


def _proven_decimals(columns: Iterable[Column]) -> set[str]:
    return set(filter(None, (cells.proven_decimal(c.cells[:SAMPLE_ROWS]) for c in columns)))
