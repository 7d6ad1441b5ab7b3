"""Harwell-Boeing and Rutherford-Boeing files (Duff, Grimes and Lewis, 1992 and 1997)."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files.compression import decompressed
from lsqfront.files.entries import mirrored, require_plausible

SYMMETRIES = {
    "u": "general",
    "r": "general",
    "s": "symmetric",
    "z": "skew-symmetric",
    "h": "hermitian",
}
TYPES = tuple(f"{field}{symmetry}a" for field in "rcip" for symmetry in SYMMETRIES)
SUFFIXES = (".hb", ".rb", *(f".{kind}" for kind in TYPES))
MOST_FIELDS = 1000
_FORMAT = re.compile(r"\((?:[^()]|\([^()]*\))*\)")
_WHOLE = re.compile(r"(?: *+\d++)*+")
_EXPLICIT = re.compile(r"(?: *+[+-]?\d*+\.\d*+[Ee][+-]\d++(?!\S))*+")


def read(path: Path) -> dict[str, Any]:
    """The matrix as "A", and any right-hand sides as "b"."""
    with decompressed(path) as file:
        cards = _Cards([line.decode("latin-1").rstrip() for line in file])
    _title, totals, description, layout = (cards.take() for _ in range(4))
    kind, sizes = description[:3].lower(), description[3:].split()[:3]
    if kind not in TYPES or len(sizes) < 3 or not all(map(str.isdecimal, sizes)):
        raise ProblemError(
            f"line 3 is {' '.join(description.split())[:80]!r}, not the type of an assembled "
            "matrix, such as RUA, and its numbers of rows, columns and entries."
        )
    rows, columns, count = map(int, sizes)
    require_plausible((rows, columns), count, SYMMETRIES[kind[1]])
    has_targets = any(map(int, totals.split()[4:5]))
    targets = cards.take() if has_targets else ""
    formats = _FORMAT.findall(layout)
    if len(formats) < 2 + (kind[0] != "p") + has_targets:
        raise ProblemError("line 4 lacks the Fortran format, such as (16I5), of one of the parts.")

    stored = cards.matrix((rows, columns), count, kind[0], formats[:3])

    def place(entry: int) -> str:
        return f"the entry at ({stored.row[entry] + 1}, {stored.col[entry] + 1})"

    arrays = {"A": mirrored(stored, SYMMETRIES[kind[1]], place)}
    if not has_targets:
        cards.require_end()
        return arrays
    width, *entries = map(int, targets[3:].split())
    field = "c" if kind[0] == "c" else "r"
    if targets[0] in "Mm":
        target = cards.matrix((rows, width), entries[0], field, [*formats[:2], formats[-1]])
    else:
        target = cards.values(rows * width, field, formats[-1]).reshape(width, rows).T
    return arrays | {"b": target}


class _Cards:
    """A file's lines, taken in order."""

    def __init__(self, lines: list[str]) -> None:
        self._lines, self._taken = lines, 0

    def take(self) -> str:
        if self._taken == len(self._lines):
            raise ProblemError(f"it ends at line {self._taken}, before all that it announces.")
        self._taken += 1
        return self._lines[self._taken - 1]

    def require_end(self) -> None:
        if any(self._lines[self._taken :]):
            raise ProblemError(f"it goes on after line {self._taken}, where its header ends it.")

    def matrix(self, shape: tuple[int, int], count: int, field: str, formats: list[str]) -> Any:
        pointers = self._numbers(shape[1] + 1, formats[0], int) - 1
        if pointers[0] != 0 or pointers[-1] != count or (np.diff(pointers) < 0).any():
            raise ProblemError(
                f"the column pointers, which end at line {self._taken}, must rise from 1 to "
                f"{count + 1}, one past the number of entries."
            )
        rows = self._numbers(count, formats[1], int) - 1
        if ((rows < 0) | (rows >= shape[0])).any():
            raise ProblemError(
                f"the row indices, which end at line {self._taken}, must be from 1 to {shape[0]}."
            )
        values = self.values(count, field, formats[-1])
        return sp.csc_array((values, rows, pointers), shape).tocoo()

    def values(self, count: int, field: str, form: str) -> Array:
        if field == "c":
            return self._numbers(2 * count, form, float).view(complex)
        return np.ones(count) if field == "p" else self._numbers(count, form, float)

    def _numbers(self, count: int, form: str, kind: type) -> Array:
        from fortranformat import FortranRecordReader

        if math.prod(map(int, re.findall(r"(\d+) *[(A-OQ-Z]", form.upper()))) > MOST_FIELDS:
            raise ProblemError(f"the format {form} on line 4 has too many fields for one line.")
        reader = FortranRecordReader(form)
        per_line, numbers = len(reader.read("")), list[Any]()
        # Numbers that stand apart and in full need no format. That is quicker, and SciPy writes
        # fields that are narrower than it declares.
        unmistakable = _WHOLE if kind is int else _EXPLICIT
        while wanted := min(per_line, count - len(numbers)):
            line = self.take()
            fields = line.split()
            try:
                if len(fields) != wanted or not unmistakable.fullmatch(line):
                    fields = reader.read(line)[:wanted]
                numbers.extend(map(kind, fields))
            except (TypeError, ValueError):
                raise ProblemError(
                    f"line {self._taken} is {line[:80]!r}, not {wanted} numbers as {form}."
                ) from None
        return np.array(numbers, kind)
