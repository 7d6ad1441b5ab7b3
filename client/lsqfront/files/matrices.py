"""Matrices and vectors: Matrix Market, NumPy, MATLAB, and the columns of a table."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files import tables
from lsqfront.files.reading import reading, suffix
from lsqfront.files.rows import TableFormat
from lsqfront.files.writing import TABLE_SUFFIXES, write_table
from lsqfront.output import atomic_bytes

ARCHIVES = (".npz", ".mat")
READABLE = (".mtx", ".npy", *ARCHIVES, *tables.READABLE)
WRITABLE = (".mtx", ".npy", *ARCHIVES, *TABLE_SUFFIXES)


def read_array(
    path: Path, part: str | None = None, usual: str = "A", form: TableFormat | None = None
) -> Any:
    """A dense or sparse array.

    `part` names an array in an archive, or a table's columns with commas between them. Without
    it, an archive gives the array named `usual` or its only one, and a table all its numbers.
    """
    kind = suffix(path)
    if kind in tables.READABLE:
        table = tables.read_table(path, form)
        return table.matrix(table.numeric_columns() if part is None else table.picked(part))
    with reading(path):
        if kind in ARCHIVES:
            return _pick(
                _numpy_arrays(path) if kind == ".npz" else _matlab_arrays(path), part, usual
            )
        if kind not in READABLE:
            raise ProblemError(f"the name must end in one of {', '.join(READABLE)}.")
        if part is not None:
            raise ProblemError(f"it holds one array, so there is no {part!r} to pick.")
        if kind == ".npy":
            return np.load(path, allow_pickle=False)
        from scipy.io import mmread

        return mmread(path, spmatrix=False)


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
        else:
            mmwrite(file, columns)


def _numpy_arrays(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as archive:
        if {"format", "shape", "data"} <= set(archive):
            return {"A": sp.load_npz(path)}
        return dict(archive)


def _matlab_arrays(path: Path) -> dict[str, Any]:
    """The numeric variables, and the numeric fields of structs such as SuiteSparse's Problem."""
    from scipy.io import loadmat

    try:
        variables = loadmat(path, spmatrix=False)
    except NotImplementedError:
        raise ProblemError("MATLAB's v7.3 format is not read; save it with -v7.") from None
    fields = {
        field: value[field].item()
        for value in variables.values()
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1
        for field in value.dtype.names
    }
    return {
        name: value
        for name, value in (fields | variables).items()
        if sp.issparse(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
    }


def _pick(arrays: Mapping[str, Any], part: str | None, usual: str) -> Any:
    if (name := part or usual) in arrays:
        return arrays[name]
    if part is None and len(arrays) == 1:
        return next(iter(arrays.values()))
    raise ProblemError(
        f"it has no array {name!r}, only {', '.join(map(repr, arrays)) or 'other things'}. "
        "Pick one as FILE:NAME."
    )
