"""Files that hold several named arrays, and which of them a command means."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.errors import ProblemError
from lsqfront.files import harwell_boeing, hdf5, matlab
from lsqfront.files.compression import plain_name
from lsqfront.files.entries import checked
from lsqfront.files.reading import suffix

SUFFIXES = (".npz", ".mat", *hdf5.SUFFIXES, *harwell_boeing.SUFFIXES)
SHOWN_NAMES = 30


@dataclass(frozen=True)
class Archive:
    loaders: Mapping[str, Callable[[], Any]]
    separator: str = "/"
    """Between the name of a struct or group and that of its member."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For a format with fixed names, the array that stands for each usual name."""

    def find(self, part: str | None, usual: str, beside: str | None = None) -> str:
        """The full name of the array that `part` means, or else of the `usual` one.

        `part` is a full name, the end of one, or a struct that holds the usual array. Only a full
        name reaches outside the struct of the array `beside`.
        """
        name = (part or "").strip("/")
        for full in (name, name + self.separator + usual):
            if full in self.loaders:
                return full
        if not name and len(self.loaders) == 1:
            return next(iter(self.loaders))
        wanted = name or usual
        found = [n for n in self.loaders if (self.separator + n).endswith(self.separator + wanted)]
        if beside is not None:
            if (sibling := self.struct(beside) + wanted) in found:
                return sibling
            raise self._refusal(f"it has no array {wanted!r} beside {beside!r}, only")
        if not found:
            raise self._refusal(f"it has no array {wanted!r}, only")
        outermost = min(found, key=len)
        if all(other.startswith(self.struct(outermost)) for other in found):
            return outermost
        raise self._refusal(f"{wanted!r} could be any of", found)

    def struct(self, name: str) -> str:
        return "".join(name.rpartition(self.separator)[:2])

    def _refusal(self, reason: str, choices: Iterable[str] = ()) -> ProblemError:
        names = [repr(name) for name in choices or self.loaders]
        if not names:
            return ProblemError("it holds no array of numbers.")
        more = f" and {len(names) - SHOWN_NAMES} more" if len(names) > SHOWN_NAMES else ""
        return ProblemError(
            f"{reason} {', '.join(names[:SHOWN_NAMES])}{more}. Pick one as FILE:NAME."
        )


def is_archive(path: Path) -> bool:
    return suffix(path) in SUFFIXES or suffix(plain_name(path)) in harwell_boeing.SUFFIXES


def open_archive(path: Path) -> Archive:
    kind = suffix(path)
    if kind == ".mat":
        return Archive(matlab.arrays(path), ".")
    if kind in hdf5.SUFFIXES:
        return Archive(hdf5.arrays(path))
    if kind == ".npz":
        arrays, aliases = _numpy_arrays(path), {}
    else:
        arrays = harwell_boeing.read(path)
        aliases = dict.fromkeys("CGF", "A") | dict.fromkeys("dluc", "b")
    return Archive({name: partial(arrays.get, name) for name in arrays}, aliases=aliases)


def _numpy_arrays(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as archive:
        if {"format", "shape", "data"} <= set(archive):
            return {"A": checked(sp.load_npz(path))}
        return dict(archive)
