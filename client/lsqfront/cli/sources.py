"""Arrays named on the command line."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import scipy.sparse as sp

from lsqfront.cli.arguments import Input
from lsqfront.errors import ProblemError
from lsqfront.files import archives, matrices, tables
from lsqfront.files.gaps import advice
from lsqfront.files.reading import reading, suffix
from lsqfront.files.tables import TableFormat


@dataclass(frozen=True)
class Source:
    """An array on the command line: a number, FILE, or FILE:NAME for a part of a file."""

    path: Path | None
    part: str | None = None
    number: float = 0.0

    @property
    def is_archive(self) -> bool:
        return self.path is not None and archives.is_archive(self.path)


class Reader:
    """Reads the arrays of one command, and keeps those of each archive to one struct or group."""

    def __init__(self, form: TableFormat | None = None) -> None:
        self._form = form or TableFormat()
        self._archives: dict[Path, archives.Archive] = {}
        self._first_names: dict[Path, str] = {}

    def bound(self, source: Source, usual: str, names: dict[Path, str] | None = None) -> Any:
        """No number is suspect here, since 1e20 and its like stand for no bound."""
        array = self._read(source, usual, dict(names or {}), is_bound=True)
        return vector(self._without_gaps(source, array, is_bound=True))

    def limit(self, matrix: Source, usual: str, **sides: Source) -> list[Any]:
        """A matrix, and then the vectors that go with it, each under its usual name."""
        names: dict[Path, str] = {}
        left = self._matrix(matrix, usual, names)
        readers = {"c": self._centre, "groups": self.groups}
        return [left, *(readers.get(n, self.bound)(side, n, names) for n, side in sides.items())]

    def system(self, matrix: Source, target: Source, usual: str) -> tuple[Any, Any]:
        """A matrix and its right-hand side. `usual` holds their usual names in an archive."""
        names: dict[Path, str] = {}
        left = self._matrix(matrix, usual[0], names)
        right = self._without_gaps(target, self._read(target, usual[1], names))
        # MATLAB files store a vector as a row as often as a column.
        is_vector = left.shape[0] > 1 or np.shape(right) == (1, 1)
        return left, vector(right) if is_vector else right

    def _centre(self, source: Source, usual: str, names: dict[Path, str]) -> Any:
        return vector(self._without_gaps(source, self._read(source, usual, dict(names))))

    def groups(self, source: Source, usual: str, names: dict[Path, str] | None = None) -> Any:
        """A label for each row, or the number of rows in each run."""
        if source.path and source.part and suffix(source.path) in tables.READABLE:
            table = tables.read_table(source.path, self._form)
            groups = table.labels(table.column(source.part))
        else:
            groups = self.bound(source, usual, names)
        # Files hold whole numbers as floats.
        is_count = groups.size == 1 and groups.dtype.kind in "iuf" and groups.item() % 1 == 0
        return int(groups.item()) if is_count else groups

    def _matrix(self, source: Source, usual: str, names: dict[Path, str]) -> Any:
        matrix = self._without_gaps(source, self._read(source, usual, names))
        if np.ndim(matrix) != 2:
            raise ProblemError(
                f"{source.path or source.number} is not a matrix: its shape is {np.shape(matrix)}."
            )
        return matrix

    def _without_gaps(self, source: Source, array: Any, is_bound: bool = False) -> Any:
        """Refuses what a table's reader refuses in its own cells."""
        if source.path is None or suffix(source.path) in tables.READABLE:
            return array
        missing, is_dense = self._form.missing, not sp.issparse(array)
        values = np.atleast_1d(array) if is_dense else array.tocoo().data
        if values.dtype.kind not in "iufc":
            return array
        found, reason = missing.gaps(values), "is a gap. Fill it, or delete its row."
        may_hold_codes = is_dense and not is_bound and values.dtype.kind != "c"
        if may_hold_codes and not found.any() and (code := missing.suspect(values)) is not None:
            found, reason = values == code, advice(code)
        if found.any():
            first = int(found.argmax())
            coords = np.nonzero(found) if is_dense else [c[found] for c in array.tocoo().coords]
            place = ", ".join(str(axis[0] + 1) for axis in coords)
            name = f"{source.path}:{source.part}" if source.part else source.path
            raise ProblemError(f"{name}, entry ({place}): {values.flat[first]:.10g} {reason}")
        return array

    def _read(
        self, source: Source, usual: str, names: dict[Path, str], is_bound: bool = False
    ) -> Any:
        """`names` passes a matrix's file and full name on to its right-hand side."""
        if source.path is None:
            return source.number
        if not source.is_archive:
            return matrices.read_array(source.path, source.part, usual, self._form, is_bound)
        file = source.path.resolve()
        with reading(source.path):
            if file not in self._archives:
                self._archives[file] = archives.open_archive(source.path)
            archive, matrix = self._archives[file], names.get(file)
            usual = archive.aliases.get(usual, usual)
            name = archive.find(source.part, usual, matrix or self._first_names.get(file))
            if name == matrix and source.part is None:
                raise ProblemError(
                    f"it has no array {usual!r} to go with {name!r}; name the TARGET."
                )
            names[file] = name
            self._first_names.setdefault(file, name)
            return archive.loaders[name]()


def vector(values: Any) -> Any:
    """A dense array, with a row or a column made flat."""
    array = values.toarray() if sp.issparse(values) else np.asarray(values)
    return array.ravel() if array.ndim == 2 and 1 in array.shape else array


class SourceType(click.ParamType):
    name = "file"

    def convert(self, value: Any, param: Any, ctx: Any) -> Source:
        if not os.path.exists(value):
            for colon in re.finditer(":", value):
                if os.path.isfile(file := value[: colon.start()]):
                    return Source(Input().convert(file, param, ctx), value[colon.end() :])
            try:
                return Source(None, number=float(value))
            except ValueError:
                pass
        return Source(Input().convert(value, param, ctx))
