"""Matrix Market files.

SciPy's reader is quick, but takes what it can from each line and skips the rest: to it 1.0D+03
and 1,5 are both 1. So it is given only lines that are known to match their header.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from lsqfront.errors import ProblemError
from lsqfront.files.compression import decompressed
from lsqfront.files.entries import MIRRORS, mirrored, require_plausible

BLOCK_BYTES = 1 << 18
NUMBERS = {"pattern": 0, "real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2}
_BANNER = re.compile(
    rf"\W*matrixmarket\s+matrix\s+(coordinate|array(?!\s+pattern))\s+({'|'.join(NUMBERS)})"
    rf"\s+(general|{'|'.join(MIRRORS)})\s*"
)
_NUMBER = rb"[+-]?(?:(?:0++\.?0*+|\.0++)(?:[edq][+-]?0++)?|0*+\.0++[+-]000|inf|infinity|nan)"
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
# Comments, Fortran's exponents (which lose their letter at three digits), and leading plus signs.
_RESPELLINGS = [
    (re.compile(rb"%.*"), b""),
    (re.compile(rb"[dDqQ]"), b"e"),
    (re.compile(rb"-(?<=\d-)"), b"e-"),
    (re.compile(rb"\+(?<=\d\+)"), b"e+"),
    (re.compile(rb"\+(?<![eE]\+)"), b""),
]


@dataclass(frozen=True)
class _Header:
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, int]
    count: int
    lines: int

    @property
    def indices(self) -> int:
        return 2 if self.layout == "coordinate" else 0

    def plain(self) -> bytes:
        """As many lines, which make SciPy return the entries as they are stored."""
        field = "real" if NUMBERS[self.field] == 1 else self.field
        sizes = (*self.shape, self.count) if self.indices else (self.count, 1)
        banner = f"%%MatrixMarket matrix {self.layout} {field} general\n"
        return (banner + "%\n" * (self.lines - 2) + " ".join(map(str, sizes)) + "\n").encode()


def read(path: Path) -> Any:
    from scipy.io import mmread

    text = io.BytesIO()
    with decompressed(path) as file:
        header = _header(file)
        text.write(header.plain())
        text.writelines(_checked_blocks(file, header))

    def place(entry: int) -> str:
        text.seek(0)
        filled = (n for n, line in enumerate(text, 1) if n > header.lines and line.strip())
        return f"line {next(islice(filled, entry, None))}"

    text.seek(0)
    stored = mmread(text, spmatrix=False)
    values = stored.data if header.indices else stored.ravel()
    if "integer" in header.field and (fractions := values != np.rint(values)).any():
        raise ProblemError(
            f"{place(fractions.argmax())} holds {values[fractions][0]}, but the header says "
            f"{header.field}. Change that to real."
        )
    if header.indices:
        return mirrored(stored, header.symmetry, place)
    if header.symmetry == "general":
        return values.reshape(header.shape, order="F")
    columns, rows = np.triu_indices(header.shape[0], header.symmetry == "skew-symmetric")
    triangle = sp.coo_array((values, (rows, columns)), header.shape)
    return mirrored(triangle, header.symmetry, place).toarray()


def _header(file: IO[bytes]) -> _Header:
    first = file.readline(200).decode("ascii", "ignore")
    if not (banner := _BANNER.fullmatch(first.lower())):
        raise ProblemError(
            f"line 1 is {first.strip()[:80]!r}, not a header such as "
            "'%%MatrixMarket matrix coordinate real general'."
        )
    layout, field, symmetry = banner.groups()
    uncommented = enumerate((line.partition(b"%")[0].split() for line in file), 2)
    number, sizes = next(((n, words) for n, words in uncommented if words), (2, []))
    names = ["rows", "columns", "entries"][: 2 if layout == "array" else 3]
    if len(sizes) != len(names) or not all(map(bytes.isdigit, sizes)):
        raise ProblemError(f"line {number} must hold the numbers of {', '.join(names)}.")
    rows, columns, *stated = map(int, sizes)
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    count = stated[0] if stated else rows * columns if symmetry == "general" else triangle
    require_plausible((rows, columns), count, symmetry)
    return _Header(layout, field, symmetry, (rows, columns), count, number)


def _checked_blocks(file: IO[bytes], header: _Header) -> Iterator[bytes]:
    """The entries in SciPy's spelling, on their own lines.

    With every digit made 0, a block has few distinct lines, and only those need matching.
    """
    fields = [rb"\+?0++"] * header.indices + [_NUMBER] * NUMBERS[header.field]
    entry = re.compile(rb"[ \t]*+%b[ \t\r]*+(?:%%.*)?" % rb"[ \t]++".join(fields), re.IGNORECASE)
    first, left = header.lines + 1, header.count
    while block := file.read(BLOCK_BYTES) + file.readline():
        block = block if block.endswith(b"\n") else block + b"\n"
        forms = block.translate(_DIGITS_TO_ZERO).split(b"\n")[:-1]
        distinct = set(forms)
        others = {form for form in distinct if not entry.fullmatch(form)}
        if wrong := {form for form in others if form.partition(b"%")[0].strip(b" \t\r")}:
            at = next(k for k, form in enumerate(forms) if form in wrong)
            raise ProblemError(f"line {first + at} " + _mismatch(block.split(b"\n")[at], header))
        filled = (
            [k for k, f in enumerate(forms) if f not in others] if others else range(len(forms))
        )
        if len(filled) > left:
            raise ProblemError(
                f"line {first + filled[left]} is past the {header.count:,} entries that line "
                f"{header.lines} announces for a {header.symmetry} matrix."
            )
        first, left, sample = first + len(forms), left - len(filled), b"\n".join(distinct)
        for pattern, spelling in _RESPELLINGS:
            if pattern.search(sample):
                block, sample = pattern.sub(spelling, block), pattern.sub(spelling, sample)
        yield block
    if left:
        raise ProblemError(
            f"it ends at line {first - 1} with {header.count - left:,} of the {header.count:,} "
            f"entries that line {header.lines} announces."
        )


def _mismatch(line: bytes, header: _Header) -> str:
    numbers = ([], ["one number"], ["a real part", "an imaginary part"])[NUMBERS[header.field]]
    fields = ", ".join(["a row", "a column"][: header.indices] + numbers)
    return (
        f"is {line.strip().decode(errors='replace')[:80]!r}, but an entry of this {header.layout} "
        f"{header.field} file is: {fields}."
        + (" Write decimal points, and spaces between the fields." if b"," in line else "")
    )
