"""The numeric variables of a .mat file, and the fields of its structs under dotted names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.files import hdf5
from lsqfront.files.entries import checked

NUMERIC_CLASSES = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def arrays(path: Path) -> dict[str, Callable[[], Any]]:
    """Text, cells, objects, arrays of structs and empty arrays are left out."""
    from scipy.io import loadmat, matlab

    if matlab.matfile_version(path)[0] == 2:
        found = hdf5.loaders(path, _is_v73_array, _v73_array)
        # MATLAB keeps the contents of cells and objects under #refs# and #subsystem#.
        return {name.replace("/", "."): load for name, load in found.items() if name[0] != "#"}
    variables = loadmat(path, spmatrix=False)
    return {
        name: partial(checked if sp.issparse(array) else np.asarray, array)
        for variable, value in variables.items()
        if not variable.startswith("__")
        for name, array in _fields(variable, value)
    }


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if sp.issparse(value):
        yield name, value
    elif type(value) is np.ndarray:  # Objects and function handles come as subclasses.
        if value.dtype.names and value.size == 1:
            for field in value.dtype.names:
                yield from _fields(f"{name}.{field}", value[field].item())
        elif value.dtype.kind in "biufc" and value.size:
            yield name, value


def _is_v73_array(item: Any) -> bool:
    # An empty array is stored as the list of its dimensions.
    if hdf5.text(item, "MATLAB_class") not in NUMERIC_CLASSES or item.attrs.get("MATLAB_empty"):
        return False
    return "MATLAB_sparse" in item.attrs or hdf5.is_numeric(item)


def _v73_array(item: Any) -> Any:
    if "MATLAB_sparse" not in item.attrs:
        return hdf5.values(item).T
    # A matrix of zeros has only its column pointers.
    parts = (hdf5.node(item, name) for name in ("data", "ir", "jc"))
    data, rows, pointers = (np.zeros(0) if p is None else hdf5.values(p).ravel() for p in parts)
    shape = np.asarray(item.attrs["MATLAB_sparse"]).item(), len(pointers) - 1
    return checked(sp.csc_array((data, rows.astype(np.int64), pointers.astype(np.int64)), shape))
