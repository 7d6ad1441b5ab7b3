"""Codes such as -999, with which a table or an image marks a missing value."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np

from lsqfront.arrays import Array

# Runs of nines and their kin, the lowest 16- and 32-bit integers, well logs' null, and the huge
# fill values of netCDF, GDAL, Surfer and Fortran programs. Matched at seven digits.
_USUAL_CODE = re.compile(
    r"-?(9\.?9[9.]*|(777+|888+)|1e\+(0[7-9]|1[05]|20|3[0-8]))|-9|-999\.25|-3276[78]|-2\.147484e\+09"
    r"|-?(9\.96921e\+36|3\.40282\d?e\+38|1\.70141\d?e\+38|1\.797693e\+308)"
)


@dataclass(frozen=True)
class Missing:
    """The marks that the user named. "none" says that no other number is a code."""

    marks: tuple[str, ...] = ()

    def gaps(self, values: Array) -> Array:
        """Where the values are NaN or a named code."""
        found = np.isnan(values)
        for mark in self.marks:
            with suppress(ValueError), np.errstate(over="ignore"):
                code = float(mark.replace(",", "."))
                # A long code is shown to seven digits, and typed so.
                found |= np.isclose(values, code, 1e-6, 0) if abs(code) > 1e9 else values == code
        return np.asarray(found)

    def suspect(self, values: Array) -> float | None:
        """A usual code that lies far from the rest of these values, which hold no gaps."""
        if "none" in map(str.lower, self.marks) or not values.size:
            return None
        if not (_is_usual(values.min()) or _is_usual(values.max())):
            return None
        distinct = np.unique(values).astype(float)
        low, high = (next(dropwhile(_is_usual, v), None) for v in (distinct, distinct[::-1]))
        if low is None or high is None:
            return None
        first, last = float(distinct[0]), float(distinct[-1])
        # Real readings do reach 99 or -9, so a short code must lie further out.
        if first < 0 and low - first > (high - low) * (2 if first > -10 else 0.5 if low < 0 else 0):
            return first
        return last if last - high > (high - low) * (2 if last < 100 else 1) else None


def advice(code: float) -> str:
    """What to say of a suspect code."""
    return (
        "lies far from the other values, and is a usual code for a missing one. "
        f"Give --missing {code:.10g} if it is that, or --missing none if it is a reading."
    )


def _is_usual(value: float) -> bool:
    return bool(_USUAL_CODE.fullmatch(f"{value:.7g}"))
