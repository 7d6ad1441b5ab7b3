"""The lines of a delimited file or a worksheet, and their cells."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from lsqfront.errors import ProblemError
from lsqfront.files.cells import is_number
from lsqfront.files.tables import TableFormat

SPACES = " "
_SEPARATORS = "\t;|,"  # A comma comes last because it may be the decimal mark.
_JOINT = "\x1f"  # For cells that may hold the file's own separator.


class Row(NamedTuple):
    line: int
    raw: str
    cells: list[str]


class Lines(NamedTuple):
    frame: pl.DataFrame
    """Each row's `line` number, its `raw` text, and its `text` with `joint` between the cells."""
    joint: str
    separator: str | None = None

    def rows(self, frame: pl.DataFrame) -> Iterator[Row]:
        for line, raw, text in frame.iter_rows(buffer_size=20):
            yield Row(line, raw, text.split(self.joint))

    def cells(self, data: pl.DataFrame, header: Sequence[Row]) -> pl.DataFrame:
        """The cells of rows that fit the header or, where there is none, each other."""
        width = max((len(row.cells) for row in header or self.rows(sample(data))), default=1)
        split = data.lazy().select(pl.col("text").str.splitn(self.joint, width + 1))
        cells = split.unnest("text").collect(engine="streaming")
        is_odd = cells[:, -1].str.contains(rf"[^\s{pl.escape_regex(self.joint)}]").fill_null(False)
        if self.separator == SPACES or not header:
            # Nothing else would show which of a short row's cells is the missing one.
            has_last = bool((cells[:, width - 1] != "").any())
            is_odd |= cells[:, max(width - 2 + has_last, 0)].is_null()
        for row in self.rows(data.filter(is_odd)):
            rule = f"{'the header has' if header else 'others have'} {width}."
            rule += " Quote numbers with commas, or name the --separator." * (self.separator == ",")
            raise ProblemError(f"line {row.line} has {len(row.cells)} cells but {rule}")
        return cells[:, :width]


def sample(frame: pl.DataFrame) -> pl.DataFrame:
    """The rows that the layout is judged from: as many as hold any usual preamble."""
    lengths = frame["raw"].head(1000).str.len_bytes().to_numpy()
    return frame.head(max(int((lengths.cumsum() < 20_000).sum()), 5))


def text_lines(path: Path, form: TableFormat) -> Lines:
    try:
        text = path.read_text(encoding=form.encoding)
    except UnicodeError:
        raise ProblemError(
            "the text is not in the expected encoding. Save it as UTF-8 or .xlsx, or name its "
            "encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from None
    declared = re.match(r"sep=(.)\n", text)
    frame = _numbered(pl.Series([text]).str.split("\n").explode(), form)
    frame = frame.filter(pl.col("line") > 1) if declared else frame
    separator = form.separator or (declared[1] if declared else _separator(frame))
    cells = pl.col("text")
    if separator == SPACES:
        frame = frame.with_columns(cells.str.strip_chars().str.replace_all(r"\s{2,}|\t", " "))
    if '"' not in text:
        return Lines(frame, separator, separator)
    # A comment's quotation marks need not pair up.
    unmarked = pl.when(cells.str.starts_with("# ")).then(cells.str.replace_all('"', ""))
    frame = frame.with_columns(unmarked.otherwise(cells))
    end = max(frame["text"].str.contains('"').arg_true().tail(1), default=0) + 1
    plain = frame[end:].with_columns(cells.str.replace_all(separator, _JOINT, literal=True))
    return Lines(pl.concat([_unquoted(frame[:end], separator), plain]), _JOINT, separator)


def sheet_lines(path: Path, form: TableFormat) -> Lines:
    """The named sheet, or the only one that holds numbers."""
    sheets, is_from_library = _sheets(path, data_only=True)
    texts = {
        name: [["" if c.value is None else _shown(c.value) for c in row] for row in rows]
        for name, rows in sheets.items()
        if form.sheet is None or name.casefold() == form.sheet.casefold()
    }
    filled = [name for name, rows in texts.items() if _count_numbers(rows[:1000])]
    if len(filled) != 1:
        names = ", ".join(map(repr, sheets))
        raise ProblemError(f"pick a sheet that holds numbers with --sheet; the sheets are {names}.")
    (name,) = filled
    pairs = zip(chain(*sheets[name]), chain(*_sheets(path, data_only=False)[0][name]), strict=True)
    formulas = [cell for cell, source in pairs if source.data_type == "f"]
    zeros = [cell for cell in formulas if cell.value == 0 and is_from_library]
    empty = [cell for cell in formulas if cell.value is None and cell.data_type == "n"]
    for cell in empty + zeros * (2 * len(zeros) > len(formulas)):
        fix = "Open the workbook in a spreadsheet program, recalculate it and save it."
        raise ProblemError(f"cell {cell.coordinate} holds a formula that was never computed. {fix}")
    width = max(map(len, texts[name]))
    joined = [_JOINT.join(row + [""] * (width - len(row))) for row in texts[name]]
    frame = _numbered(pl.Series(joined), form)
    return Lines(frame.with_columns(pl.col("raw") + _JOINT), _JOINT)  # An empty cell is a gap.


def parquet_cells(path: Path) -> pl.DataFrame:
    kinds = pl.selectors
    row_numbers = kinds.starts_with("__index_level_") & kinds.numeric()
    with path.open("rb") as file:
        frame = pl.read_parquet(file).select(~(kinds.nested() | kinds.binary() | row_numbers))
    frame = frame.with_columns(pl.all().ext.storage())  # Periods are counts of their own step.
    seconds = kinds.duration().dt.total_nanoseconds() / 1e9
    frame = frame.with_columns(kinds.boolean().cast(pl.Int8), seconds)
    return frame.with_columns((~kinds.numeric() | kinds.by_dtype(pl.Float32)).cast(pl.String))


def _sheets(path: Path, data_only: bool) -> tuple[dict[str, list[Any]], bool]:
    """Each sheet's rows, and whether a library wrote them, which stores formulas uncomputed."""
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state a size that is too small.
        sheets = {sheet.title: list(sheet.rows) for sheet in book.worksheets}
    return sheets, getattr(book.calculation, "calcId", 0) == 124519


def _shown(value: Any) -> str:
    return str(value.total_seconds() if isinstance(value, timedelta) else value)


def _numbered(texts: pl.Series, form: TableFormat) -> pl.DataFrame:
    frame = pl.DataFrame({"raw": texts, "text": texts}).with_row_index("line", 1)
    return frame[max((form.header_line or 0) - 1, 0) :]


def _separator(frame: pl.DataFrame) -> str:
    """The separator that sets the most numbers apart; spaces only where few rows have another."""
    starts = frame.head(100_000).filter(pl.col("raw").str.contains(r"^[^#%!].*\d|^\d"))
    lines = [line[:2000] for line in sample(starts)["raw"][-200:]]
    split = partial(csv.reader, lines, skipinitialspace=True)
    counts = {s: _count_numbers(r for r in split(delimiter=s) if r[1:]) for s in _SEPARATORS + " "}
    best = max(_SEPARATORS, key=counts.__getitem__)
    rival = max(sum(map(is_number, lines)), counts[best]) + len(lines) / 2
    if 2 * counts[best] < len(lines) and counts[SPACES] > rival:
        return SPACES
    return best if counts[best] else ","


def _unquoted(frame: pl.DataFrame, separator: str) -> pl.DataFrame:
    """A row for each record, which may span lines."""
    lines = (frame["text"] + "\n").to_list()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    starts, texts = [0], []
    try:
        for cells in reader:
            starts.append(reader.line_num)
            texts.append(_JOINT.join(cells))
    except csv.Error as error:
        line = frame["line"][starts[-1]]
        raise ProblemError(f"line {line} has broken quoting: {error}.") from None
    return frame[starts[:-1]].with_columns(text=pl.Series(texts))


def _count_numbers(rows: Iterable[Sequence[str]]) -> int:
    return sum(is_number(cell) for row in rows for cell in row)
