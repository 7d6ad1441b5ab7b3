"""Tables as people save them, with columns picked by name."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice, takewhile
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files import cells
from lsqfront.files.layout import header_and_data
from lsqfront.files.reading import reading, suffix
from lsqfront.files.rows import SAMPLE_ROWS, SPACES, TableFormat, delimited_rows, sheet_rows
from lsqfront.output import atomic_path, spreadsheet_text

READABLE = (".csv", ".tsv", ".tab", ".txt", ".dat", ".xlsx")
WRITABLE = (".csv", ".tsv", ".xlsx")
ROWS_AT_ONCE = 10_000
XLSX_ROWS, XLSX_COLUMNS = 1_048_576, 16_384


@dataclass(frozen=True, eq=False)
class Column:
    position: int
    """Counted from 1, with empty columns left out."""
    headings: tuple[str, ...]
    cells: Sequence[str]

    @property
    def name(self) -> str:
        return self.headings[0] if self.headings else f"column {self.position}"

    @cached_property
    def is_numeric(self) -> bool:
        """True even if some cells are spoilt, so that they are reported and not passed over."""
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
        readings, unread = set(), 0
        for style in cells.DATE_STYLES:
            moments = list(takewhile(bool, (cells.moment(text, style) for text in column.cells)))
            if len(moments) == len(self.lines):
                readings.add(tuple(filter(None, moments)))
            else:
                unread = max(unread, len(moments))
        if not readings:
            self._refuse_cell(column, unread, "is neither a number nor a date like 2024-01-31.")
        if len(readings) > 1:
            self._refuse_cell(column, 0, "may have the day or the month first. Write 2024-01-31.")
        dates = readings.pop()
        return np.array([(date - dates[0]).total_seconds() for date in dates]) / 86400

    def refuse(self, reason: str) -> NoReturn:
        raise ProblemError(f"{self.path}: {reason}")

    def _refuse_cell(self, column: Column, row: int, reason: str) -> NoReturn:
        self.refuse(f"line {self.lines[row]}, {column.name!r}: {column.cells[row]!r} {reason}")

    def _decimal(self, column: Column) -> str:
        if proven := cells.proven_decimal(column.cells):
            return proven
        elsewhere = {cells.proven_decimal(c.cells[:SAMPLE_ROWS]) for c in self.columns} - {None}
        if len(elsewhere) == 1:
            return str(elsewhere.pop())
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
            rows, separator = sheet_rows(path, form), None
        else:
            rows, separator = delimited_rows(path, form)
        header, data = header_and_data(rows, form.header_line)
        width = max(len(row.cells) for row in data)
        if separator == SPACES:
            # A title, or names with spaces in them, would put the wrong name on a column.
            header = [row for row in header if len(row.cells) == width]
        if separator == SPACES or not header:
            # Nothing else would show which of a short row's cells is the missing one.
            filled = max(len(row.cells) - (row.cells[-1] == "") for row in data)
            if short := next((row for row in data if len(row.cells) < filled), None):
                raise ProblemError(
                    f"line {short.line} has {len(short.cells)} cells but others have {filled}."
                )
    columns: list[Column] = []
    for index in range(width):
        texts = [row.cells[index] if index < len(row.cells) else "" for row in data]
        headings = [row.cells[index].strip() for row in header if index < len(row.cells)]
        if any(headings) or any(map(str.strip, texts)):
            columns.append(Column(len(columns) + 1, tuple(filter(None, headings)), texts))
    return Table(path, columns, [row.line for row in data], form.decimal, separator == ";")


def write_table(path: Path, names: Sequence[str], columns: Sequence[Any]) -> None:
    """Writes CSV, TSV or xlsx. Numbers keep every digit, and text stays text in a spreadsheet."""
    arrays = [np.asarray(column) for column in columns]
    with atomic_path(path) as draft:
        if suffix(path) == ".xlsx":
            _write_workbook(draft, names, arrays)
            return
        with open(draft, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if suffix(path) == ".tsv" else ",")
            writer.writerow(map(spreadsheet_text, names))
            for start in range(0, len(arrays[0]), ROWS_AT_ONCE):
                block = (_written(array[start : start + ROWS_AT_ONCE]) for array in arrays)
                writer.writerows(zip(*block, strict=True))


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


def _written(values: Array) -> Iterable[Any]:
    if values.dtype.kind == "U":
        return map(spreadsheet_text, values.tolist())
    return np.where(np.isnan(values), "", values.astype(object)).tolist()


def _write_workbook(path: Path, names: Sequence[str], columns: Sequence[Array]) -> None:
    import openpyxl

    if len(columns[0]) >= XLSX_ROWS or len(columns) > XLSX_COLUMNS:
        raise ProblemError("The result does not fit in a worksheet; write .csv instead.")
    rows = [names, *zip(*(column.tolist() for column in columns), strict=True)]
    book = openpyxl.Workbook()
    for line, row in enumerate(rows, start=1):
        for position, value in enumerate(row, start=1):
            if isinstance(value, str):
                # openpyxl would otherwise store text that starts with = as a formula.
                book.active.cell(line, position, value).data_type = "s"
            elif not math.isnan(value):
                book.active.cell(line, position, value)
    book.save(path)
