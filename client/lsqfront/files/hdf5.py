"""The numeric arrays of an HDF5 file. Nothing is read from any other file that it points to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files.entries import checked

SUFFIXES = (".h5", ".hdf5", ".hdf", ".h5ad", ".nxs", ".nx")
MOST_UNBACKED_BYTES = 1 << 28
BEST_COMPRESSION = 2000
"""Deflate reaches about half of this, on a constant array."""
_SPARSE = {"csr": sp.csr_array, "csc": sp.csc_array}
_MATLAB_NUMBERS = re.compile(r"double|single|logical|u?int\d+")


class ElsewhereError(ProblemError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name!r} is kept in another file, which is not followed. Name that file, or copy "
            "the values into this one."
        )


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    import h5py

    with h5py.File(path, "r") as file:
        yield file


def node(group: Any, name: str) -> Any:
    """The group or dataset of this name, or None."""
    import h5py

    for step in PurePosixPath(name).parts:
        if step == "/":
            group = group.file["/"]
            continue
        link = group.get(step, getlink=True) if isinstance(group, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            raise ElsewhereError(name)
        if link is None:
            return None
        group = node(group, link.path) if isinstance(link, h5py.SoftLink) else group[step]
    return group


def arrays(path: Path) -> dict[str, Callable[[], Any]]:
    """For the name of each array, a function that reads it. Other arrays may be huge."""

    def read(name: str) -> Any:
        with opened(path) as file:
            return _array(node(file, name))

    links: list[str] = []
    found: dict[str, Callable[[], Any]] = {}
    with opened(path) as file:
        file.visititems_links(lambda name, link: links.append(name))
        # MATLAB keeps the contents of cells and objects apart.
        for name in (link for link in links if not link.startswith(("#refs#", "#subsystem#"))):
            try:
                item = node(file, name)
                is_listed = item is not None and _is_array(item)
            except ElsewhereError:
                is_listed = True  # So that it is refused, and no other array taken for it.
            if is_listed and name.rpartition("/")[0] not in found:
                found[name] = partial(read, name)
    return found


def is_numeric(item: Any) -> bool:
    """Whether it is a dataset with numbers in it."""
    if not getattr(item, "size", 0):
        return False
    return item.dtype.kind in "biufc" or item.dtype.names == ("real", "imag")


def text(item: Any, attribute: str) -> str:
    """An attribute in lower case, however its writer stores strings; empty if there is none."""
    words = np.ravel(item.attrs.get(attribute, ""))
    return ":".join(w.decode() if isinstance(w, bytes) else str(w) for w in words).strip().lower()


def shape(dataset: Any) -> tuple[int, ...]:
    return tuple(dataset.shape[:: -1 if _is_column_major(dataset) else 1])


def values(dataset: Any, selection: tuple[Any, ...] = ()) -> Array:
    """The numbers, unpacked as the netCDF conventions say, with NaN for each fill value."""
    if dataset.external or dataset.is_virtual:
        raise ElsewhereError(dataset.name)
    held = dataset.id.get_storage_size()
    if dataset.nbytes > max(MOST_UNBACKED_BYTES, BEST_COMPRESSION * held):
        raise ProblemError(
            f"{dataset.name!r} claims the shape {dataset.shape}, but holds only {held:,} bytes."
        )
    stored = dataset[selection[::-1]].T if _is_column_major(dataset) else dataset[selection]
    stored, notes = np.asarray(stored), dataset.attrs
    if stored.dtype.names:
        return np.asarray(stored["real"] + 1j * stored["imag"])
    numbers = stored
    if "scale_factor" in notes or "add_offset" in notes:
        scale, offset = notes.get("scale_factor", 1), notes.get("add_offset", 0)
        numbers = stored * np.squeeze(scale).astype(float) + np.squeeze(offset)
    fills = [notes[name] for name in ("_FillValue", "missing_value") if name in notes]
    # HDF5's own stands wherever nothing was written. A writer who picks 0 or 1 means that number.
    fills += [] if dataset.fillvalue in (0, 1) else [dataset.fillvalue]
    for codes in map(np.asarray, fills):
        gaps = np.isin(stored, codes.astype(stored.dtype) if stored.dtype.kind == "f" else codes)
        numbers = np.where(gaps, np.nan, numbers) if gaps.any() else numbers
    return numbers


def _is_column_major(dataset: Any) -> bool:
    return "MATLAB_class" in dataset.attrs or "OCTAVE_NEW_FORMAT" in dataset.parent.attrs


def _is_array(item: Any) -> bool:
    kind = text(item, "MATLAB_class")
    # MATLAB stores text as integers, and an empty array as the list of its dimensions.
    if (kind and not _MATLAB_NUMBERS.fullmatch(kind)) or item.attrs.get("MATLAB_empty"):
        return False
    return is_numeric(item) or "MATLAB_sparse" in item.attrs or _sparse_kind(item) in _SPARSE


def _sparse_kind(item: Any) -> str:
    """The format that anndata or h5sparse notes on a group."""
    return (text(item, "encoding-type") or text(item, "h5sparse_format")).removesuffix("_matrix")


def _array(item: Any) -> Any:
    if is_numeric(item):
        return values(item)
    if "MATLAB_sparse" in item.attrs:
        return _matlab_sparse(item)
    parts = tuple(values(node(item, name)) for name in ("data", "indices", "indptr"))
    sides = item.attrs["shape" if "shape" in item.attrs else "h5sparse_shape"]
    return checked(_SPARSE[_sparse_kind(item)](parts, tuple(sides)))


def _matlab_sparse(group: Any) -> Any:
    # A matrix of zeros has only its column pointers.
    parts = (node(group, name) for name in ("data", "ir", "jc"))
    data, rows, pointers = (np.zeros(0) if p is None else values(p).ravel() for p in parts)
    sides = np.asarray(group.attrs["MATLAB_sparse"]).item(), len(pointers) - 1
    return checked(sp.csc_array((data, rows.astype(np.int64), pointers.astype(np.int64)), sides))
