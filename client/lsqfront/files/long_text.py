"""A long delimited file: its unusual rows are judged one by one, and pandas reads the bulk."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice, pairwise, repeat
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.files.cells import GAPS
from lsqfront.files.layout import is_entry
from lsqfront.files.rows import SAMPLE_ROWS, SPACES, Row, cell_reader

LONG_CHARACTERS = 1 << 20
"""A shorter file is read in the time that pandas takes to load."""
_GAP_SPELLINGS = ["NaN", *GAPS, *map(str.upper, GAPS), *map(str.title, GAPS)]


@dataclass(frozen=True, eq=False)
class LongText:
    lines: list[str]
    separator: str
    is_usual: Array
    """For each line: whether it is clear of the header and the footer, and as wide as most."""

    @classmethod
    def of(cls, lines: list[str], separator: str, header_line: int) -> LongText | None:
        """None for a short file, or where a line may not be a row."""
        text = "".join(lines)
        if len(text) < LONG_CHARACTERS or "\0" in text or not separator.isascii():
            return None
        if (widths := _widths(lines, separator)) is None:
            return None
        is_usual = np.ones(len(lines), bool)
        is_usual[_blank_or_comment_lines(text, separator)] = False
        is_usual[: header_line + SAMPLE_ROWS] = is_usual[_tail(lines, separator) :] = False
        is_usual &= widths == np.bincount(widths[is_usual], minlength=1).argmax()
        is_usual[is_usual.argmax()] = False  # One stands for them all.
        return cls(lines, separator, is_usual)

    def telling_rows(self) -> list[Row]:
        """The unusual lines, which show the table's layout."""
        return self.rows((np.flatnonzero(~self.is_usual) + 1).tolist())

    def rows(self, numbers: Sequence[int]) -> list[Row]:
        """The lines with these numbers, counted from 1."""
        cells = cell_reader((self.lines[number - 1] for number in numbers), self.separator)
        return list(map(Row, numbers, cells))

    def body(self, data_lines: Sequence[int], width: int) -> Body:
        """These telling rows, and all the usual ones."""
        kept = self.is_usual.copy()
        kept[np.array(data_lines) - 1] = True
        # pandas takes the number of columns from the first line.
        first = self.separator.join(map(str, range(width))) + "\n"
        text = "".join([first, *compress(self.lines, kept.tolist())])
        return Body(text.encode(), self.separator, np.flatnonzero(kept) + 1)


@dataclass(frozen=True, eq=False)
class Body:
    """The rows of data, under a line that numbers the columns."""

    text: bytes
    separator: str
    lines: Any
    """The number in the file of each row's line."""

    def numbers(self, columns: Sequence[int], decimal: str) -> dict[int, Array]:
        """Those of the columns that hold nothing but gaps and plain, finite numbers."""
        frame = self._read(columns, decimal=decimal, na_values=_GAP_SPELLINGS, **_every_digit())
        parsed = {int(name): column.to_numpy() for name, column in frame.items()}
        return {
            index: values.astype(np.float64)
            for index, values in parsed.items()
            if values.dtype.kind in "if" and not np.isinf(values).any()
        }

    def cells(self, column: int) -> list[str]:
        return list(self._read([column], dtype=object, na_filter=False).iloc[:, 0].to_numpy())

    def _read(self, columns: Sequence[int], **options: Any) -> Any:
        import pandas

        return pandas.read_csv(
            io.BytesIO(self.text),
            sep=r"\s+" if self.separator == SPACES else self.separator,
            usecols=columns,
            index_col=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            low_memory=False,
            **options,
        )


def _every_digit() -> dict[str, str]:
    """The option for exact parsing, where pandas needs it. Where it does not, it is deprecated."""
    import pandas

    is_exact = pandas.read_csv(io.StringIO(f"x\n{0.1 + 0.2}")).iat[0, 0] == 0.1 + 0.2
    return {} if is_exact else {"float_precision": "round_trip"}


def _widths(lines: Sequence[str], separator: str) -> Array | None:
    """The number of cells in each line. None if a quoted cell is broken, or spans lines."""
    if separator == SPACES:
        widths = np.fromiter(map(len, map(str.split, lines)), int, len(lines))
    else:
        widths = np.fromiter(map(str.count, lines, repeat(separator)), int, len(lines)) + 1
    quoted = [index for index, line in enumerate(lines) if '"' in line]
    rows = cell_reader(map(lines.__getitem__, quoted), separator, strict=True)
    try:
        counts = list(map(len, rows))
    except csv.Error:
        return None
    if len(counts) < len(quoted):
        return None
    widths[quoted] = counts
    return widths


def _tail(lines: Sequence[str], separator: str) -> int:
    """The index of the last entry but one: the last may be a total, above a footer of any size."""
    rows = map(Row, range(len(lines), 0, -1), cell_reader(reversed(lines), separator))
    return next((row.line - 1 for row in islice(filter(is_entry, rows), 1, None)), 0)


def _blank_or_comment_lines(text: str, separator: str) -> Array:
    """The index of each later line that is empty, or starts with #, but for padding."""
    pattern = rf'\n[^\S\n]*+(?:["{re.escape(separator)}][^\S\n]*+)*+(?=[#\n])'
    ends = [0, *(match.end() for match in re.finditer(pattern, text))]
    return np.cumsum([text.count("\n", *span) for span in pairwise(ends)], dtype=int)
