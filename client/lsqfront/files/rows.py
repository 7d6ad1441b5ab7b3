"""Splits a delimited file or a workbook into rows of text."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lsqfront.errors import ProblemError
from lsqfront.files.cells import is_number
from lsqfront.files.gaps import Missing

SAMPLE_ROWS = 200
SAMPLE_CHARACTERS = 2000
"""Of each line, for judging the separator."""
SPACES = " "
# A comma comes last because it may be the decimal mark.
SEPARATORS = ("\t", ";", "|", ",")


@dataclass(frozen=True)
class TableFormat:
    """What a file may leave open. None means that the file's own content must settle it."""

    encoding: str = "utf-8-sig"
    separator: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    """The line that names the columns, counted from 1; 0 if there is none."""
    sheet: str | None = None
    missing: Missing = field(default_factory=Missing)


class Row(NamedTuple):
    line: int
    cells: list[str]


def delimited_lines(path: Path, form: TableFormat) -> tuple[list[str], str]:
    """The lines, and the separator between their cells."""
    try:
        with path.open(encoding=form.encoding) as file:
            lines = file.readlines()
    except UnicodeError:
        raise ProblemError(
            "the text is not in the expected encoding. Save it as UTF-8, or name its encoding, "
            "such as --encoding cp1252 or --encoding utf-16."
        ) from None
    declared = re.fullmatch(r"sep=(.)\n", lines[0]) if lines else None
    if declared:
        lines[0] = "\n"
    first = form.header_line or 0
    starts = (line[:SAMPLE_CHARACTERS] for line in lines[first : first + SAMPLE_ROWS])
    sample = list(filter(str.strip, starts))
    return lines, form.separator or (declared[1] if declared else _separator(sample))


def sheet_rows(path: Path, form: TableFormat) -> list[Row]:
    """The rows of the named sheet, or of the only sheet that holds numbers."""
    import openpyxl

    book = openpyxl.load_workbook(path, data_only=True)
    sheets = {
        sheet.title: [
            Row(line, ["" if value is None else str(value) for value in values])
            for line, values in enumerate(sheet.iter_rows(values_only=True), start=1)
        ]
        for sheet in book.worksheets
        if form.sheet is None or sheet.title.casefold() == form.sheet.casefold()
    }
    filled = [rows for rows in sheets.values() if _count_numbers(rows[:SAMPLE_ROWS])]
    if len(filled) != 1:
        names = ", ".join(map(repr, book.sheetnames))
        raise ProblemError(f"pick a sheet that holds numbers with --sheet; the sheets are {names}.")
    return filled[0]


def _separator(sample: Sequence[str]) -> str:
    """The separator that sets the most numbers apart; spaces only where few rows have another."""
    counts = {
        separator: _count_numbers(row for row in split(sample, separator) if len(row.cells) > 1)
        for separator in SEPARATORS
    }
    best = max(counts, key=counts.__getitem__)
    if 2 * counts[best] >= len(sample):
        return best
    in_rows = _count_numbers(row for row in split(sample, SPACES) if len(row.cells) > 1)
    if in_rows > max(_count_numbers(split(sample, ",")), counts[best]) + len(sample) / 2:
        return SPACES
    return best if counts[best] else ","


def split(lines: Sequence[str], separator: str, strict: bool = False) -> list[Row]:
    """The rows of these lines, numbered from 1."""
    reader = cell_reader(lines, separator, strict)
    try:
        return [Row(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise ProblemError(f"line {reader.line_num} has broken quoting: {error}.") from None


def cell_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    if separator == SPACES:
        lines = (line.strip().replace("\t", " ") for line in lines)
    else:
        lines = (line if line.strip() else "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _count_numbers(rows: Iterable[Row]) -> int:
    return sum(is_number(cell) for row in rows for cell in row.cells)
