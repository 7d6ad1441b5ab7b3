"""Matrices and vectors: Matrix Market, NumPy, archives, and the columns of a table."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files import archives, harwell_boeing, matrix_market, tables
from lsqfront.files.compression import plain_name
from lsqfront.files.reading import reading, suffix
from lsqfront.files.tables import TableFormat
from lsqfront.files.writing import TABLE_SUFFIXES, write_table
from lsqfront.output import atomic_bytes

READABLE = (".mtx", ".npy", *archives.SUFFIXES, *tables.READABLE)
WRITABLE = (".mtx", ".npy", ".npz", ".mat", ".h5", *TABLE_SUFFIXES)


def is_readable(path: Path) -> bool:
    is_matrix_market = suffix(plain_name(path)) == ".mtx"
    return is_matrix_market or suffix(path) in READABLE or archives.is_archive(path)


def read_array(
    path: Path,
    part: str | None = None,
    usual: str = "A",
    form: TableFormat | None = None,
    infinite: bool = False,
) -> Any:
    """A dense or sparse array.

    `part` names an array in an archive, or a table's columns with commas between them. Without
    it, an archive gives the array named `usual` or its only one, and a table all its numbers.
    Only with `infinite` may a table's cells hold infinity.
    """
    kind = suffix(path)
    if kind in tables.READABLE:
        table = tables.read_table(path, form)
        columns = table.numeric_columns() if part is None else table.picked(part)
        return table.matrix(columns, infinite=infinite)
    with reading(path):
        if archives.is_archive(path):
            archive = archives.open_archive(path)
            return archive.loaders[archive.find(part, usual)]()
        if not is_readable(path):
            shown = [end for end in READABLE if end[1:] not in harwell_boeing.TYPES]
            raise ProblemError(
                f"the name must end in one of {', '.join(shown)}, or in a Harwell-Boeing type "
                "such as .rua."
            )
        if part is not None:
            raise ProblemError(f"it holds one array, so there is no {part!r} to pick.")
        return np.load(path, allow_pickle=False) if kind == ".npy" else matrix_market.read(path)


def write_array(path: Path, x: Array) -> None:
    """Writes `x` in the format that the name ends in. An archive holds it as "x"."""
    kind, columns = suffix(path), x.reshape(len(x), -1)
    if kind in TABLE_SUFFIXES:
        names = ["x"] if columns.shape[1] == 1 else [f"x{k + 1}" for k in range(columns.shape[1])]
        if np.iscomplexobj(x):
            names = [f"{name} {part}" for name in names for part in ("real", "imaginary")]
            columns = np.ascontiguousarray(columns).view(np.float64)
        write_table(path, names, list(columns.T))
        return
    from scipy.io import mmwrite, savemat

    with atomic_bytes(path) as file:
        if kind == ".npy":
            np.save(file, x)
        elif kind == ".npz":
            np.savez(file, x=x)
        elif kind == ".mat":
            savemat(file, {"x": x}, oned_as="column")
        elif kind == ".h5":
            import h5py

            with h5py.File(file, "w") as archive:
                archive["x"] = x
        else:
            mmwrite(file, columns)
