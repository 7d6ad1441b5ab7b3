"""Tables as people save them, with columns picked by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files import cells
from lsqfront.files.gaps import Missing, advice
from lsqfront.files.reading import reading, suffix
from lsqfront.models.time_steps import in_steps

if TYPE_CHECKING:
    import polars as pl

READABLE = (".csv", ".tsv", ".tab", ".txt", ".dat", ".rdb", ".xlsx", ".xlsm", ".parquet")
_IS_A_GAP = "is a gap. Fill the cell, or delete the row."
_IS_AN_EMPTY_SIDE = "is a gap. For no limit, write inf on an upper side or -inf on a lower."
_NO_LIMIT = 1e20
"""From this size on, other solvers' files mean no limit, and not a missing value."""


@dataclass(frozen=True)
class TableFormat:
    """What a file may leave open. None means that the file's own content must settle it."""

    encoding: str = "utf-8-sig"
    separator: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    sheet: str | None = None
    date_format: str | None = None
    missing: Missing = field(default_factory=Missing)


@dataclass(frozen=True, eq=False)
class Column:
    position: int
    """Counted from 1, with empty columns left out."""
    headings: tuple[str, ...]
    source: pl.Series
    plain: Array
    """The cells that are numbers as they stand, and NaN for the others."""

    @property
    def name(self) -> str:
        return self.headings[0] if self.headings else f"column {self.position}"

    @cached_property
    def cells(self) -> list[str]:
        return self.source.cast(str).fill_null("").to_list()

    @cached_property
    def head(self) -> pl.Series:
        """The first cells that are not gaps."""
        first = cells.tidied(self.source.head(1000)).drop_nulls()
        return (cells.tidied(self.source).drop_nulls() if first.is_empty() else first).head(200)

    @cached_property
    def is_numeric(self) -> bool:
        """True even if some cells are spoilt, so that they are reported and not passed over."""
        return bool(np.isfinite(self.plain[:200]).any()) or any(map(cells.is_number, self.head))

    def joined(self, others: Sequence[Column]) -> Column:
        """One column of dates, from those that hold their parts."""
        text = reduce(lambda a, b: a + " " + b, (cells.tidied(c.source) for c in (self, *others)))
        return replace(self, source=text, plain=self.plain * np.nan) if others else self


class Axis(NamedTuple):
    values: Array
    """Numbers as they are, or dates counted in `unit` from `origin`."""
    moments: Array | None = None
    unit: str = ""
    origin: str = ""


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    columns: Sequence[Column]
    lines: Any
    form: TableFormat
    separator: str | None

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
        if self.columns[0] in columns and not columns[0].headings and self.columns[-1].headings:
            doubt = "the first column has no name, so it may only number the rows."
            self.refuse(f"{doubt} Pick the columns to use; it has {listed(self.columns)}.")
        return columns

    def numbers(self, column: Column, gaps: bool = False, infinite: bool = False) -> Array:
        """The column's values. With `gaps`, a gap is NaN; without, an error.

        With `infinite` a cell may hold infinity, as the side of a limit does.
        """
        missing = self._missing(column)
        values = self._spelt(column, missing.marks, infinite)
        if (is_gap := missing.gaps(values)).any() and not gaps:
            self.refuse_cell(column, is_gap.argmax(), _IS_AN_EMPTY_SIDE if infinite else _IS_A_GAP)
        known = values[~is_gap] if is_gap.any() else values
        readings = known[abs(known) < _NO_LIMIT] if infinite else known
        if (code := missing.suspect(readings)) is not None:
            self.refuse_cell(column, (values == code).argmax(), advice(code))
        return values if known is values else np.where(is_gap, np.nan, values)

    def matrix(
        self, columns: Sequence[Column], gaps: bool = False, infinite: bool = False
    ) -> Array:
        return np.column_stack([self.numbers(column, gaps, infinite) for column in columns])

    def labels(self, column: Column) -> Array:
        """The column's numbers, or its words if any cell is one. No number is suspect."""
        missing = self._missing(column)
        texts = cells.tidied(column.source, missing.marks)
        if texts.has_nulls():
            self.refuse_cell(column, texts.is_null().to_numpy().argmax(), _IS_A_GAP)
        if all(map(cells.is_number, texts.unique())):
            return self._spelt(column, missing.marks)
        return texts.to_numpy().astype(str)

    def is_dated(self, column: Column) -> bool:
        """Whether the column's first cells are dates or times, perhaps as digits alone."""
        from lsqfront.files import dates

        style = self.form.date_format
        if style == "none" or (not style and abs(column.plain[0]) < 1e4) or column.head.is_empty():
            return False
        try:
            if column.is_numeric and not (style or dates.are_like_dates(column.head)):
                return False
            dates.moments(column.head[:1], style)
        except dates.UnreadableError as error:
            return error.is_ambiguous or not (style is None or column.is_numeric)
        return True

    def axis(self, column: Column, gaps: bool = False) -> Axis:
        from lsqfront.files import dates

        if column.is_numeric and not self.is_dated(column):
            return Axis(self.numbers(column, gaps))
        texts = cells.tidied(column.source, self._missing(column).marks)
        known = texts.is_not_null().to_numpy()
        if not (known.any() if gaps else known.all()):
            self.refuse_cell(column, known.argmin(), _IS_A_GAP)
        try:
            found = dates.moments(texts.drop_nulls(), self.form.date_format)
        except dates.UnreadableError as error:
            self.refuse_cell(column, np.flatnonzero(known)[error.row], error.reason)
        values, moments = np.full(len(known), np.nan), np.full(len(known), "NaT", found.dtype)
        (values[known], unit), moments[known] = in_steps(found), found
        return Axis(values, moments, unit, texts.drop_nulls()[int(found.argmin())])

    def refuse(self, reason: str) -> NoReturn:
        raise ProblemError(f"{self.path}: {reason}")

    def refuse_cell(self, column: Column, row: int | np.integer, reason: str) -> NoReturn:
        self.refuse(f"line {self.lines[row]}, {column.name!r}: {column.cells[int(row)]!r} {reason}")

    def _missing(self, column: Column) -> Missing:
        """The marks for every column, and those given as COLUMN=CODE for this one."""
        marks = (mark.rpartition("=") for mark in self.form.missing.marks)
        return Missing(tuple(c for name, _, c in marks if not name or self.column(name) is column))

    @cached_property
    def _decimals(self) -> set[str | None]:
        """The marks that the first rows prove."""
        return {cells.proven_decimal(column.head) for column in self.columns[:50]} - {None}

    def _spelt(self, column: Column, marks: Sequence[str], infinite: bool = False) -> Array:
        """The values, with NaN at the gaps that are not numbers."""
        shown = {self.form.decimal} if self.form.decimal else self._decimals
        # A number in a file with types, and so no separator, needs no decimal mark.
        is_plain = not self.separator or shown == {"."} or not (shown or self.separator == ";")
        others = np.flatnonzero(~np.isfinite(column.plain))
        are_gaps = not others.size or cells.tidied(column.source[others], marks).is_null().all()
        if is_plain and are_gaps:
            return column.plain
        texts = cells.tidied(column.source, marks)
        if infinite and (infinities := cells.infinities(texts)).is_not_null().any():
            is_infinite = infinities.is_not_null()
            source, plain = (
                texts.set(is_infinite, None),
                np.where(is_infinite, np.nan, column.plain),
            )
            rest = self._spelt(replace(column, source=source, plain=plain), marks)
            return np.where(is_infinite, infinities, rest)
        point, comma = (values.to_numpy() for values in cells.spelt(texts, column.name).values())
        if not self.form.decimal and (telling := np.isnan(point) != np.isnan(comma)).any():
            shown = {"," if np.isnan(point[telling.argmax()]) else "."}
        may_group = self.separator == ";" or texts.str.contains(",").any()
        if len(shown) != 1 and may_group and (differs := (point != comma) & ~np.isnan(point)).any():
            doubt = "may have three decimals or a thousands mark. Give --decimal point or comma."
            self.refuse_cell(column, differs.argmax(), doubt)
        values = comma if shown == {","} else point
        if (spoilt := ~np.isfinite(values) & texts.is_not_null().to_numpy()).any():
            reason = "is not a finite number. Mend the cell, or name it with --missing."
            self.refuse_cell(column, spoilt.argmax(), reason)
        return values


def read_table(path: Path, form: TableFormat | None = None) -> Table:
    """A workbook, a Parquet file, or delimited text under any other name."""
    import polars as pl  # Commands with no table do not load it.

    from lsqfront.files import layout, rows

    form, kind = form or TableFormat(), suffix(path)
    with reading(path):
        frame, separator = rows.parquet_cells(path) if kind == ".parquet" else None, None
        if kind == ".csv" and path.is_file() and form == TableFormat(missing=form.missing):
            frame = layout.regular_cells(path)
        if frame is not None:
            names, numbers = [frame.columns], np.arange(len(frame)) + 1 + (kind == ".csv")
        else:
            lines = (rows.sheet_lines if kind.startswith(".xls") else rows.text_lines)(path, form)
            header, data = layout.header_and_data(lines, form.header_line)
            frame, separator = lines.cells(data, header), lines.separator
            names, numbers = [row.cells for row in header], data["line"].to_numpy()
    above = zip_longest([""] * frame.width, *names, fillvalue="")
    headings = (tuple(filter(None, map(str.strip, texts))) for texts in above)
    plain = (column.to_numpy() for column in frame.cast(pl.Float64, strict=False))
    found = map(Column, range(frame.width), headings, frame, plain)
    filled = [c for c in found if c.headings or c.is_numeric or len(c.head)]
    if not (len(frame) and any(column.is_numeric for column in filled)):
        raise ProblemError(f"{path}: it holds no rows of numbers.")
    columns = [replace(column, position=place) for place, column in enumerate(filled, start=1)]
    return Table(path, columns, numbers, form, separator)


def listed(columns: Sequence[Column]) -> str:
    return ", ".join(repr(c.name) if c.headings else str(c.position) for c in columns[:30])


def _without_unit(name: str) -> str:
    return re.sub(r"(?<=.)[(\[][^()\[\]]*[)\]]$", "", cells.name_key(name))
