"""The numeric variables of a .mat file, and the fields of its structs under dotted names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.errors import ProblemError
from lsqfront.files import hdf5
from lsqfront.files.entries import checked


def arrays(path: Path) -> dict[str, Callable[[], Any]]:
    """Text, cells, objects, arrays of structs and empty arrays are left out."""
    from scipy.io import loadmat, matlab

    with path.open("rb") as file:
        # Every binary version has a zero byte in its header.
        if (header := file.read(128)) and 0 not in header:
            raise ProblemError(
                "it is text, as Octave's save and MATLAB's save -ascii write. Save it with -v7, "
                "or name it .txt if it holds only rows of numbers."
            )
    if matlab.matfile_version(path)[0] == 2:
        return {name.replace("/", "."): load for name, load in hdf5.arrays(path).items()}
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
