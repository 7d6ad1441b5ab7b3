"""Writes tables. Numbers keep every digit (16 in a workbook), and text stays text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files.reading import suffix
from lsqfront.output import atomic_bytes, atomic_path, spreadsheet_text

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
ROWS_AT_ONCE = 10_000
XLSX_ROWS, XLSX_COLUMNS = 1_048_576, 16_384

_NEEDS_QUOTES = re.compile('[,\t"\r\n]')


def write_table(path: Path, names: Sequence[str], columns: Sequence[Array | Sequence[str]]) -> None:
    """Writes CSV, TSV or xlsx. A column is an array of numbers or a list of text."""
    if suffix(path) == ".xlsx":
        with atomic_bytes(path) as book:
            _write_workbook(book, names, columns)
        return
    join = ("\t" if suffix(path) == ".tsv" else ",").join
    with atomic_path(path) as draft, open(draft, "w", encoding="utf-8", newline="") as file:
        file.write(join(_cells(names)) + "\r\n")
        for start in range(0, len(columns[0]), ROWS_AT_ONCE):
            block = (_cells(column[start : start + ROWS_AT_ONCE]) for column in columns)
            lines = map(join, zip(*block, strict=True))
            # A gap in a single column is quoted, since readers skip an empty line.
            file.write("\r\n".join([line or '""' for line in lines]) + "\r\n")


def _cells(values: Any) -> Iterable[str]:
    if not isinstance(values, np.ndarray):
        return [_quoted(spreadsheet_text(text)) for text in values]
    # orjson prints the shortest exact digits ten times as fast as repr does.
    listed = orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)
    cells = listed.decode()[1:-1].split(",")
    for row in np.flatnonzero(~np.isfinite(values)).tolist():
        cells[row] = "" if math.isnan(values[row]) else str(values[row])
    return cells


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _write_workbook(file: BinaryIO, names: Sequence[str], columns: Sequence[Any]) -> None:
    import openpyxl

    if len(columns[0]) >= XLSX_ROWS or len(columns) > XLSX_COLUMNS:
        raise ProblemError("The result does not fit in a worksheet; write .csv instead.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return None if math.isnan(value) else value
        text = openpyxl.cell.WriteOnlyCell(sheet, value)
        text.data_type = "s"  # Otherwise text that starts with = is stored as a formula.
        return text

    for row in [names, *zip(*columns, strict=True)]:
        sheet.append(list(map(cell, row)))
    sheet.close()  # If its rows do not fit on the disk, no archive is left half open.
    book.save(file)
