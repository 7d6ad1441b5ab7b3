"""A long delimited file: its unusual rows are judged one by one, and pandas reads the bulk."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, pairwise, repeat
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.files.cells import GAPS
from lsqfront.files.rows import SAMPLE_ROWS, SPACES, Row, split

LONG_CHARACTERS = 1 << 20
"""A shorter file is read in the time that pandas takes to load."""
_GAP_SPELLINGS = ["NaN", *GAPS, *map(str.upper, GAPS), *map(str.title, GAPS)]


@dataclass(frozen=True, eq=False)
class LongText:
    lines: list[str]
    separator: str
    is_usual: Array
    """For each line: whether it is far from both ends, and shaped like most others."""
    telling_rows: list[Row]
    """The other lines, which show all that there is to know of the table's layout."""

    @classmethod
    def of(cls, lines: list[str], separator: str, header_line: int) -> LongText | None:
        """None for a short file, or where a line may not be a row."""
        text = "".join(lines)
        if len(text) < LONG_CHARACTERS or "\0" in text or not separator.isascii():
            return None
        if '"' in text and not _quotes_close(lines, separator):
            return None
        if separator == SPACES:
            widths = np.fromiter(map(len, map(str.split, lines)), int, len(lines))
        else:
            widths = np.fromiter(map(str.count, lines, repeat(separator)), int, len(lines))
        is_usual = widths == np.bincount(widths).argmax()
        is_usual[_blank_or_comment_lines(text, separator)] = False
        is_usual[: header_line + SAMPLE_ROWS] = is_usual[-SAMPLE_ROWS:] = False
        is_usual[is_usual.argmax()] = False  # One stands for them all.
        telling = np.flatnonzero(~is_usual).tolist()
        rows = split([lines[index] for index in telling], separator)
        if len(rows) != len(telling):
            return None
        rows = [Row(index + 1, row.cells) for index, row in zip(telling, rows, strict=True)]
        return cls(lines, separator, is_usual, rows)

    def body(self, data_lines: Sequence[int], width: int) -> Body:
        """These telling rows, and the usual ones between them."""
        kept = self.is_usual.copy()
        kept[: data_lines[0]] = kept[data_lines[-1] :] = False
        kept[np.array(data_lines) - 1] = True
        # pandas takes the number of columns from the first line.
        text = self.separator.join(map(str, range(width))) + "\n"
        text += "".join(compress(self.lines, kept.tolist()))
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
        frame = self._read(columns, decimal=decimal, na_values=_GAP_SPELLINGS)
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


def _quotes_close(lines: Sequence[str], separator: str) -> bool:
    """Whether each quoted cell is well formed, and ends on its own line."""
    quoted = [line for line in lines if '"' in line]
    rows = csv.reader(quoted, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return sum(1 for _ in rows) == len(quoted)
    except csv.Error:
        return False


def _blank_or_comment_lines(text: str, separator: str) -> Array:
    """The index of each later line that is empty, or starts with #, but for padding."""
    pattern = rf'\n[^\S\n]*+(?:["{re.escape(separator)}][^\S\n]*+)*+(?=[#\n])'
    ends = [0, *(match.end() for match in re.finditer(pattern, text))]
    return np.cumsum([text.count("\n", *span) for span in pairwise(ends)], dtype=int)
